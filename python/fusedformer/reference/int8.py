"""Products in int8, without calibration.

A few channels of a Transformer's activations are far larger than the rest, and would take all of
int8's range. So inputs and weights are both multiplied by one orthogonal matrix with random signs,
which leaves their product as it is and spreads each outlier over all channels. The idea is
QuaRot's (Ashkboos et al., 2024). Each token and each output then has one scale.
"""

from functools import reduce
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedformer.reference.activation import activate

_CHUNK = 64


class Quantized(NamedTuple):
    """`x @ weight.T` is `rotate((x - shifts) * factors) @ (values * scales[:, None]).T + offsets`,
    with x padded by zeros from `inputs` to the depth of `values`."""

    inputs: int
    shifts: Tensor
    factors: Tensor
    values: Tensor
    scales: Tensor
    offsets: Tensor


def depth_for(inputs: int) -> int:
    return -(-inputs // _CHUNK) * _CHUNK


def radices(depth: int) -> list[int]:
    """The rotation's stages, whose product is the depth. 768 has six twos, a four and a three."""
    found, chunks, radix = [2] * 6, depth // _CHUNK, 4
    while chunks > 1:
        if chunks % radix == 0:
            found.append(radix)
            chunks //= radix
        else:
            radix = {4: 2, 2: 3}.get(radix, radix + 2)
    return found


def gain(depth: int) -> int:
    """Rotating twice multiplies by this."""
    return 1 << radices(depth).count(2)


def rotate(x: Tensor) -> Tensor:
    """Each stage mixes groups of channels. Two become their sum and difference, as in a Hadamard
    transform. More are reflected: three, (1, 0, 0), become (1, -2, -2) / 3."""
    span = 1
    for radix in radices(x.shape[-1]):
        group = x.unflatten(-1, (-1, radix, span)).unbind(-2)
        total = reduce(torch.add, group)
        mixed = (
            [total, group[0] - group[1]] if radix == 2 else [y - total * (2 / radix) for y in group]
        )
        x, span = torch.stack(mixed, -2).flatten(-3), span * radix
    return x


def quantize_rows(x: Tensor, shifts: Tensor, factors: Tensor) -> tuple[Tensor, Tensor]:
    """Integers from -127 to 127, and each row's scale, which is NaN unless the row is finite."""
    rotated = rotate((F.pad(x.float(), (0, len(shifts) - x.shape[-1])) - shifts) * factors)
    largest = rotated.abs().amax(-1).clamp(min=2.0**-100)
    most = torch.full_like(largest, 127)  # a scalar would divide by its reciprocal
    values = (rotated * (most / largest)[..., None]).round().nan_to_num(0).to(torch.int8)
    return values, torch.where(largest.isfinite(), largest / most, torch.nan)


def linear(
    x: Tensor, weight: Quantized, bias: Tensor | None, activation: int, gate: Tensor | None
) -> Tensor:
    values, scales = quantize_rows(x, weight.shifts, weight.factors)
    sums = (values.double() @ weight.values.double().T).float()  # which is exact
    out = sums * weight.scales * scales[..., None] + weight.offsets
    out = activate(out if bias is None else out + bias, activation)
    return (out if gate is None else out * gate).to(x.dtype)


def dequantize(weight: Quantized) -> Tensor:
    rotated = weight.values * weight.scales[:, None]
    return (rotate(rotated) * weight.factors)[:, : weight.inputs]


def some_outputs(weight: Quantized, first: int, count: int) -> Quantized:
    return Quantized(*weight[:3], *(x[first : first + count] for x in weight[3:]))
