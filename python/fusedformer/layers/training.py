"""Training a layer with one call of C++ for its forward, and one for its backward.

An H100 is through with an ordinary batch long before Python has queued its kernels. This serves
the common layers there. Any other takes the tape of `node`, which also is this one's way to
second-order gradients. Its forward also serves inference under autocast or with adapters, which
`program` does not. csrc/cuda/training.cu has the steps.
"""

from collections.abc import Sequence
from itertools import compress
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from fusedformer import backends
from fusedformer.layers.context import Context
from fusedformer.layers.description import (
    Adapted,
    Attention,
    Dense,
    FeedForward,
    Layer,
    Leaf,
    Norm,
    NormKind,
    Opaque,
    Sublayer,
    leaves_of,
)
from fusedformer.layers.encoding import (
    ABSENT,
    Encoding,
    Unsupported,
    norm_ops,
    outputs_of,
    separate_projections,
)
from fusedformer.layers.node import Call, needs_replay, replay
from fusedformer.ops.direct import native_kernels
from fusedformer.ops.tracing import PLAIN_TENSORS
from fusedformer.reference.gradients import differentiate

_PLAIN = frozenset(PLAIN_TENSORS)
_requires_grad = attrgetter("requires_grad")
# Of tokens times length times width. Beyond it cuDNN's faster backward outweighs the host's time.
_MOST_DENSE_ATTENTION = 1 << 33


class TrainedLayer(Encoding):
    def __init__(self, layer: Layer) -> None:
        self.layer, self.leaves = layer, [y for x in leaves_of(layer) for y in _weighted_parts(x)]
        if not _is_common(layer, self.leaves):
            raise Unsupported
        bare = Layer(tuple(map(_without_adapters, layer.sublayers)))
        super().__init__([bare])
        self._attention: Any = bare.sublayers[0].body
        rows = list(map(self._extras, layer.sublayers))
        dropouts = [p for x in layer.sublayers for p in (x.body.dropout, x.dropout)]  # type: ignore[union-attr]
        dropouts += [x.dropout for x in leaves_of(layer) if isinstance(x, Adapted)]
        self._seeds = sum(map(bool, dropouts))
        self.extras = torch.tensor(rows, dtype=torch.float64, device="cpu")
        self._ops = ["feed_forward", *norm_ops(self.leaves)]
        self._has_last_norm = any(x.norm_after for x in layer.sublayers)
        self._suited: set[tuple[Any, ...]] = set()

    def _extras(self, sublayer: Sublayer) -> list[Any]:
        """Its adapters and dropouts, as csrc/bindings/training.cpp reads them."""
        body: Any = sublayer.body
        if isinstance(body, Attention):
            inputs, output = body.projections, body.output
        else:
            inputs, output = (body.expand, body.up), body.contract
        row: list[Any] = []
        for x in (*inputs, *[None] * (3 - len(inputs)), output):
            row += (
                (self.places_of(x.down)[0], self.places_of(x.up)[0], x.scaling, x.dropout)
                if isinstance(x, Adapted)
                else (ABSENT, ABSENT, 0, 0)
            )
        return [*row, body.dropout, sublayer.dropout]

    def run(self, x: Tensor, context: Context) -> Sequence[Tensor] | None:
        """As `run_as_one_node`."""
        if context.is_sequence_first:
            found = self.run(x.transpose(0, 1), context._replace(is_sequence_first=False))
            return found and (found[0].transpose(0, 1).contiguous(),)
        weights, mask = self.weights(), context.mask
        given = [y for y in (mask.bias, *(mask.angles or ())) if y is not None]
        # With dropout, a checkpoint's first pass must go the same way as its second. In the first
        # nothing needs gradients, not even a bias that trains.
        if self._seeds and mask.bias is not None and mask.bias.is_floating_point():
            return None
        if any(map(_requires_grad, given)) or not _PLAIN.issuperset(
            map(type, (x, *given, *weights))
        ):
            return None
        device = x.device
        autocast = torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)
        lower = autocast[0] if autocast[1] else x.dtype
        # Autocast would widen a half-precision stream at a norm that comes last.
        widens = autocast[1] and self._has_last_norm and x.dtype is not torch.float32
        # A young float32 adapter's values would underflow in float16.
        is_float16 = lower is torch.float16 and not autocast[1]
        narrows = is_float16 and any(y.dtype is not lower for y in weights)
        if widens or narrows or not self._suits(x, lower, context):
            return None
        seeds = torch.randint(2**63 - 1, (self._seeds,), device=device) if self._seeds else None
        cu_seq, _, longest, _ = context.offsets()
        options = (
            *(self.codes, self.numbers, self.extras, cu_seq, longest),
            *(mask.is_causal, *mask.window, lower is torch.bfloat16),
        )
        inputs = mask.bias, *(mask.angles or (None, None)), seeds
        call = self, Call.of(self.layer, self.leaves, context), autocast, options, inputs
        try:
            return _TrainedLayerNode.apply(call, x.contiguous(), *weights)
        except ValueError:
            return None  # the ops say what is wrong, or can serve it

    def _suits(self, x: Tensor, lower: torch.dtype, context: Context) -> bool:
        packs, mask, device = context.packs_attention, context.mask, x.device
        if lower is torch.float32:
            return False
        if not packs and max(mask.window) < 0 and x.numel() * x.shape[1] > _MOST_DENSE_ATTENTION:
            return False
        call = device, lower, packs, mask.angles is None, backends.forced, backends.uses_hopper
        if call in self._suited:
            return True
        ops = [*self._ops, "varlen_attention" if packs else "attention"]
        ops += [] if mask.angles is None else ["rotary"]
        kernels = native_kernels("linear", device, lower)
        if (
            kernels not in (None, backends.cpu)
            and kernels.has_hopper_products(device)
            and all(native_kernels(op, device, lower, True) for op in ops)
        ):
            self._suited.add(call)
        return call in self._suited

    def key_width(self) -> int:
        return outputs_of(separate_projections(self._attention)[1])

    def leaves_in(self, weights: Sequence[Tensor]) -> list[Any]:
        """Each leaf's weight and bias."""
        found: list[Any] = []
        for leaf in self.leaves:
            own: Any = [None if i == ABSENT else weights[i] for i in self.places_of(leaf)]
            found += leaf.view(*own) if isinstance(leaf, Dense) else own
        return found


def _weighted_parts(leaf: Leaf) -> Sequence[Any]:
    return (leaf.base, leaf.down, leaf.up) if isinstance(leaf, Adapted) else (leaf,)


def _is_common(layer: Layer, leaves: Sequence[Any]) -> bool:
    if len(layer.sublayers) != 2 or any(isinstance(x, Opaque) for x in leaves):
        return False
    attention, feed_forward = (x.body for x in layer.sublayers)
    # A module that serves twice would need its gradients added up.
    parts = {(id(x.module), x.names, getattr(x, "share", None)) for x in leaves}
    return (
        isinstance(attention, Attention)
        and not (attention.reads_memory or attention.disentangled)
        and attention.head_size <= backends.WIDEST_HEAD["cuda"]
        and isinstance(feed_forward, FeedForward)
        and feed_forward.chunk_size <= 0
        and not any(x.branch_norm or x.scale for x in layer.sublayers)
        and not any(isinstance(x, Norm) and x.kind is NormKind.OFFSET_RMS for x in leaves)
        and not any(isinstance(x, Dense) and x.is_int8 for x in leaves)
        and len(parts) == len(leaves)
    )


def _without_adapters(sublayer: Sublayer) -> Sublayer:
    def base(leaf: Any) -> Any:
        return leaf.base if isinstance(leaf, Adapted) else leaf

    body: Any = sublayer.body
    if isinstance(body, Attention):
        projections = tuple(map(base, body.projections))
        body = body._replace(projections=projections, output=base(body.output))
    else:
        expand = base(body.expand)
        expand, up = expand.split(2) if body.is_stacked else (expand, base(body.up))
        body = body._replace(expand=expand, up=up, contract=base(body.contract))
    return sublayer._replace(body=body)


class _TrainedLayerNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, given: Any, x: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.trained, ctx.call, ctx.autocast, ctx.options, inputs = given
        out, cached = torch.empty_like(x), list[Any]([None, None])
        if ctx.call.returns_keys:
            dtype = ctx.autocast[0] if ctx.autocast[1] else x.dtype
            cached = [
                x.new_empty(*x.shape[:2], ctx.trained.key_width(), dtype=dtype) for _ in cached
            ]
        kept = _kernels().layer_forward(x, weights, *inputs, *cached, *ctx.options, out)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, kept, *inputs, *cached, *weights)
        size = ctx.call.layer.sublayers[0].body.head_size
        return out, *(ctx.call.context.split_heads(y, size) for y in cached if y is not None)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        x, kept, *saved = ctx.saved_tensors
        inputs, weights = saved[:6], saved[6:]
        _, needs_x, *needs = ctx.needs_input_grad
        if needs_replay(grads):
            bias, seeds = inputs[0], () if inputs[3] is None else inputs[3].unbind()

            def again(x: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
                leaves = ctx.trained.leaves_in(weights)
                return replay(ctx.call, ctx.autocast, seeds, x, None, bias, None, *leaves)

            return None, *differentiate(again, [x, *weights], [needs_x, *needs], grads)
        grad = torch.zeros_like(x) if grads[0] is None else _aligned(grads[0])
        of_cached = [
            None if y is None else _aligned(y.transpose(1, 2).flatten(2)) for y in grads[1:]
        ]
        grad_x = torch.empty_like(x) if needs_x else None
        found = [
            torch.empty_like(y) if need else None for y, need in zip(weights, needs, strict=True)
        ]
        wanted = grad_x, [*compress(found, needs)], [*compress(range(len(needs)), needs)]
        _kernels().layer_backward(
            _aligned(x), weights, *inputs, *ctx.options, kept, grad, *wanted, *of_cached
        )
        return None, grad_x, *found


def _kernels() -> Any:
    return backends.kernels("cuda")


def _aligned(x: Tensor) -> Tensor:
    if x.is_contiguous() and x.data_ptr() % 16 == 0:
        return x
    return x.clone(memory_format=torch.contiguous_format)
