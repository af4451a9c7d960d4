"""`quantize`"""

import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedformer.layers.description import Dense
from fusedformer.layers.half_weight import HalfWeight, halved
from fusedformer.layers.inference_only import MayBeQuantized, first_int8_weight, guard
from fusedformer.layers.inspection import is_conv1d
from fusedformer.layers.int8_weight import Int8Weight, parameter_from
from fusedformer.layers.memo import forget
from fusedformer.models.fuse import fuse, module_of
from fusedformer.models.fused_module import FusedAlone
from fusedformer.models.input_estimates import Estimator, products_by_input, unknown
from fusedformer.ops.arguments import ArgumentError
from fusedformer.ops.int8_packing import MOST_INPUTS, balance, quantize_weight

# Outside known layers, a narrower product is a task's head or a router: cheap, and sensitive.
_LEAST_WIDTH = 32
# So many weights take about two seconds.
_LEAST_FOR_PROGRESS = 200_000_000
_ATTENTION_WEIGHTS = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")


class QuantizedRoot(FusedAlone):
    """For a model whose own class `fuse` has left alone, so that it too refuses to train."""

    _methods = ()


class _Group(NamedTuple):
    """Weights that read one input, and so share its quantised form."""

    products: list[Dense]
    estimator: Estimator


def quantize[Model](model: Model, *, skip_padding: bool | None = None) -> Model:
    """Fuses a module or a transformers pipeline, and replaces its large weights by int8. Changes it
    in place, puts it in evaluation mode and returns it.

    It needs no calibration data. The result is for inference on a CPU: it can be copied and
    pickled, but not trained, unfused or saved as a checkpoint. `skip_padding` is as in `fuse`.
    """
    root = module_of(model)
    _check(root)
    with (
        _undone_on_failure([model, *root.modules()]),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
    ):
        fuse(model, skip_padding=skip_padding)
        root.eval()
        replacements: dict[int, Any] = _quantized(root, _groups(root))
        replacements |= _halved(root) if replacements else {}
        for module in root.modules():
            forget(module)
            own: dict[str, Any] = module._parameters
            own.update({name: replacements.get(id(x), x) for name, x in own.items()})
        if first_int8_weight(root) is None:
            warnings.warn(f"quantize found no large weight in {type(root).__name__}.", stacklevel=2)
            return model
        for owner in (model, *(x for x in root.modules() if first_int8_weight(x) is not None)):
            guard(owner)
        if not isinstance(root, MayBeQuantized):
            QuantizedRoot.apply_to(root)
    return model


def _check(root: nn.Module) -> None:
    for name, module in root.named_modules():
        if type(module).__module__.startswith("peft.") and hasattr(module, "base_layer"):
            raise ArgumentError(
                f"quantize: {name} has a LoRA or other PEFT adapter. Fold it in first, with "
                "model = model.merge_and_unload()"
            )
    for name, weight in root.named_parameters():
        if not weight.is_cpu:
            raise ArgumentError(f"quantize: int8 runs on a CPU, but {name} is on {weight.device}")


@contextmanager
def _undone_on_failure(owners: list[Any]) -> Iterator[None]:
    saved = [(x, type(x), vars(x).copy(), vars(x).get("_parameters", {}).copy()) for x in owners]
    try:
        yield
    except BaseException:  # Ctrl-C too
        for owner, cls, state, weights in saved:
            owner.__class__ = cls
            vars(owner).clear()
            vars(owner).update(state)
            state.get("_parameters", {}).update(weights)
        raise


def _weight(product: Dense) -> Any:
    return product.module._parameters.get(product.names[0])


def _groups(root: nn.Module) -> list[_Group]:
    """Each weight to quantise, once."""
    everywhere = [x for module in root.modules() for x in _products_of(module)]
    # Anything else that holds the weight, such as a tied embedding, needs it in float.
    holders = Counter(id(x) for module in root.modules() for x in module._parameters.values())
    uses = Counter((id(_weight(x)), x.is_transposed) for x in everywhere)
    waiting = {key for (key, _), count in uses.items() if count == holders[key]}
    widths = {_shape(x)[1] for x in everywhere}
    vocabularies = _vocabulary_sizes(root) - widths
    others = [
        _Group([x], unknown)
        for x in everywhere
        if min(_shape(x)) >= _LEAST_WIDTH and _shape(x)[0] not in vocabularies
    ]
    groups = []
    for products, estimator in (*products_by_input(root), *others):
        new = {id(_weight(x)): x._replace(share=(0, 1, 1)) for x in products}
        if taken := [x for key, x in new.items() if key in waiting]:
            groups.append(_Group(taken, estimator))
        waiting -= new.keys()
    return groups


def _products_of(module: nn.Module) -> list[Dense]:
    is_transposed = any(map(is_conv1d, type(module).__mro__))
    if isinstance(module, nn.MultiheadAttention):
        found = [Dense(module, (name, "in_proj_bias")) for name in _ATTENTION_WEIGHTS]
    else:
        is_product = is_transposed or isinstance(module, nn.Linear)
        found = [Dense(module, is_transposed=is_transposed)] if is_product else []
    return [
        x
        for x in found
        if type(weight := _weight(x)) is nn.Parameter
        and weight.is_floating_point()
        and weight.layout is torch.strided
        and weight.dim() == 2
        and weight.numel() > 0
        and _shape(x)[1] <= MOST_INPUTS
    ]


def _matrix(product: Dense) -> Tensor:
    return _weight(product).t() if product.is_transposed else _weight(product)


def _shape(product: Dense) -> torch.Size:
    return _matrix(product).shape


def _vocabulary_sizes(root: nn.Module) -> set[Any]:
    """In int8, a projection to a vocabulary would add up to five times the rest's error."""
    tables = {x.num_embeddings for x in root.modules() if isinstance(x, nn.Embedding)}
    configs = (vars(x).get("config") for x in root.modules())
    return tables | {getattr(config, "vocab_size", None) for config in configs}


def _halved(root: nn.Module) -> dict[int, HalfWeight]:
    """By the id of each float32 weight that projects to a vocabulary in `generate`."""
    generators: list[Any] = [x for x in root.modules() if hasattr(type(x), "can_generate")]
    heads = (x.get_output_embeddings() for x in generators if x.can_generate())
    weights = {
        id(x): x
        for head in heads
        if isinstance(head, nn.Linear)
        for x in map(_weight, _products_of(head))
    }
    for module in root.modules():
        # With `max_norm`, an embedding writes to its weight.
        if not isinstance(module, nn.Linear | nn.Embedding) or getattr(module, "max_norm", None):
            for held in module._parameters.values():
                weights.pop(id(held), None)
    found = {key: halved(x) for key, x in weights.items() if x.dtype is torch.float32}
    return {key: x for key, x in found.items() if x is not None}


def _quantized(root: nn.Module, groups: list[_Group]) -> dict[int, Int8Weight]:
    """By the id of the float weight."""
    from rich.console import Console
    from rich.progress import track

    count = sum(_weight(x).numel() for group in groups for x in group.products)
    console, is_quick = Console(stderr=True), count < _LEAST_FOR_PROGRESS
    found = {}
    for products, estimator in track(groups, "Quantising", console=console, disable=is_quick):
        matrices, shifts, divisors = [_matrix(x).float() for x in products], None, None
        estimate = estimator()
        if estimate is not None and {x.shape[1] for x in matrices} == {len(estimate.mean)}:
            shifts, divisors = estimate.mean, balance(matrices, estimate.spread)
        for product, matrix in zip(products, matrices, strict=True):
            weight, result = _weight(product), quantize_weight(matrix, shifts, divisors)
            if not (result.scales.isfinite().all() and result.offsets.isfinite().all()):
                name = next(name for name, x in root.named_parameters() if x is weight)
                raise ArgumentError(f"quantize: {name}, or a weight before it, is not finite")
            found[id(weight)] = parameter_from(result, product.is_transposed, weight.dtype)
    return found
