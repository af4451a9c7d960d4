"""A user's model in float32, bfloat16 and int8: speed, memory and error side by side."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from rich.console import Console
from rich.table import Column, Table
from torch import Tensor, nn

import fusedformer as ff
from fusedformer.cli.timing import race
from fusedformer.layers.packed_weight import PackedWeight


def sharing_weights(model: nn.Module) -> nn.Module:
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})


def in_each_precision(fused: nn.Module, skip_padding: bool | None) -> dict[str, nn.Module]:
    # As in `from_pretrained`, what no checkpoint holds stays as it is, such as rotary frequencies.
    halved = {
        id(x): nn.Parameter(x.bfloat16()) if isinstance(x, nn.Parameter) else x.bfloat16()
        for x in fused.state_dict(keep_vars=True).values()
        if x.is_floating_point()
    }
    return {
        "float32": fused,
        "bfloat16": copy.deepcopy(fused, halved),
        "int8": ff.quantize(sharing_weights(fused), skip_padding=skip_padding),
    }


def weight_bytes(model: nn.Module) -> int:
    return sum((x.packed if isinstance(x, PackedWeight) else x).nbytes for x in model.parameters())


@torch.inference_mode()
def compare(
    models: dict[str, nn.Module], run: Callable[[Any], Tensor], eager_ms: float, rounds: int
) -> list[dict[str, Any]]:
    """The speed-up is over the unfused model, and the error against float32."""
    seconds = race({name: partial(run, model) for name, model in models.items()}, rounds)
    exact, rows = run(models["float32"]), []
    for name, model in models.items():
        row = {
            "precision": name,
            "ms": round(seconds[name] * 1e3, 5),
            "speedup": round(eager_ms / (seconds[name] * 1e3), 2),
            "weights_mb": round(weight_bytes(model) / 1e6, 1),
        }
        found = run(model)
        if exact.is_floating_point():
            row["error"] = ((found - exact).norm() / exact.norm().clamp(min=1e-30)).item()
        else:
            row["same_tokens"] = torch.equal(found, exact)
        rows.append(row)
    return rows


def show(results: list[dict[str, Any]]) -> None:
    numbers = (Column(x, justify="right") for x in ("ms", "speed-up", "weights MB", "error"))
    table = Table("case", "size", "precision", *numbers, box=None, pad_edge=False)
    for case in results:
        for row in case["precisions"]:
            tokens = "same tokens" if row.get("same_tokens") else "other tokens"
            table.add_row(
                case["case"],
                case["size"],
                row["precision"],
                f"{row['ms']:.4g}",
                f"{row['speedup']:.2f}×",
                str(row["weights_mb"]),
                f"{row['error']:.1%}" if "error" in row else tokens,
            )
    Console(width=110).print("", table)
