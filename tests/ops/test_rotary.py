import pytest
import torch

import eager
from conformance import conform, heavy
from fusedformer.ops.rotary import rotary


@pytest.mark.parametrize("is_normed", [False, True])
@pytest.mark.parametrize(
    ("samples", "positions", "tokens", "heads", "size"),
    [
        (1, 1, 1, 1, 2),
        (2, 1, 7, 3, 64),
        (2, 2, 5, 2, 26),
        (1, 1, 3, 1, 600),
        (0, 1, 3, 2, 8),
        heavy(3, 3, 400, 9, 128),
    ],
)
def test_sizes(randn, samples, positions, tokens, heads, size, is_normed):
    # Halves that differ, which a model's never do, show a mix-up between them.
    cos, sin = randn(positions, tokens, size), randn(positions, tokens, size)
    x, weight = randn(samples, tokens, heads * size), randn(size) if is_normed else None
    if samples == 0:
        assert rotary(x, cos, sin, weight).shape == x.shape
    else:
        conform(rotary, eager.rotary, x, cos, sin, weight, frozen=(1, 2))


def test_a_part_of_a_stacked_projection_with_float32_angles(randn, device):
    cos, sin = torch.randn(2, 1, 5, 16, device=device)
    conform(
        lambda x: rotary(x.chunk(3, -1)[1], cos, sin),
        lambda x: eager.rotary(x.chunk(3, -1)[1], cos, sin),
        randn(2, 5, 96),
    )


@pytest.mark.parametrize("is_normed", [False, True])
def test_second_order(is_normed):
    cos, sin = torch.randn(2, 1, 5, 8)

    def gradient_of(function):
        def gradient(x, weight):
            with torch.enable_grad():
                x = x if x.requires_grad else x.detach().requires_grad_()
                loss = function(x, cos.to(x.dtype), sin.to(x.dtype), weight).sin().sum()
                return torch.autograd.grad(loss, x, create_graph=True)[0]

        return gradient

    weight = torch.randn(8) if is_normed else None
    conform(gradient_of(rotary), gradient_of(eager.rotary), torch.randn(2, 5, 16), weight)


def test_trained_angles_get_their_gradients():
    conform(rotary, eager.rotary, torch.randn(2, 5, 16), *torch.randn(2, 1, 5, 8), torch.randn(8))


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("x", [(2, 5, 20), (1, 5, 8), (1, 5, 8)]),
        ("x", [(2, 5, 9), (1, 5, 3), (1, 5, 3)]),
        ("cos", [(2, 5, 16), (1, 4, 8), (1, 4, 8)]),
        ("sin", [(2, 5, 16), (1, 5, 8), (2, 5, 8)]),
        ("weight", [(2, 5, 16), (1, 5, 8), (1, 5, 8), (16,)]),
    ],
)
def test_an_invalid_argument_is_named(name, shapes):
    with pytest.raises(ValueError, match=f"rotary: {name} must"):
        rotary(*map(torch.randn, shapes))
