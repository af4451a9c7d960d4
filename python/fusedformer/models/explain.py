"""`explain`: what is fused, what is not and why, and whether padding is skipped."""

import re
from collections import defaultdict
from typing import Any

from torch import nn

from fusedformer import backends
from fusedformer.models.encoder import FusedEncoder
from fusedformer.models.families import FAMILIES
from fusedformer.models.fuse import fusable_as, refusal
from fusedformer.models.heads import FusedPoolingHead, FusedTokenHead
from fusedformer.models.layer import FusedLayer
from fusedformer.nn.inspection import activation_name, is_plain
from fusedformer.nn.transformer import DROP_INS, TransformerEncoder
from fusedformer.nn.transformer_layers import TransformerDecoderLayer, TransformerEncoderLayer

_SKIPPED = "padding is skipped, and left as zeros"
_NEVER = "padding is never skipped"
_LEFT = "left to transformers, because "
_NOT_YET = "not fused: call ff.fuse(model)"


class Report(str):
    """Text that also shows as text at an interactive prompt."""

    def __repr__(self) -> str:
        return str(self)


def explain(model: nn.Module) -> Report:
    """A printable report on `model` as it is now, with whatever hooks and adapters it has."""
    pooled = [m.pooled_encoder() for m in model.modules() if isinstance(m, FusedPoolingHead)]
    names: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name, module in model.named_modules():
        if (status := _status(module, pooled)) is not None:
            names[re.sub(r"(?<![^.])\d+(?![^.])", "*", name), status].append(name or "the model")
    lines = [f"{type(model).__name__}: {_backend(model)}"]
    for (pattern, status), group in names.items():
        lines.append(f"  {group[0] if len(group) == 1 else f'{pattern} ({len(group)})'}: {status}")
    if not names:
        supported = ", ".join(family.name for family in FAMILIES)
        lines.append(
            f"  nothing to fuse: no Hugging Face {supported} or torch.nn Transformer modules"
        )
    return Report("\n".join(lines))


def _backend(model: nn.Module) -> str:
    kinds = {(p.device, p.dtype) for p in model.parameters() if p.is_floating_point()}
    described = []
    for device, dtype in kinds:
        described.append(f"{dtype} on {device} uses {backends.describe(device, dtype)}")
    return "; ".join(sorted(described)) or "no weights"


def _status(module: Any, pooled: list[Any]) -> str | None:
    if isinstance(module, FusedEncoder):
        return _padding(module, any(module is encoder for encoder in pooled))
    if isinstance(module, FusedLayer):
        parts = module.family.layer.find(module)
        obstacle = module.obstacle(parts, (), {})
        del parts["attention"]
        return _LEFT + obstacle if obstacle else _fused(parts)
    if isinstance(module, FusedTokenHead):
        obstacle = module.family.token_head.obstacle(module, module.family)
        return _LEFT + obstacle if obstacle else _fused(module.family.token_head.find(module))
    if isinstance(module, TransformerEncoder):
        return {
            True: _SKIPPED,
            False: _NEVER,
            None: "padding is skipped where torch would skip it",
        }[module.skip_padding]
    if isinstance(module, (TransformerEncoderLayer, TransformerDecoderLayer)):
        parts = {
            name: part
            for name, part in module.named_children()
            if not isinstance(part, nn.MultiheadAttention)
        }
        return _fused({**parts, "activation": module.activation})
    if isinstance(module, tuple(DROP_INS.values())):
        return "fused"
    if isinstance(module, tuple(DROP_INS)):
        return (
            _NOT_YET if type(module) in DROP_INS else "not fused, because its class is a subclass"
        )
    if (match := fusable_as(module)) is not None and not isinstance(module, FusedPoolingHead):
        reason = refusal(module, match)
        return f"not fused, because {reason}" if reason else _NOT_YET
    return None


def _fused(parts: dict[str, Any]) -> str:
    called = [
        name
        for name, part in parts.items()
        if not (
            activation_name(part)
            or any(is_plain(part, cls) for cls in (nn.Linear, nn.LayerNorm, nn.Dropout))
        )
    ]
    return (
        f"fused around calls to {', '.join(called)} (a hook, an adapter or an unknown class)"
        if called
        else "fused"
    )


def _padding(encoder: FusedEncoder, is_pooled: bool) -> str:
    if encoder.skip_padding is False:
        return _NEVER
    obstacle = encoder.packing_obstacle((), {})
    if encoder.skip_padding:
        return (
            _SKIPPED
            if obstacle is None
            else f"padding is left as zeros, but not skipped throughout, because {obstacle}"
        )
    if not is_pooled:
        return "padding is computed, because the caller can see it (skip_padding=True skips it)"
    return (
        "padding is skipped: only the first token is read"
        if obstacle is None
        else f"padding is computed, because {obstacle}"
    )
