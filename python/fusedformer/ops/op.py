"""What every op shares: choosing between kernels and reference, autograd, and registration.

A call with kernels takes the cheapest of three paths that is right: the registered op when it is
being traced, an autograd Function when it needs gradients, and otherwise the bare kernel.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedformer import backends
from fusedformer.backends import REFERENCE
from fusedformer.ops import tracing
from fusedformer.ops.arguments import ArgumentError
from fusedformer.ops.tracing import PLAIN_TENSORS, TRACED_TENSORS

Tensors = tuple[Tensor, ...]
Gradients = Sequence[Tensor | None]

_library = torch.library.Library("fusedformer", "FRAGMENT")


class Op:
    """An op's arguments are its tensors, the first of which picks the backend, then its options."""

    tensors: tuple[str, ...]  # a trailing "?" marks an optional one
    options: str  # in schema syntax
    differentiable = 1  # how many leading results carry gradients; the rest only serve backward

    def reference(self, *args: Any) -> Tensors:
        raise NotImplementedError

    def forward(self, kernels: Any, training: bool, *args: Any) -> Tensors:
        """Allocates the results for `kernels` to fill. `training` adds what backward needs."""
        raise NotImplementedError

    def work(self, args: tuple[Any, ...]) -> int:
        """A GPU's time for these arguments, in elements that it could read meanwhile."""
        return args[0].numel()

    def beyond_limits(self, backend: str, args: tuple[Any, ...]) -> str | None:
        """Names what this backend's kernel cannot take about these arguments, if anything."""
        return None

    def save(self, inputs: tuple[Any, ...], results: Tensors) -> tuple[Any, ...]:
        return *inputs, *results[self.differentiable :]

    def backward(
        self, kernels: Any, needs: Sequence[bool], grads: Any, saved: Any, *options: Any
    ) -> Gradients:
        """Gradients for the leading inputs, None where not needed. Autograd itself casts them to
        the input's dtype and sums them over what it broadcast."""
        raise NotImplementedError

    def reference_backward(
        self, needs: Sequence[bool], grads: Any, saved: Any, *options: Any
    ) -> Gradients:
        """`backward` in differentiable operations."""
        inputs = saved[: self.arity]
        return differentiate(
            lambda *tensors: self.reference(*tensors, *options), inputs, needs, grads
        )

    def __init__(self, name: str) -> None:
        self.name = name
        self.arity = len(self.tensors)
        self._register()
        # Named for the op, which is what a result's grad_fn shows.
        self._function = type(name.title().replace("_", ""), (_EagerFunction,), {})

    def run(self, *args: Any) -> Sequence[Tensor]:
        first = args[0]
        active = tracing.active()
        traced, obstacle = (active.records_ops, active.needs_plain_ops) if active else (False, None)
        on_cpu = first.is_cpu
        training = False
        for tensor in args[: self.arity]:
            if tensor is None:
                continue
            if not (tensor.is_cpu if on_cpu else tensor.device == first.device):
                self._reject_devices(args)
            if type(tensor) in TRACED_TENSORS:
                traced = True
            elif type(tensor) not in PLAIN_TENSORS or tensor.layout is not torch.strided:
                obstacle = "tensor subclasses or sparse tensors"
            if tensor.requires_grad:
                training = torch.is_grad_enabled()

        device = first.device
        is_small = not (on_cpu or traced or obstacle) and self.work(args) <= backends.SMALL
        able = () if obstacle else backends.candidates(self.name, device, first.dtype, is_small)
        for backend in able:
            if (obstacle := self.beyond_limits(backend, args)) is None:
                break
        else:
            if backends.forced is not None:
                backends.fall_back(self.name, obstacle or f"{first.dtype} tensors on {device}")
            return self._run_reference(device.type, args)
        if traced:
            return self._registered(*args, backend, training)
        if training:
            return self._function.apply(*args, self, backend)  # type: ignore[attr-defined]
        return self.forward(backends.kernels(backend), False, *args)

    def _run_reference(self, device_type: str, args: tuple[Any, ...]) -> Tensors:
        if device_type == "meta" or not torch.is_autocast_enabled(device_type):
            return self.reference(*args)
        # The inputs are cast already, and autocast would undo the float32 reductions.
        with torch.autocast(device_type, enabled=False):
            return self.reference(*args)

    def _reject_devices(self, args: tuple[Any, ...]) -> None:
        places = [
            f"{name.rstrip('?')} on {tensor.device}"
            for name, tensor in zip(self.tensors, args, strict=False)
            if tensor is not None
        ]
        raise ArgumentError(f"{self.name}: expected one device, but got {', '.join(places)}")

    def record(self, ctx: Any, args: Sequence[Any], results: Tensors, backend: str) -> None:
        ctx.op, ctx.backend, ctx.options = self, backend, args[self.arity :]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*self.save(tuple(args[: self.arity]), results))

    def gradients(self, ctx: Any, grads: Gradients, traced: bool) -> tuple[Tensor | None, ...]:
        """One gradient for each argument of the Function or of the registered op."""
        needs = ctx.needs_input_grad[: self.arity]
        given = [grad for grad in grads if grad is not None]
        # Other kernels than forward's could not read what it saved.
        backend = REFERENCE if backends.forced == REFERENCE else ctx.backend
        if torch.is_grad_enabled() or not all(map(_is_ordinary, given)):
            backend = backends.fall_back(self.name, "second-order or batched gradients")
        found: Gradients
        if not given:
            found = ()
        elif backend == REFERENCE:
            found = self.reference_backward(needs, grads, ctx.saved_tensors, *ctx.options)
        elif traced:
            needed = iter(
                self._registered_backward(grads, ctx.saved_tensors, needs, *ctx.options, backend)
            )
            found = [next(needed) if need else None for need in needs]
        else:
            found = self.backward(
                backends.kernels(backend), needs, grads, ctx.saved_tensors, *ctx.options
            )
        return *found, *[None] * (self.arity + len(ctx.options) + 2 - len(found))

    def _register(self) -> None:
        def forward(kernels: Any, *args: Any) -> list[Tensor]:
            return list(self.forward(kernels or backends.kernels(args[-2]), args[-1], *args[:-2]))

        def backward(kernels: Any, grads: Any, saved: Any, needs: Any, *rest: Any) -> list[Tensor]:
            *options, backend = rest
            needed: list[Tensor] = []
            for grad in self.backward(
                kernels or backends.kernels(backend), needs, grads, saved, *options
            ):
                if grad is not None:  # a registered op's results may not alias each other
                    needed.append(grad.clone() if any(grad is g for g in needed) else grad)
            return needed

        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
            *args, backend, training = inputs
            ctx.mark_non_differentiable(*output[self.differentiable :])
            if not training:  # exported without gradients, and now run with them
                output = [*output, *self._registered(*args, backend, True)[len(output) :]]
            self.record(ctx, args, tuple(output), backend)

        tensors = [
            f"Tensor? {name[:-1]}" if name[-1] == "?" else f"Tensor {name}" for name in self.tensors
        ]
        shared = [self.options, "str backend"] if self.options else ["str backend"]
        self._registered = _define(self.name, [*tensors, *shared, "bool training"], forward)
        self._registered_backward = _define(
            f"{self.name}_backward",
            ["Tensor?[] grads, Tensor?[] saved, bool[] needs", *shared],
            backward,
        )
        torch.library.register_autograd(
            self._registered,
            lambda ctx, grads: self.gradients(ctx, grads[: self.differentiable], traced=True),
            setup_context=setup_context,
            lib=_library,
        )


class _EagerFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensors:
        *args, op, backend = arguments
        results = op.forward(backends.kernels(backend), True, *args)
        op.record(ctx, args, results, backend)
        return results[: op.differentiable]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        active = tracing.active()
        return ctx.op.gradients(ctx, grads, active is not None and active.records_ops)


class _NoKernels:
    """Stands in for a backend, so that an op's own allocation code gives its results' shapes."""

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *args: None


def _define(name: str, parameters: list[str], body: Callable[..., list[Tensor]]) -> Any:
    _library.define(
        f"{name}({', '.join(parameters)}) -> Tensor[]", tags=[torch.Tag.pt2_compliant_tag]
    )
    _library.impl(name, lambda *args: body(None, *args), "CompositeExplicitAutograd")
    op = getattr(torch.ops.fusedformer, name).default
    torch.library.register_fake(op, lambda *args: body(_NoKernels(), *args), lib=_library)
    return op


def _is_ordinary(grad: Tensor) -> bool:
    return torch.compiler.is_compiling() or not (
        torch._C._are_functorch_transforms_active()
        or torch._C._functorch.is_legacy_batchedtensor(grad)
    )


def differentiate(
    function: Callable[..., Tensors], inputs: Sequence[Any], needs: Sequence[bool], grads: Gradients
) -> Gradients:
    """The gradients of `function`, themselves differentiable if gradients are being recorded."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases keep apart the gradients of a tensor that is passed twice.
        inputs = [x.view_as(x) if need else x for x, need in zip(inputs, needs, strict=True)]
        pairs = zip(function(*inputs), grads, strict=False)
        used = [(out, grad) for out, grad in pairs if grad is not None and out.requires_grad]
    wanted = [x for x, need in zip(inputs, needs, strict=True) if need]
    if not used:
        return [None] * len(needs)
    outputs, incoming = zip(*used, strict=True)
    found = iter(
        torch.autograd.grad(outputs, wanted, incoming, create_graph=create_graph, allow_unused=True)
    )
    return [next(found) if need else None for need in needs]
