"""Makes Triton's interpreter a stricter and truer stand-in for a GPU.

It gains bfloat16 arithmetic, and fails a kernel that reads or writes outside its arguments, uses a
masked lane that has no `other`, or lets one program touch what another has written.
"""

import os
import runpy
import sys
from dataclasses import replace

os.environ["TRITON_INTERPRET"] = "1"

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import (
    GridExecutor,
    InterpretedFunction,
    InterpreterBuilder,
    TensorHandle,
)

_cast, _dot = InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot
_load, _store = InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store
_run = GridExecutor.__call__


def _widened(x):
    if x.dtype.scalar != tl.bfloat16:
        return x
    return TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def cast(builder, x, dtype):
    if dtype.scalar != tl.bfloat16:
        return _cast(builder, _widened(x), dtype)
    rounded = torch.from_numpy(np.array(x.data, np.float32)).bfloat16()
    return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def erf(builder, x):
    """The original calls Python for each element."""
    exact = torch.from_numpy(np.array(x.data, np.float64)).erf()
    return TensorHandle(exact.numpy().astype(x.data.dtype), x.dtype.scalar)


def dot(builder, a, b, start, *rest):
    if a.dtype.scalar != tl.float32:
        return _dot(builder, _widened(a), _widened(b), start, *rest)
    # A card makes one chain of multiply-adds. The host's BLAS rounds differently in each shape of
    # tile, so that attention's backward would not get the scores of its forward again.
    left, right, total = a.data.astype(np.float64), b.data.astype(np.float64), start.data
    for k in range(left.shape[-1]):
        total = (left[..., k, None] * right[..., None, k, :] + total).astype(np.float32)
    return TensorHandle(total, tl.float32)


class Memory:
    """The running launch's arguments, with the programs that wrote and read each element."""

    def __init__(self, arguments):
        storages = {
            x.untyped_storage().data_ptr(): x
            for x in torch.utils._pytree.tree_leaves(arguments)
            if torch.is_tensor(x)
        }
        self.tensors = sorted(
            (start, start + x.untyped_storage().nbytes(), x.element_size())
            for start, x in storages.items()
        )
        self.owners = {}

    def access(self, pointers, mask, program, writes):
        addresses = pointers.data[
            np.broadcast_to(mask.data, pointers.data.shape).astype(bool)
        ].astype(np.int64)
        if addresses.size == 0:
            return
        low, high = addresses.min(), addresses.max()
        inside = [
            tensor for tensor in self.tensors if tensor[0] <= low and high + tensor[2] <= tensor[1]
        ]
        assert inside, "access outside the kernel's arguments"
        start, end, size = inside[0]
        if start not in self.owners:
            self.owners[start] = np.zeros((2, (end - start) // size), np.int32)
        writer, reader = self.owners[start]
        index, me = (addresses - start) // size, program + 1
        for other in (writer, reader) if writes else (writer,):
            assert ((other[index] == 0) | (other[index] == me)).all(), "two programs race"
        if writes:
            writer[index] = me
        else:
            reader[index] = np.where((reader[index] == 0) | (reader[index] == me), me, -1)


def load(builder, pointers, mask, other, *rest):
    assert other is not None or mask.data.all(), "masked load without `other`"
    builder.memory.access(pointers, mask, builder.grid_idx[0], writes=False)
    return _load(builder, pointers, mask, other, *rest)


def store(builder, pointers, value, mask, *rest):
    builder.memory.access(pointers, mask, builder.grid_idx[0], writes=True)
    return _store(builder, pointers, value, mask, *rest)


def run(executor, *args, **kwargs):
    interpreter.interpreter_builder.memory = Memory(args)
    # A launch that writes its arguments back would bump their versions, which a GPU does not.
    executor._restore_args_dev = lambda *_: None
    # Triton's own library functions see the language through another module, patched here.
    scope = interpreter._patch_lang(tl.standard.zeros.fn)
    try:
        with np.errstate(all="ignore"):
            return _run(executor, *args, **kwargs)
    finally:
        scope.restore()


def call(function, *args, **kwargs):
    """The original patches the whole language again at each call, which takes most of the time."""
    return function.rewrite()(*args, **kwargs)


InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot = cast, dot
InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store = load, store
InterpreterBuilder.create_erf = erf
# It works out these conditions, and then does not assert them.
interpreter.interpreter_builder.options = replace(
    interpreter.interpreter_builder.options, sanitize_overflow=False
)
GridExecutor.__call__ = run
InterpretedFunction.__call__ = call

if __name__ == "__main__":  # like `python -m`
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__")
