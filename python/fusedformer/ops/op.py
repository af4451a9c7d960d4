"""What every op shares: choosing between kernels and reference, autograd, and registration.

A call with kernels takes the cheapest of three paths that is right: the registered op when it is
being traced, an autograd Function when it needs gradients, and otherwise the bare kernel.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fusedformer import backends
from fusedformer.backends import REFERENCE, TORCH, torch_products
from fusedformer.backends.compiling import constant_when_compiling
from fusedformer.ops import first_use, tracing
from fusedformer.ops.arguments import ArgumentError
from fusedformer.ops.samples import Operand, Sample
from fusedformer.ops.tracing import PLAIN_TENSORS, TRACED_TENSORS
from fusedformer.reference.gradients import Gradients, Tensors, differentiate

OPS: dict[str, "Op"] = {}
_library = torch.library.Library("fusedformer", "FRAGMENT")


class Op:
    """An op's arguments are its tensors, the first of which picks the backend, then its options."""

    tensors: tuple[str, ...]  # a trailing "?" marks an optional one
    options: str  # in schema syntax
    outputs = 1  # how many leading results every call has
    differentiable = 1  # how many leading results carry gradients; the rest only serve backward

    def reference(self, *args: Any) -> Tensors:
        raise NotImplementedError

    def on_torch(self, *args: Any) -> Tensors:
        """With PyTorch's own fused operators."""
        raise NotImplementedError

    def sample(self, args: Sequence[Any], backend: str) -> Sample:
        """A small input that needs the same kernels as `args`."""
        raise NotImplementedError

    def forward(self, kernels: Any, training: bool, *args: Any) -> Tensors:
        """Allocates the results for `kernels` to fill. `training` adds what backward needs."""
        raise NotImplementedError

    def is_small(self, args: Sequence[Any]) -> bool:
        """Whether launching this call takes a host longer than running it takes a GPU."""
        return bool(args[0].numel() <= backends.SMALL)

    def table_entry(self, args: Sequence[Any], is_traced: bool = False) -> tuple[str, str]:
        """Where in the table of GPU defaults this call is looked up. Traced sizes are not read."""
        return self.name, backends.kind_of(args[0].dtype, not is_traced and self.is_small(args))

    def beyond_limits(self, backend: str, args: Sequence[Any]) -> str | None:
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

    def last_backward(self, *args: Any) -> Gradients:
        """`backward`, where the graph is then freed, so that saved results may be overwritten."""
        return self.backward(*args)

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
        names = [option.split()[-1] for option in self.options.split(", ") if option]
        # Where there is dropout, its seed is the last tensor.
        self.dropout_at = self.arity + names.index("dropout_p") if "dropout_p" in names else None
        OPS[name] = self
        self._register()
        # Named for the op, which is what a result's grad_fn shows.
        self._function = type(name.title().replace("_", ""), (_EagerFunction,), {})

    def run(self, *args: Any) -> Sequence[Tensor]:
        """The caller leaves the seed None: only our own dropout draws one."""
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

        backend = None if obstacle else self.choose(args, training, traced)
        if backend == TORCH:
            return self.on_torch(*args)
        args = self.with_seed(args)
        if backend is None:
            if backends.forced is not None:
                obstacle = obstacle or self.beyond_limits(backends.forced, args)
                backends.fall_back(
                    self.name, obstacle or f"{first.dtype} tensors on {first.device}"
                )
            return self.run_reference(args)
        if traced:
            return self._registered(*args, backend, training)
        if training:
            return self._function.apply(*args, self, backend)  # type: ignore[attr-defined]
        return self.forward(backends.kernels(backend), False, *args)

    def choose(self, args: Sequence[Any], training: bool, traced: bool = False) -> str | None:
        """The best backend that takes these arguments, or None for the reference."""
        first = args[0]
        name, kind = (self.name, None) if first.is_cpu else self.table_entry(args, traced)
        for backend in backends.candidates(name, first.device, first.dtype, kind):
            if backend in ("cpu", TORCH) or (
                self.beyond_limits(backend, args) is None and self.is_sound(backend, args, training)
            ):
                return backend
        return None

    def is_sound(self, backend: str, args: Sequence[Any], training: bool) -> bool:
        """A GPU kernel must pass a comparison with PyTorch first, unless it is forced."""
        if backends.forced is not None:
            return True
        # A checkpoint's two passes must get the same backend, or their dropout masks could differ.
        if self.dropout_at is not None and args[self.dropout_at] > 0:
            training = True
        use = self.name, backend, args[0].device, args[0].dtype, training, backends.uses_hopper
        known = None if is_dynamo_compiling() else first_use.verdicts.get(use)  # type: ignore[call-overload]
        if known is not None:
            return known
        operands, options = self.sample(args, backend)
        return _passes(use, tuple(x and tuple(x) for x in operands), options)

    def with_seed(self, args: Any) -> Any:
        """The seed comes from torch's generator, outside the op, so that manual_seed,
        checkpointing, torch.compile and graph capture treat it as they treat torch's dropout."""
        if self.dropout_at is None or args[self.dropout_at] == 0:
            return args
        seed = torch.randint(2**63 - 1, (), device=args[0].device)
        return *args[: self.arity - 1], seed, *args[self.arity :]

    def run_reference(self, args: Sequence[Any]) -> Tensors:
        device_type = args[0].device.type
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
        if torch.is_grad_enabled() or not all(map(is_ordinary, given)):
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
            is_kept = torch._C._autograd._get_current_graph_task_keep_graph()
            found = (self.backward if is_kept else self.last_backward)(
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


@constant_when_compiling
def _passes(use: tuple[Any, ...], operands: tuple[Any, ...], options: tuple[Any, ...]) -> bool:
    """Takes plain tuples, which is all that `torch.compile` can hand over."""
    sample = Sample(tuple(x and Operand(*x) for x in operands), options)
    return first_use.is_sound(OPS[use[0]], first_use.Use(*use), sample)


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

    products_backward = staticmethod(torch_products.products_backward)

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


def is_ordinary(grad: Tensor) -> bool:
    return torch.compiler.is_compiling() or not (
        torch._C._are_functorch_transforms_active()
        or torch._C._functorch.is_legacy_batchedtensor(grad)
    )
