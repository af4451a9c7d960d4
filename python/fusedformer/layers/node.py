"""Training a layer as one node of the autograd graph.

A node in Python costs the host more than a small kernel does, and a layer has seven ops. So inside
one node the executor's steps call the kernels bare, and note on a tape how to go back.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedformer import backends
from fusedformer.layers.context import Angles, Context, separate
from fusedformer.layers.description import (
    Adapted,
    Attention,
    Dense,
    FeedForward,
    Layer,
    Norm,
    NormKind,
    Scale,
)
from fusedformer.layers.executor import execute
from fusedformer.layers.steps import Steps
from fusedformer.ops.arguments import ACTIVATION_CODES, check_dropout, check_mask, invalid
from fusedformer.ops.attention import scale_for
from fusedformer.ops.autocast import autocast_lower
from fusedformer.ops.linear import Product, check_layer, product_gradients
from fusedformer.ops.op import OPS, Op, is_ordinary
from fusedformer.ops.rotary import check_rotary, needs_more_than_kernels
from fusedformer.ops.tracing import PLAIN_TENSORS, active
from fusedformer.reference import dropout as reference_dropout
from fusedformer.reference.gradients import Gradients, differentiate
from fusedformer.reference.low_rank import activated

Leaves = Sequence[Dense | Norm | Scale]

_PLAIN = frozenset(PLAIN_TENSORS)
_dtype, _requires_grad = attrgetter("dtype"), attrgetter("requires_grad")
_place = attrgetter("device", "layout")


def run_as_one_node(
    layer: Layer, leaves: Leaves, x: Tensor, context: Context, has_dropout: bool
) -> Sequence[Tensor] | None:
    """The output, and for a cache, which must be empty, each attention's keys and values. None
    where this does not apply. `leaves` are all of the layer's."""
    weights = [tensor for leaf in leaves for tensor in leaf.read()]
    tensors = x, context.memory, context.mask.bias, context.memory_mask.bias, *weights
    # Masks have dtypes of their own.
    given = [y for y in (x, context.memory, *weights) if y is not None]
    every = [*given, *(y for y in tensors[2:4] if y is not None)]
    if not (
        _PLAIN.issuperset(map(type, every))
        and len(set(map(_dtype, given))) == len(set(map(_place, every))) == 1
        and x.layout is torch.strided
    ):
        return None
    if (angles := context.mask.angles) is not None and (
        needs_more_than_kernels(x, *angles, None)
        or not all(type(y) is Tensor and y.device == x.device for y in angles)
    ):
        return None
    needs_gradients = any(map(_requires_grad, every))
    # With dropout a checkpoint's first pass, which has no gradients, must go the same way.
    if not (has_dropout or (needs_gradients and torch.is_grad_enabled())):
        return None
    if torch._C._is_any_autocast_enabled() and x.dtype is not torch.float32:
        return None
    if not _may_have_kernels(layer.sublayers[0].body, x, context):
        return None
    try:
        return _LayerNode.apply(Call.of(layer, leaves, context), *tensors)
    except _NoKernel:
        return None


def _may_have_kernels(body: Any, x: Tensor, context: Context) -> bool:
    """Finds the usual reasons for `_NoKernel` before any work is done."""
    dtype = (
        autocast_lower(x.new_empty(0))[0].dtype if torch._C._is_any_autocast_enabled() else x.dtype
    )
    if backends.candidates("qkv", x.device, dtype, "small")[:1] in ((), (backends.TORCH,)):
        return False
    if x.is_cpu or x.shape[-1] % body.head_size:
        return True
    heads = context.split_heads(x.new_empty(x.shape, dtype=dtype, device="meta"), body.head_size)
    op, args = _attention_call(heads, heads, heads, body, context._replace(pools=None))
    name, kind = op.table_entry(args)
    return backends.candidates(name, x.device, dtype, kind)[:1] != (backends.TORCH,)


class _NoKernel(Exception):
    """An op goes to PyTorch's own operators, which need autograd."""


class Call(NamedTuple):
    layer: Layer
    leaves: Leaves
    context: Context
    records: bool
    returns_keys: bool

    @classmethod
    def of(cls, layer: Layer, leaves: Leaves, context: Context) -> "Call":
        # A node must not keep tensors alive by itself, or a checkpoint would not free them.
        bare = _with_tensors(context, None, None, None)
        bare = bare if context.cache is None else bare._replace(cache=None)
        return cls(layer, leaves, bare, torch.is_grad_enabled(), context.cache is not None)


def _with_tensors(context: Context, memory: Any, bias: Any, memory_bias: Any) -> Context:
    if (
        memory is context.memory
        and bias is context.mask[0]
        and memory_bias is context.memory_mask[0]
    ):
        return context
    masks = context.mask._replace(bias=bias), context.memory_mask._replace(bias=memory_bias)
    return context._replace(memory=memory, mask=masks[0], memory_mask=masks[1])


def _attention_call(q: Tensor, k: Tensor, v: Tensor, body: Attention, context: Context) -> Any:
    mask = context.mask_for(body.reads_memory)
    cu_seq_q, cu_seq_k, max_q, max_k = context.offsets()
    op = OPS["varlen_attention" if context.packs_attention else "attention"]
    return op, (
        q,
        k,
        v,
        mask.bias,
        cu_seq_q,
        cu_seq_k,
        None,
        max_q,
        max_k,
        body.scale,
        mask.is_causal,
        body.dropout,
        *mask.window,
    )


class _Entry(NamedTuple):
    """One step on the tape. Values that need a gradient are known by their number."""

    backward: Callable[[Sequence[bool], Gradients, Sequence[Any]], Gradients]
    inputs: list[int | None]
    outputs: list[tuple[int, torch.dtype]]
    saved: slice


class _Tape(Steps):
    def __init__(self, call: Call, tensors: Sequence[Any], needs: Sequence[bool]) -> None:
        pairs = zip(tensors[4::2], tensors[5::2], strict=True)
        self._weights = dict(zip(map(id, call.leaves), pairs, strict=True))
        # A CPU has one backend for every op.
        on_cpu = tensors[0].is_cpu and (backends.forced or backends.ON_CPU[0]) == "cpu"
        self._kernels: Any = backends.cpu if on_cpu else None
        self._autocasts = torch._C._is_any_autocast_enabled()
        # A tensor that is given twice has one number, and gets its whole gradient once.
        self._values: list[Any] = list(tensors)
        self.numbers = {id(x): i for i, x in enumerate(tensors) if needs[i]}
        self.entries: list[_Entry] = []
        self.saved: list[Any] = list(tensors)
        self.seeds: list[int] = []  # their places in `saved`
        self.keys_and_values: list[Tensor] = []

    def run(self, op: Op, args: Any, training: bool) -> tuple[Any, Any, Sequence[Tensor]]:
        """The backend, the arguments with their seed, and the results."""
        if (kernels := self._kernels) is None:
            backend = op.choose(args, training)
            if backend is None or backend == backends.TORCH:
                raise _NoKernel
            kernels = backends.kernels(backend)
        seeded = op.with_seed(args)
        if seeded is not args:
            check_dropout(op.name, args[op.dropout_at])
            self.seeds.append(len(self.saved))
            self.saved.append(seeded[op.arity - 1])
        return kernels, seeded, op.forward(kernels, training, *seeded)

    def _numbers_of(self, tensors: Sequence[Any]) -> list[int | None] | None:
        numbers = list(map(self.numbers.get, map(id, tensors)))
        return numbers if numbers.count(None) < len(numbers) else None

    def _record(self, backward: Any, inputs: Any, outputs: Sequence[Tensor], saved: Any) -> None:
        numbered = []
        for out in outputs:
            self.numbers[id(out)] = number = len(self._values)
            self._values.append(out)  # so that no other tensor gets its id
            numbered.append((number, out.dtype))
        start = len(self.saved)
        self.saved += saved
        self.entries.append(_Entry(backward, inputs, numbered, slice(start, len(self.saved))))

    def _apply(self, name: str, tensors: Any, *options: Any) -> Sequence[Tensor]:
        op, inputs = OPS[name], self._numbers_of(tensors)
        if self._autocasts and isinstance(op, Product):
            tensors = autocast_lower(*tensors)
        kernels, args, results = self.run(op, (*tensors, *options), inputs is not None)
        if inputs is not None:
            backward = partial(
                _qkv_backward if name == "qkv" else _op_backward, op, kernels, options
            )
            saved = op.save(args[: op.arity], tuple(results))
            self._record(backward, inputs, results[: op.differentiable], saved)
        return results

    def _layer_of(self, leaf: Any, inputs: int) -> tuple[Any, Any]:
        weight, bias = self._weights[id(leaf)]
        check_layer("linear", weight.dtype, inputs, weight, bias)
        return weight, bias

    def project(self, x: Tensor, leaf: Any, activation: Any = None) -> Tensor:
        return self._apply("linear", (x, *self._layer_of(leaf, x.shape[-1])), 0)[0]

    def project_all(self, x: Tensor, leaves: Sequence[Any]) -> Sequence[Tensor]:
        if len(leaves) < 3:
            return [self.project(x, leaf) for leaf in leaves]
        width = x.shape[-1]
        return self._apply("qkv", (x, *[y for leaf in leaves for y in self._layer_of(leaf, width)]))

    def feed_forward(self, x: Tensor, body: FeedForward) -> Tensor:
        parts: Any = body
        w1, b1 = self._layer_of(body.expand, x.shape[-1])
        w2, b2 = self._layer_of(body.contract, w1.shape[0])
        up, b_up = (None, None) if body.up is None else self._layer_of(body.up, x.shape[-1])
        if b_up is not None or (up is not None and up.shape != w1.shape):
            raise _NoKernel
        options = ACTIVATION_CODES[parts.activation], body.dropout
        return self._apply("feed_forward", (x, w1, b1, w2, b2, up, None), *options)[0]

    def _add_norm(self, x: Tensor, residual: Any, dropout: Any, norm: Any, both: bool) -> Any:
        weight, bias = self._weights[id(norm)]
        shape, row = x.shape, (norm.width,)
        if (
            shape[-1] != norm.width
            or (residual is not None and residual.shape != shape)
            or (weight is not None and weight.shape != row)
            or (bias is not None and bias.shape != row)
        ):
            raise _NoKernel
        name = "add_layer_norm" if norm.kind is NormKind.LAYER else "add_rms_norm"
        results = self._apply(name, (x, residual, weight, bias, None), norm.eps, dropout, both)
        return results if both else results[0]

    def add(self, x: Tensor, residual: Any, dropout: Any) -> Tensor:
        if residual.shape != x.shape:
            raise _NoKernel
        if dropout:
            x = self._apply("add_rms_norm", (x, None, None, None, None), 1e-6, dropout, True)[1]
        out = x + residual
        if (inputs := self._numbers_of((x, residual))) is not None:
            self._record(_add_backward, inputs, [out], ())
        return out

    def scale(self, x: Tensor, leaf: Any) -> Tensor:
        factors = self._weights[id(leaf)][0]
        out = x * factors
        if (inputs := self._numbers_of((x, factors))) is not None:
            saved = None if inputs[1] is None else x, factors
            self._record(_scale_backward, inputs, [out], saved)
        return out

    def pool(self, x: Tensor, context: Context) -> Tensor:
        out = context.pooled(x)
        if (inputs := self._numbers_of((x,))) is not None:
            bare = _with_tensors(context, None, None, None)
            self._record(partial(_pool_backward, x.shape, bare), inputs, [out], ())
        return out

    def separate(self, projected: Sequence[Tensor]) -> Sequence[Tensor]:
        parts, stacked = separate(projected), len(projected) - 1
        if stacked < 2 and (inputs := self._numbers_of(projected[-1:])) is not None:
            self._record(_separate_backward, inputs, parts[stacked:], ())
        return parts

    def rotate(self, x: Tensor, angles: Angles, norm: Any) -> Tensor:
        tensors = x, *angles, None if norm is None else self._weights[id(norm)][0]
        check_rotary(*tensors)
        return self._apply("rotary", tensors, 0.0 if norm is None else norm.eps)[0]

    def attend(self, projected: Sequence[Tensor], body: Attention, context: Context) -> Tensor:
        q, k, v = (context.split_heads(x, body.head_size) for x in separate(projected))
        if k.shape != v.shape or q.shape[1] % k.shape[1] or (q.dim() == 4 and len(k) != len(q)):
            raise invalid("attention", "key", f"match the queries {tuple(q.shape)}", k)
        op, args = _attention_call(q, k, v, body, context)
        inputs = self._numbers_of((*projected, bias := args[3]))
        if bias is not None and self._autocasts and bias.dtype != torch.float32:
            args = *args[:3], *autocast_lower(bias), *args[4:]
        if bias is not None and q.dim() == 4:
            check_mask("attention", "attn_mask", args[3], q.dtype, (*q.shape[:3], k.shape[2]))
        kernels, args, results = self.run(op, args, inputs is not None)
        out = context.join_heads(results[0])
        self.keys_and_values += k, v
        if inputs is not None:
            layout = _with_tensors(context, None, None, None), body.head_size
            shapes = [x.shape for x in projected]
            backward = partial(_attention_backward, kernels, layout, shapes, args[7:])
            self._record(backward, inputs, [out, k, v], (*args[:7], *results))
        return out


def _op_backward(op: Op, kernels: Any, options: Any, needs: Any, grads: Any, saved: Any) -> Any:
    return op.backward(kernels, needs, grads, saved, *options)


def _qkv_backward(op: Op, kernels: Any, options: Any, needs: Any, grads: Any, saved: Any) -> Any:
    """Gradients that `_new_gradients` has put side by side need three launches and not nine."""
    stacked = None if any(grad is None for grad in grads) else grads[0]._base
    if stacked is None or any(x._base is not stacked for x in grads) or needs[1:5] != needs[3:]:
        return op.backward(kernels, needs, grads, saved)
    weight, widths = torch.cat(saved[1::2]), [grad.shape[-1] for grad in grads]
    grad_x, *of_stack = product_gradients(kernels, saved[0], [stacked], [weight], needs[:3])
    parts = ([None] * 3 if grad is None else grad.split_with_sizes(widths) for grad in of_stack)
    return grad_x, *chain.from_iterable(zip(*parts, strict=True))


def _new_gradients(kernels: Any, like: Tensor, shapes: Any, needs: Sequence[bool]) -> list[Any]:
    are_alike = len(shapes) == 3 and all(needs[:3]) and shapes[0][:-1] == shapes[1][:-1]
    if kernels is backends.cpu or not are_alike:
        return [like.new_empty(x) if need else None for x, need in zip(shapes, needs, strict=False)]
    widths = [shape[-1] for shape in shapes]
    return list(like.new_empty(*shapes[0][:-1], sum(widths)).split_with_sizes(widths, -1))


def _add_backward(needs: Any, grads: Any, saved: Any) -> Gradients:
    return grads[0], grads[0]


def _scale_backward(needs: Any, grads: Any, saved: Any) -> Gradients:
    (grad,), (x, factors) = grads, saved
    grad_factors = (grad * x).sum_to_size(factors.shape) if needs[1] else None
    return grad * factors if needs[0] else None, grad_factors


def _separate_backward(needs: Any, grads: Any, saved: Any) -> Gradients:
    return (torch.cat(grads, -1),)


def _pool_backward(shape: Any, context: Context, needs: Any, grads: Any, _: Any) -> Gradients:
    whole = grads[0].new_zeros(shape)
    if context.packing is not None:
        return (whole.index_add_(1, context.pooled_places(), grads[0]),)
    context.pooled(whole).copy_(grads[0])
    return (whole,)


def _attention_backward(
    kernels: Any, layout: Any, shapes: Any, options: Any, needs: Any, grads: Any, saved: Any
) -> Gradients:
    """Writes each gradient where its projection's backward reads it, stacked ones side by side."""
    (context, head_size), (max_q, max_k, scale, *rest) = layout, options
    found = _new_gradients(kernels, saved[0], shapes, needs)
    parts: list[Any] = found
    if len(found) < 3:
        parts = (
            [*found[:-1], *[None] * (4 - len(found))] if found[-1] is None else [*separate(parts)]
        )
    heads = [x if x is None else context.split_heads(x, head_size) for x in parts]
    grad_bias = torch.empty_like(saved[3]) if needs[-1] else None
    grad_out = context.split_heads(grads[0], head_size)
    scale = scale_for(saved[0], scale)
    kernels.attention_backward(grad_out, saved, [*heads, grad_bias], max_q, max_k, scale, *rest)
    for total, from_cache in zip(heads[1:], grads[1:], strict=True):
        if total is not None and from_cache is not None:
            total += from_cache
    return *found, grad_bias


class _Replay(_Tape):
    """The same steps in differentiable operations, with the dropout masks that forward drew."""

    def __init__(self, call: Call, tensors: Sequence[Any], seeds: Sequence[Tensor]) -> None:
        super().__init__(call, tensors, [False] * len(tensors))
        self._seeds = iter(seeds)

    def run(self, op: Op, args: Any, training: bool) -> tuple[Any, Any, Sequence[Tensor]]:
        if op.dropout_at is not None and args[op.dropout_at]:
            args = *args[: op.arity - 1], next(self._seeds), *args[op.arity :]
        return None, args, op.run_reference(args)

    def project(self, x: Tensor, leaf: Any, activation: Any = None) -> Tensor:
        if not isinstance(leaf, Adapted):
            return super().project(x, leaf)
        down, up = (self._weights[id(y)][0].to(x.dtype) for y in (leaf.down, leaf.up))
        tensors = x, *self._weights[id(leaf.base)], down, up, None, None
        return self._apply("low_rank_linear", tensors, 0, leaf.scaling, leaf.dropout)[0]

    def project_all(self, x: Tensor, leaves: Sequence[Any]) -> Sequence[Tensor]:
        return [self.project(x, leaf) for leaf in leaves]

    def feed_forward(self, x: Tensor, body: Any) -> Tensor:
        pre, gate = self.expand(x, body)
        hidden = activated(pre, gate, ACTIVATION_CODES[body.activation])
        if body.dropout:
            hidden = reference_dropout.dropout(hidden, next(self._seeds), body.dropout)
        return self.project(hidden, body.contract)


def _execute(call: Call, tensors: Sequence[Any], tape: _Tape) -> tuple[Tensor, ...]:
    out = execute(call.layer, tensors[0], _with_tensors(call.context, *tensors[1:4]), tape)
    return (out, *tape.keys_and_values) if call.returns_keys else (out,)


class _LayerNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, *tensors: Any) -> tuple[Tensor, ...]:
        needs = ctx.needs_input_grad[1:] if call.records else [False] * len(tensors)
        tape = _Tape(call, tensors, needs)
        results = _execute(call, tensors, tape)
        device_type = results[0].device.type
        ctx.call, ctx.entries, ctx.seeds = call, tape.entries, tape.seeds
        ctx.results, ctx.shape = [tape.numbers.get(id(x)) for x in results], results[0].shape
        ctx.dtype = results[0].dtype
        ctx.set_materialize_grads(False)
        ctx.autocast = torch.get_autocast_dtype(device_type), torch.is_autocast_enabled(device_type)
        ctx.save_for_backward(*tape.saved)
        return results

    @staticmethod
    def backward(ctx: Any, *given: Any) -> tuple[Tensor | None, ...]:
        saved, needs = ctx.saved_tensors, ctx.needs_input_grad[1:]
        if needs_replay(given):
            seeds = [saved[place] for place in ctx.seeds]
            again = partial(replay, ctx.call, ctx.autocast, seeds)
            return None, *differentiate(again, saved[: len(needs)], needs, given)
        grads = dict(zip(ctx.results, given, strict=True))
        if given[0] is None:
            grads[ctx.results[0]] = saved[0].new_zeros(ctx.shape, dtype=ctx.dtype)
        for backward, inputs, outputs, place in reversed(ctx.entries):
            incoming = [_as(grads.pop(number, None), dtype) for number, dtype in outputs]
            found = backward([x is not None for x in inputs], incoming, saved[place])
            for number, part in zip(inputs, found, strict=False):
                if number is not None and part is not None:
                    grads[number] = grads[number] + part if number in grads else part
        return None, *map(grads.get, range(len(needs)))


def _as(grad: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return grad if grad is None or grad.dtype is dtype else grad.to(dtype)


def needs_replay(grads: Gradients) -> bool:
    is_watched = torch.is_grad_enabled() or active() or backends.forced == backends.REFERENCE
    return bool(is_watched) or not all(x is None or is_ordinary(x) for x in grads)


def replay(
    call: Call, autocast: tuple[torch.dtype, bool], seeds: Sequence[Tensor], *tensors: Any
) -> tuple[Tensor, ...]:
    """The layer in differentiable operations."""
    backends.fall_back("a layer", "second-order, batched or traced gradients")
    with torch.autocast(tensors[0].device.type, *autocast, cache_enabled=False):
        return _execute(call, tensors, _Replay(call, tensors, seeds))
