"""`explain`: what is fused, what is not and why, and whether padding is skipped."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from fusedformer import backends
from fusedformer.layers.description import Opaque
from fusedformer.layers.int8_weight import Int8Weight
from fusedformer.models.base_model import FusedBaseModel
from fusedformer.models.coverage import leaves_in, products, share_fused
from fusedformer.models.encoder import FusedEncoder
from fusedformer.models.families.schema import DisentangledModel, Generator, PoolingHead
from fusedformer.models.fuse import fusable_as, module_of, refusal
from fusedformer.models.heads import FusedGenerator, FusedPoolingHead, FusedTokenHead
from fusedformer.models.interception import FusedCaller
from fusedformer.models.layer import FusedLayer
from fusedformer.models.leaves import FusedLeaf, FusedProjection
from fusedformer.models.pipeline import FusedPipeline
from fusedformer.models.queries import bound_model
from fusedformer.models.sentence_encoder import FusedSentenceEncoder
from fusedformer.models.stack import FusedStack
from fusedformer.nn.transformer import DROP_INS, TransformerEncoder

_SKIPPED = "padding is skipped, and left as zeros"
_NEVER = "padding is never skipped"
_NOT_YET = "not fused: call ff.fuse(model)"
_SKIPS_FOR: dict[Any, str] = {
    FusedPoolingHead: "padding is skipped: its head reads only some of the real tokens",
    FusedGenerator: "padding is skipped in generate, when that returns only tokens",
    FusedPipeline: "padding is skipped in the pipeline, which discards it",
    FusedSentenceEncoder: "padding is skipped in encode, when that returns sentence embeddings",
}


class Report(str):
    """Text that also shows as text at an interactive prompt."""

    def __repr__(self) -> str:
        return str(self)


def explain(model: Any) -> Report:
    """A printable report on a module or a pipeline as it is now, with its hooks and adapters."""
    root = module_of(model)
    owners: list[Any] = [model, *root.modules()]
    skips: dict[Any, str] = {
        cls.unseen_stack(owner): status
        for owner in owners
        for cls, status in _SKIPS_FOR.items()
        if isinstance(owner, cls)
    }
    statuses = []
    for name, module in root.named_modules():
        if (status := _status(module, skips.get(module))) is not None:
            if isinstance(module, FusedEncoder) and module.cuda_graphs:
                status += f"; CUDA graphs are on, and {_graphs_of(module, root)} are recorded"
            statuses.append((name or "the model", status))
    lines = [f"{type(model).__name__}: {_backend(root)}", *_grouped(statuses)]
    if not statuses:
        lines.append("  nothing is fused")
    return Report("\n".join([*lines, *_coverage(root)]))


def _graphs_of(encoder: FusedEncoder, root: nn.Module) -> int:
    bases = (x for x in root.modules() if isinstance(x, FusedBaseModel) and encoder in x.children())
    return len(encoder.graphs()) + sum(len(x.graphs) for x in map(bound_model, bases) if x)


def _grouped(statuses: Iterable[tuple[str, str]]) -> Iterator[str]:
    """One line for the modules that differ only in their index."""
    names: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name, status in statuses:
        names[re.sub(r"(?<![^.])\d+(?![^.])", "*", name), status].append(name)
    for (pattern, status), group in names.items():
        yield f"  {group[0] if len(group) == 1 else f'{pattern} ({len(group)})'}: {status}"


def _coverage(model: nn.Module) -> Iterator[str]:
    if (share := share_fused(model)) is None:
        return
    yield f"{share:g}% of the weights in products run on fused kernels."
    if count := sum(x.numel() for x in model.parameters() if isinstance(x, Int8Weight)):
        yield f"{count:,} of its {sum(x.numel() for x in model.parameters()):,} weights are int8."
    if share < 100:
        yield "The rest run on torch:"
        yield from _grouped((x.name, x.reason) for x in products(model) if x.reason is not None)


def _backend(model: nn.Module) -> str:
    kinds = {(p.device, p.dtype) for p in model.parameters() if p.is_floating_point()}
    described = []
    for device, dtype in kinds:
        described.append(f"{dtype} on {device} uses {backends.describe(device, dtype)}")
    return "; ".join(sorted(described)) or "no weights"


def _status(module: Any, skip: str | None) -> str | None:
    if isinstance(module, FusedStack):
        return _padding(module, skip)
    if isinstance(module, FusedCaller):
        return "its calls of attention, norms and products are fused, on a CPU and for large inputs"
    if isinstance(module, FusedLeaf) and not isinstance(module, FusedProjection):
        replaced = module.replaced_code()
        return f"left to its own code, because {replaced}" if replaced else "fused"
    if (leaves := leaves_in(module)) is not None:
        if isinstance(leaves, str):
            library = (
                "transformers" if isinstance(module, (FusedLayer, FusedTokenHead)) else "torch"
            )
            return f"left to {library}, because {leaves}"
        paths: dict[Any, str] = {part: path for path, part in module.named_modules()}
        called = (paths.get(x.module, "activation") for x in leaves if isinstance(x, Opaque))
        if names := ", ".join(dict.fromkeys(called)):
            return f"fused around calls to {names} (a hook, an adapter or unknown code)"
        return "fused"
    if isinstance(module, TransformerEncoder):
        return {
            True: _SKIPPED,
            False: _NEVER,
            None: "padding is skipped where torch would skip it",
        }[module.skip_padding]
    if isinstance(module, tuple(DROP_INS.values())):
        return "fused"
    if isinstance(module, tuple(DROP_INS)):
        return (
            _NOT_YET if type(module) in DROP_INS else "not fused, because its class is a subclass"
        )
    match = fusable_as(module)
    if match is not None and not isinstance(
        match.description, (PoolingHead, Generator, DisentangledModel)
    ):
        reason = refusal(module, match)
        return f"not fused, because {reason}" if reason else _NOT_YET
    return None


def _padding(stack: FusedStack, skip: str | None) -> str | None:
    obstacle = stack.obstacle({}, stack.bound({}))
    if not stack._description.has_padding:
        is_pooled = skip is not None and obstacle is None and stack.skip_padding is not False
        return "its last layer computes only the first token" if is_pooled else None
    if stack.skip_padding is False:
        return _NEVER
    if stack.skip_padding:
        return (
            _SKIPPED
            if obstacle is None
            else f"padding is left as zeros, but not skipped throughout, because {obstacle}"
        )
    if skip is None:
        return "padding is computed, because the caller can see it (skip_padding=True skips it)"
    return skip if obstacle is None else f"padding is computed, because {obstacle}"
