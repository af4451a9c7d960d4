"""Fused against unfused answers, for every architecture of transformers that can be built small."""

import copy
import math
import warnings
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
import transformers
import typer
from rich import print
from torch import Tensor, nn

import fusedformer as ff
from benchmarks.common import RESULTS, save
from benchmarks.cpu.small_models import architectures, build, tensors
from fusedformer.models.coverage import share_fused

# Of a tensor's largest value. Rounding comes to about 1e-6, and a wrong step to 1e-2 or more.
LARGEST_DIFFERENCE = 1e-4


def main(
    only: Annotated[list[str] | None, typer.Option(help="A model type; may be repeated")] = None,
    output: Path = RESULTS / "architectures.json",
) -> None:
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    torch.set_flush_denormal(True)  # untrained convolutions make many, which are slow
    results = []
    for kind, name in architectures().items():
        if not only or kind in only:
            row: dict[str, Any] = {"architecture": kind}
            if (built := build(name)) is not None:
                row["int8_error"] = int8_error(*built)
                row |= {"difference": difference(*built), "share": share(built[0])}
                if not row["difference"] <= LARGEST_DIFFERENCE:
                    row["instability"] = instability(*built)
            results.append(row)
            print(*row.values())
    save(output, results, ("transformers",))
    if wrong := [x for x in results if x.get("instability", math.inf) <= LARGEST_DIFFERENCE]:
        raise SystemExit(f"These differ: {wrong}")


def difference(stock: nn.Module, inputs: dict[str, Tensor]) -> float:
    """The largest in any output or in the gradients."""
    fused = ff.fuse(copy.deepcopy(stock))
    answers = partial(_answers, inputs=inputs, has_backward=_has_backward(stock, inputs))
    expected, found = answers(stock), [answers(fused)]
    # By default, a small call of an unknown model's attention is left to torch.
    with ff.backend("cpu"):
        found.append(answers(fused))
    return _largest_difference([*found[0], *found[1]], 2 * expected)


@torch.no_grad()
def int8_error(stock: nn.Module, inputs: dict[str, Tensor]) -> float:
    """The relative error of the first output after `ff.quantize`."""
    models = ff.quantize(copy.deepcopy(stock)), stock
    found, expected = (_answers(model, inputs, has_backward=False)[0] for model in models)
    if found.shape != expected.shape:  # some predict how long their output is
        return 1.0
    is_finite = expected.abs() < 1e30
    error = (found - expected)[is_finite].norm() / expected[is_finite].norm().clamp(min=1e-30)
    return float(f"{error:.2g}")


def instability(stock: nn.Module, inputs: dict[str, Tensor]) -> float:
    """What a change in the last bit of its weights does to the unfused model."""
    nudged = copy.deepcopy(stock)
    for weight in nudged.parameters():
        weight.data.mul_(1 + torch.finfo().eps * torch.randn_like(weight))
    answers = partial(_answers, inputs=inputs, has_backward=_has_backward(stock, inputs))
    return _largest_difference(answers(nudged), answers(stock))


def _largest_difference(found: list[Tensor], expected: list[Tensor]) -> float:
    each = [_relative_difference(*pair) for pair in zip(found, expected, strict=True)]
    return float(f"{torch.stack(each).max():.2g}")


def _has_backward(stock: nn.Module, inputs: dict[str, Tensor]) -> bool:
    """A few have none in evaluation mode."""
    try:
        _answers(stock, inputs, has_backward=True)
    except (AssertionError, RuntimeError):
        return False
    return True


def _answers(model: nn.Module, inputs: dict[str, Tensor], has_backward: bool) -> list[Tensor]:
    with torch.no_grad():
        torch.manual_seed(0)
        inferred = tensors(model(**inputs))
    if not has_backward:
        return inferred
    torch.manual_seed(0)
    outputs = tensors(model(**inputs))
    loss = sum((x * torch.randn(x.shape)).nan_to_num(0, 0, 0).sum() for x in outputs)
    weights = [x for x in model.parameters() if x.requires_grad]
    grads = torch.autograd.grad(loss, weights, materialize_grads=True)
    # As one vector: a key's bias has a gradient of zero, against which no difference is small.
    return [*inferred, *(x.detach() for x in outputs), torch.cat([x.flatten() for x in grads])]


def _relative_difference(found: Tensor, expected: Tensor) -> Tensor:
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    # Some heads mark what is masked with an infinity, or with the lowest finite value.
    is_mark = ~(expected.abs() < 1e30)
    is_same = (found == expected) | (found.isnan() & expected.isnan())
    largest = expected.masked_fill(is_mark, 0).abs().max().clamp(min=1e-30)
    return (found - expected).masked_fill(is_same, 0).abs().max() / largest


def share(small: Any) -> float | None:
    """At the size of its default config, unless that cannot be built."""
    model = small
    with suppress(Exception), torch.device("meta"):
        model = type(small)(small.config_class())
    return share_fused(ff.fuse(model))


if __name__ == "__main__":
    typer.run(main)
