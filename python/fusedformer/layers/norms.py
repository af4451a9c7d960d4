"""Recognising the norms that the kernels have.

transformers copies a few RMSNorms into hundreds of models under as many names. A copy is known by
its compiled code, which must equal the original's.
"""

import importlib
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from fusedformer.backends.compiling import constant_when_compiling
from fusedformer.layers.description import Norm, NormKind
from fusedformer.layers.provenance import TORCHS_FORWARDS, source_module
from fusedformer.ops.add_norm import is_small_layer_norm

# kind -> the original's folder and class, the methods that do its arithmetic, and its epsilon
_ORIGINALS = {
    NormKind.RMS: ("llama", "LlamaRMSNorm", ("forward",), "variance_epsilon"),
    NormKind.OFFSET_RMS: ("gemma3", "Gemma3RMSNorm", ("forward", "_norm"), "eps"),
    NormKind.T5: ("t5", "T5LayerNorm", ("forward",), "variance_epsilon"),
}


def as_norm(module: Any) -> Norm | None:
    """What the module's class computes. Hooks and patches are the caller's concern."""
    cls = type(module)
    if "_mixin" in vars(cls):  # it is fused by itself
        cls = cls.original
    if cls is nn.LayerNorm or cls is nn.RMSNorm:
        shape, kind = (
            module.normalized_shape,
            NormKind.LAYER if cls is nn.LayerNorm else NormKind.RMS,
        )
        return (
            Norm(module, module.eps, shape[0], kind)
            if len(shape) == 1 and module.eps is not None
            else None
        )
    weight = getattr(module, "weight", None) if cls.__name__.endswith("Norm") else None
    if weight is None or weight.dim() != 1 or not (copied := _copied_kind(cls)):
        return None
    kind = NormKind(copied)
    return Norm(module, getattr(module, _ORIGINALS[kind][3]), weight.shape[0], kind)


@constant_when_compiling
def _copied_kind(cls: type) -> int:
    if not cls.__module__.startswith("transformers.models."):
        return 0
    for kind, (folder, name, methods, eps) in _ORIGINALS.items():
        codes = [_code(getattr(cls, method, None)) for method in methods]
        # Importing a model takes a while, so the names are looked at first.
        if None not in codes and eps in codes[-1][1] and codes == _codes(folder, name, methods):
            return int(kind)
    return 0


def _codes(folder: str, name: str, methods: tuple[str, ...]) -> list[Any]:
    """Empty if somebody has patched the original, so that it proves nothing."""
    source = importlib.import_module(f"transformers.models.{folder}.modeling_{folder}")
    functions = [getattr(getattr(source, name, None), method, None) for method in methods]
    is_own = all(source_module(x) == source.__name__ for x in functions)
    return list(map(_code, functions)) if is_own else []


def _code(function: Callable[..., Any] | None) -> Any:
    code = getattr(function, "__code__", None)
    if code is None:
        return None
    return code.co_code, code.co_names, code.co_consts, code.co_argcount


def small_layer_norm(module: Any, stock: Any, x: Tensor) -> Tensor | None:
    """What `stock.forward` gives, where that is torch's LayerNorm and faster than ours. Reading
    the weights directly, and not through `Module.__getattr__`, pays for the test."""
    own = module._parameters
    is_usual = stock.forward in TORCHS_FORWARDS and "weight" in own and "bias" in own
    if is_usual and is_small_layer_norm(x):
        return F.layer_norm(x, module.normalized_shape, own["weight"], own["bias"], module.eps)
    return None
