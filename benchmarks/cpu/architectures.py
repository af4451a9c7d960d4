"""Fused against unfused answers, for every architecture of transformers that can be built small."""

import copy
import warnings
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
    results = []
    for kind, name in architectures().items():
        if not only or kind in only:
            row: dict[str, Any] = {"architecture": kind}
            if (built := build(name)) is not None:
                row |= {"difference": difference(*built), "share": share_at_full_size(name)}
            results.append(row)
            print(*row.values())
    save(output, results, ("transformers",))
    if wrong := [x for x in results if not x.get("difference", 0) <= LARGEST_DIFFERENCE]:
        raise SystemExit(f"These differ: {wrong}")


def difference(stock: nn.Module, inputs: dict[str, Tensor]) -> float:
    """The largest in any output or in the gradients."""
    fused = ff.fuse(copy.deepcopy(stock))
    expected, found = _answers(stock, inputs), [_answers(fused, inputs)]
    # By default, a small call of an unknown model's attention is left to torch.
    with ff.backend("cpu"):
        found.append(_answers(fused, inputs))
    pairs = [pair for answers in found for pair in zip(answers, expected, strict=True)]
    return float(f"{torch.stack([_relative_difference(*pair) for pair in pairs]).max():.2g}")


def _answers(model: nn.Module, inputs: dict[str, Tensor]) -> list[Tensor]:
    with torch.no_grad():
        torch.manual_seed(0)
        inferred = tensors(model(**inputs))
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


def share_at_full_size(name: str) -> float | None:
    cls = getattr(transformers, name)
    with torch.device("meta"):
        return share_fused(ff.fuse(cls(cls.config_class())))


if __name__ == "__main__":
    typer.run(main)
