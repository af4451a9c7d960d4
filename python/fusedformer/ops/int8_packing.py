"""Quantising a weight, and laying it out as csrc/cpu/int8_weight.h describes."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fusedformer.backends import cpu
from fusedformer.reference.int8 import Quantized, depth_for, gain

MOST_INPUTS = 1 << 17
_LINE, _PANEL = 64, 16
# Of the mean, so that a weight of zero divides nothing.
_LEAST_SHARE = 0.1


def balance(weights: Sequence[Tensor], spread: Tensor) -> Tensor:
    """What to divide each input by, and to multiply its weights by, so that the two are as uneven
    as each other. `spread` is each channel's, in the input of all these `weights`."""
    norms = torch.stack([x.float().square().sum(0) for x in weights]).sum(0).sqrt()
    spread, norms = (x.double().abs() for x in (spread, norms))
    spread, norms = ((x / x.mean()).nan_to_num(1).clamp(min=_LEAST_SHARE) for x in (spread, norms))
    return (spread / norms).sqrt().float()


def quantize_weight(
    weight: Tensor, shifts: Tensor | None = None, divisors: Tensor | None = None
) -> Quantized:
    """Any `shifts` and `divisors` of the inputs give the same product, but for its rounding."""
    outputs, inputs = weight.shape
    depth = depth_for(inputs)
    zeros = weight.new_zeros(depth, dtype=torch.float32)
    padded = zeros if shifts is None else F.pad(shifts.float(), (0, depth - inputs))
    factors = weight.new_tensor(_signs(depth), dtype=torch.float32)
    if divisors is not None:
        factors[:inputs] *= divisors
    values, scales = weight.new_empty(outputs, depth, dtype=torch.int8), zeros.new_empty(outputs)
    rows = weight.float().contiguous()
    cpu.int8_quantize(rows, zeros, factors, values, scales)
    # Dividing the inputs by the gain first keeps their sums in range.
    inverse = 1 / (factors * gain(depth))
    return Quantized(inputs, padded, inverse, values, scales, (rows * padded[:inputs]).sum(1))


@cache
def _signs(depth: int) -> list[int]:
    return (1 - 2 * (np.random.PCG64(0).random_raw(depth) & 1).astype(int)).tolist()


def pack(weight: Quantized) -> Tensor:
    outputs, depth = weight.values.shape
    packed = weight.values.new_zeros(
        _LINE + 8 * depth + -(-outputs // _PANEL) * _LINE * (3 + depth // 4)
    )
    shape, transform, numbers, values = _parts(packed, depth)
    shape[:2] = shape.new_tensor([outputs, weight.inputs])
    transform.copy_(torch.stack([weight.shifts, weight.factors]))
    spare = -outputs % _PANEL
    unsigned = weight.values.view(torch.uint8) ^ 0x80
    sums = unsigned.sum(1, dtype=torch.int32).view(torch.float32)
    for line, x in enumerate((weight.scales, weight.offsets, sums)):
        numbers[:, line] = F.pad(x, (0, spare)).view(-1, _PANEL)
    quads = F.pad(unsigned.contiguous().view(torch.int32), (0, 0, 0, spare))
    values.copy_(quads.view(values.shape))
    return packed


def unpack(packed: Tensor) -> Quantized:
    outputs, inputs = packed[:16].view(torch.int64).tolist()
    _, transform, numbers, values = _parts(packed, depth_for(inputs))
    parts = (
        *transform,
        values.flatten(0, 1)[:outputs],
        *(numbers[:, line].flatten()[:outputs] for line in (0, 1)),
    )
    shifts, factors, quads, scales, offsets = (
        x.clone(memory_format=torch.contiguous_format) for x in parts
    )
    return Quantized(inputs, shifts, factors, quads.view(torch.int8) ^ -0x80, scales, offsets)


def _parts(packed: Tensor, depth: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Views of it. The last is (panels, outputs, quads of inputs)."""
    shape, transform, rest = packed.tensor_split([_LINE, _LINE + 8 * depth])
    panels = rest.view(torch.int32).view(-1, 3 + depth // 4, _PANEL)
    return (
        shape.view(torch.int64),
        transform.view(torch.float32).view(2, depth),
        panels[:, :3].view(torch.float32),
        panels[:, 3:].transpose(1, 2),
    )
