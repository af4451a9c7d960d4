"""Attention's launchers."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedformer.triton.attention_backward import bias_kernel, keys_kernel, queries_kernel
from fusedformer.triton.attention_forward import combine_kernel, forward_kernel
from fusedformer.triton.attention_scores import Config
from fusedformer.triton.dropout import dropout_for
from fusedformer.triton.launch import (
    Constants,
    card,
    ceil_div,
    dense,
    dot_precision,
    launch,
    power_of_two,
)
from fusedformer.triton.tiles import Tiles, tiles_for

_MOST_KEY_SHARES = 32
_LEAST_KEYS_IN_SHARE = 128


class _Call:
    """The arguments that every kernel starts with."""

    def __init__(
        self, inputs: tuple[Any, ...], options: tuple[Any, ...], bias_needs_gradient: bool = False
    ) -> None:
        query, key, value, bias, cu_seq_q, cu_seq_k, seed = inputs
        max_q, max_k, scale, self.causal, dropout_p, *window = options
        self.window = [reach if reach < 1 << 30 else -1 for reach in window]
        self.query, self.packed = query, cu_seq_q is not None
        self.heads, self.width, self.value_width = query.shape[1], query.shape[-1], value.shape[-1]
        self.group = self.heads // key.shape[1] if self.heads else 1
        if self.packed:
            self.sequences, self.total_q, total_k = len(cu_seq_q) - 1, len(query), len(key)
            self.max_q, self.max_k = max_q, max_k
        else:
            self.sequences, self.total_q, total_k = len(query), query.shape[2], key.shape[2]
            self.max_q, self.max_k = self.total_q, total_k
        # Float32 results must not depend on which multiplications the compiler fuses.
        self.exact = query.dtype == torch.float32 or (
            bias is not None and bias.dtype == torch.float32
        )
        self.bias_kind, bias, bias_strides = self._bias(bias, bias_needs_gradient)
        self.cu_seq_q = dense(cu_seq_q)
        self.arguments = (
            self.rows(query),
            self.rows(key),
            self.rows(value),
            bias,
            self.cu_seq_q,
            dense(cu_seq_k),
            dropout_for(seed, dropout_p),
            float(scale),
            self.max_q,
            self.max_k,
            self.total_q,
            total_k,
            *bias_strides,
        )

    def rows(self, x: Tensor | None) -> Any:
        """`x` with contiguous rows, and its strides for samples, heads and tokens."""
        if x is None:
            return None
        x = x if _has_contiguous_rows(x) else x.contiguous()
        # The stride of a dimension of one is arbitrary, and must not cause a compilation.
        strides = [
            0 if size == 1 and stride % 16 and x.shape[-1] % 16 == 0 else stride
            for size, stride in zip(x.shape, x.stride(), strict=True)
        ]
        return (x, 0, strides[1], strides[0]) if self.packed else (x, *strides[:3])

    def _bias(
        self, bias: Tensor | None, needs_gradient: bool
    ) -> tuple[str | None, Any, tuple[int, ...]]:
        if bias is None:
            return None, None, (0, 0, 0)
        if self.packed:
            return "relative", bias.contiguous(), (0, bias.shape[1], 0)
        bias = (bias.view(torch.uint8) if bias.dtype == torch.bool else bias)[
            (None,) * (4 - bias.dim())
        ]
        by_keys = bias.shape[2] == 1 or (bias.stride(2) == 0 and not needs_gradient)
        # Broadcast dimensions are narrowed, so that a copy is no larger than the mask's memory.
        bias = bias[tuple(slice(1 if stride == 0 else None) for stride in bias.stride()[:3])]
        bias = bias.expand(-1, -1, -1, self.max_k)
        if not by_keys and any(n % 16 for n in (self.max_k, *_broadcast_strides(bias))):
            bias = F.pad(bias, (0, -self.max_k % 16)).contiguous()
        elif bias.stride(3) != 1:
            bias = bias.contiguous()
        return "keys" if by_keys else "matrix", bias, _broadcast_strides(bias)

    def tiles(self, kernel: str) -> Tiles:
        tiles = tiles_for(kernel, self.query, max(self.width, self.value_width))
        assert tiles is not None
        return tiles

    def run(self, kernel: Any, programs: int, tiles: Tiles, *args: Any) -> None:
        # tl.dot needs 16 or more in every dimension.
        config = Config(
            tiles.rows,
            tiles.cols,
            self.heads,
            self.group,
            self.width,
            power_of_two(max(self.width, 16)),
            self.value_width,
            self.padded_value_width,
            self.causal,
            max(self.window) >= 0,
            self.window[0],
            self.window[1],
            self.bias_kind,
            dot_precision(self.query.dtype),
            1.0 if self.exact else 1 + 2**-16,
        )
        launch(
            kernel,
            programs,
            self.query,
            *args,
            Constants(config),
            num_warps=tiles.warps,
            num_stages=tiles.stages,
            enable_fp_fusion=not self.exact,
        )

    @property
    def padded_value_width(self) -> int:
        """With narrower values than keys, Triton 3.6's ptxas leaves a wgmma's address unset."""
        return power_of_two(max(self.value_width, self.width, 16))


def _has_contiguous_rows(x: Tensor) -> bool:
    return x.stride(-1) == 1 or x.shape[-1] == 1


def _broadcast_strides(bias: Tensor) -> tuple[int, ...]:
    return tuple(
        0 if size == 1 else stride
        for size, stride in zip(bias.shape[:3], bias.stride(), strict=False)
    )


def _writable(x: Any) -> Any:
    """`x`, or a tensor with contiguous rows that `_copy_back` will copy to it."""
    return x if x is None or _has_contiguous_rows(x) else x.new_empty(x.shape)


def _copy_back(results: Any, written: Any) -> None:
    for result, source in zip(results, written, strict=True):
        if result is not source:
            result.copy_(source)


def attention_forward(*args: Any) -> None:
    call, (out, stats) = _Call(args[:7], args[9:]), args[7:9]
    written, heads = _writable(out), call.sequences * call.heads
    if call.max_q != 1:
        tiles = call.tiles("attention_forward")
        parts = ceil_div(call.max_q, tiles.rows)
        call.run(
            forward_kernel,
            heads * parts,
            tiles,
            *call.arguments,
            call.rows(written),
            stats,
            None,
            parts,
        )
    elif heads:
        # One query a head would leave most of the card idle, so its keys are shared out.
        tiles = call.tiles("attention_decode")
        to_fill_card = ceil_div(4 * card(out.device).multiprocessors, heads)
        parts = max(1, min(to_fill_card, call.max_k // _LEAST_KEYS_IN_SHARE, _MOST_KEY_SHARES))
        pieces = out.new_empty((heads * parts, call.padded_value_width + 4), dtype=torch.float32)
        call.run(forward_kernel, heads * parts, tiles, *call.arguments, None, None, pieces, parts)
        call.run(
            combine_kernel,
            heads,
            tiles,
            pieces,
            call.cu_seq_q,
            call.rows(written),
            stats,
            call.total_q,
            parts,
            _MOST_KEY_SHARES,
        )
    _copy_back([out], [written])


def attention_backward(
    grad_out: Tensor, saved: tuple[Any, ...], grads: list[Any], *options: Any
) -> None:
    (query, _, _, bias), (out, stats), grad_bias = saved[:4], saved[7:], grads[3]
    call = _Call(saved[:7], options, grad_bias is not None)
    written = [_writable(grad) for grad in grads[:3]]
    grad_query, grad_key, grad_value = map(call.rows, written)
    deltas = stats.new_empty(stats.shape[:-1])
    shared = *call.arguments, call.rows(grad_out), stats.contiguous(), deltas
    heads = call.sequences * call.heads

    tiles = call.tiles("attention_queries")
    rounded_out_serves = grad_bias is None or bias.dtype == query.dtype
    call.run(
        queries_kernel,
        heads * ceil_div(call.max_q, tiles.rows),
        tiles,
        *shared,
        call.rows(out) if rounded_out_serves else None,
        grad_query,
    )
    if grad_key is not None or grad_value is not None:
        tiles = call.tiles("attention_keys")
        if call.bias_kind == "relative":  # every element needs an address, which takes registers
            tiles = tiles._replace(rows=max(16, tiles.rows // 2))
        call.run(
            keys_kernel,
            heads // call.group * ceil_div(call.max_k, tiles.cols),
            tiles,
            *shared,
            grad_key,
            grad_value,
        )
    if grad_bias is not None:
        _bias_gradient(call, shared, grad_bias)
    _copy_back(grads[:3], written)


def _bias_gradient(call: _Call, shared: tuple[Any, ...], grad_bias: Tensor) -> None:
    tiles = call.tiles("attention_bias")
    down, across = ceil_div(call.max_q, tiles.rows), ceil_div(call.max_k, tiles.cols)
    shape: tuple[int, ...]
    if call.packed:
        shape = (1, call.heads, 1, grad_bias.shape[1])
        parts, rows, cols = max(down + across - 1, 0), tiles.rows, shape[3]
    else:
        shape, cols = (1, 1, 1, 1, *grad_bias.shape)[-4:], call.max_k
        parts, rows = (
            (across, tiles.rows) if call.bias_kind == "keys" else (down * across, call.max_q)
        )
    samples, heads = shape[:2]
    sums = grad_bias.new_zeros((samples, heads, rows, cols), dtype=torch.float32)
    call.run(
        bias_kernel,
        samples * heads * parts,
        tiles,
        *shared,
        sums,
        call.sequences,
        samples,
        heads,
        parts,
        rows,
        cols,
    )
    grad_bias.copy_(sums.sum_to_size(shape).view(grad_bias.shape))
