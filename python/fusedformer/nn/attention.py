from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedformer.layers.binding import dense
from fusedformer.layers.description import Attention
from fusedformer.layers.drop_in import DropIn, instead_of
from fusedformer.layers.inspection import has_own_tensors, is_plain
from fusedformer.ops.arguments import ArgumentError, invalid
from fusedformer.ops.attention import attend_in_any_layout
from fusedformer.ops.linear import linear
from fusedformer.ops.softmax import softmax

_NAME = "MultiheadAttention"


class MultiheadAttention(DropIn, nn.MultiheadAttention):
    """A drop-in for `torch.nn.MultiheadAttention`.

    A query with every key masked gives zeros before the output projection, where torch's gives NaN.
    Pass `need_weights=False` for the kernel that never stores the scores.
    """

    stock = nn.MultiheadAttention

    @instead_of(stock)
    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        batched = query.dim() == 3
        sizes = self.sizes(query, key)
        q, k, v = self._project(query, key, value)
        mask, is_causal = self.merged_mask(
            attn_mask, key_padding_mask, is_causal, sizes, q.dtype, batched, need_weights
        )
        if self.bias_k is not None or self.add_zero_attn:
            k, v, mask = self._append_keys(k, v, mask)

        dropout_p = self.dropout if self.training else 0.0
        weights = None
        if need_weights:
            # Scaled first, so that float16 scores overflow no sooner than torch's.
            scores = (q * self.head_dim**-0.5) @ k.transpose(-2, -1)
            weights = softmax(scores, mask=mask, dropout_p=dropout_p)
            out = weights @ v
            weights = weights.mean(1) if average_attn_weights else weights
            weights = weights if batched else weights[0]
        else:
            out = attend_in_any_layout(q, k, v, mask, dropout_p, is_causal)
        out = out.transpose(1, 2) if self.batch_first else out.permute(2, 0, 1, 3)
        return self._project_out(out.reshape(query.shape)), weights

    def describe(self, reads_memory: bool) -> Attention | None:
        """As a part of a layer, unless it has to be called."""
        is_usual = self.bias_k is None and not self.add_zero_attn and self._qkv_same_embed_dim
        if (
            not (is_usual and is_plain(self, MultiheadAttention))
            or has_own_tensors(self)
            or has_own_tensors(self.out_proj)
        ):
            return None
        shares = ((0, 1, 3), (1, 3, 3)) if reads_memory else ((0, 1, 1),)
        return Attention(
            tuple(dense(self, names=("in_proj_weight", "in_proj_bias"), share=x) for x in shares),
            dense(self.out_proj),
            self.head_dim,
            self.head_dim**-0.5,
            self.dropout if self.training else 0.0,
            reads_memory,
        )

    def sizes(self, query: Tensor, key: Tensor) -> tuple[int, int, int]:
        """The numbers of samples, queries and keys."""
        if query.dim() not in (2, 3) or query.shape[-1] != self.embed_dim:
            raise invalid(
                _NAME, "query", f"have 2 or 3 dimensions and width {self.embed_dim}", query
            )
        batch = 0 if self.batch_first else 1
        if key.dim() != query.dim() or (key.dim() == 3 and key.shape[batch] != query.shape[batch]):
            raise invalid(_NAME, "key", f"have the batch size of query, {tuple(query.shape)}", key)
        if query.dim() == 2:
            return 1, query.shape[0], key.shape[0]
        return query.shape[batch], query.shape[1 - batch], key.shape[1 - batch]

    def _project_out(self, x: Tensor) -> Tensor:
        out_proj = self.out_proj  # torch reads its weights too, and never calls it
        return linear(x, out_proj.weight, out_proj.bias)

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> Sequence[Tensor]:
        """Q, K and V as (samples, heads, tokens, head size), in as few products as possible."""
        weight, bias, width = self.in_proj_weight, self.in_proj_bias, self.embed_dim
        if query is key and key is value and weight is not None:
            return self._split_heads(linear(query, weight, bias), 3)
        if value.shape[:-1] != key.shape[:-1]:
            raise invalid(
                _NAME, "value", f"have the batch size and length of key, {tuple(key.shape)}", value
            )
        counts = (1, 2) if key is value and weight is not None else (1, 1, 1)
        sizes = [count * width for count in counts]
        if weight is None:
            weights = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        else:
            weights = weight.split_with_sizes(sizes)
        biases = [None] * len(counts) if bias is None else bias.split_with_sizes(sizes)
        parts = zip((query, key, value), weights, biases, counts, strict=False)
        return [
            head for x, w, b, count in parts for head in self._split_heads(linear(x, w, b), count)
        ]

    def _split_heads(self, x: Tensor, count: int) -> Sequence[Tensor]:
        if x.dim() == 2:
            x = x.unsqueeze(0 if self.batch_first else 1)
        first, second, _ = x.shape
        x = x.view(first, second, count, self.num_heads, self.head_dim)
        return x.permute((2, 0, 3, 1, 4) if self.batch_first else (2, 1, 3, 0, 4)).unbind()

    def merged_mask(
        self,
        attn_mask: Tensor | None,
        padding: Tensor | None,
        is_causal: bool,
        sizes: tuple[int, int, int],
        dtype: torch.dtype,
        batched: bool = True,
        need_weights: bool = False,
    ) -> tuple[Tensor | None, bool]:
        """SDPA's `attn_mask` and `is_causal`. There True keeps a key, where here it drops one."""
        if is_causal and attn_mask is None:
            raise ArgumentError(f"{_NAME}: is_causal is a hint about attn_mask, which is missing")
        # As in torch, the hint stands in for the mask only when there is nothing to merge it with.
        if padding is None and (attn_mask is None or (is_causal and not need_weights)):
            return None, is_causal
        (samples, queries, keys), heads = sizes, self.num_heads
        masks = []
        if attn_mask is not None:
            shapes = (queries, keys), (samples * heads, queries, keys)
            _check_mask("attn_mask", attn_mask, shapes)
            masks.append(
                attn_mask if attn_mask.dim() == 2 else attn_mask.unflatten(0, (samples, heads))
            )
        if padding is not None:
            _check_mask("key_padding_mask", padding, [(samples, keys) if batched else (keys,)])
            masks.append(padding.view(samples, 1, 1, keys))
        dropped = [mask for mask in masks if mask.dtype == torch.bool]
        added = [mask for mask in masks if mask.dtype != torch.bool]
        if not added:
            return ~(dropped[0] if len(dropped) == 1 else dropped[0] | dropped[1]), False
        total = added[0] if len(added) == 1 else added[0] + added[1]
        if total.dtype not in (torch.float32, dtype):
            total = total.float()
        return torch.where(dropped[0], -torch.inf, total) if dropped else total, False

    def _append_keys(
        self, k: Tensor, v: Tensor, mask: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """The learned and the zero key and value, which every query sees."""

        def extended(x: Tensor, learned: Tensor | None) -> Tensor:
            if learned is not None:
                row = learned.view(1, self.num_heads, 1, self.head_dim).to(x.dtype)
                x = torch.cat([x, row.expand(x.shape[0], -1, -1, -1)], 2)
            return F.pad(x, (0, 0, 0, 1)) if self.add_zero_attn else x

        k, v = extended(k, self.bias_k), extended(v, self.bias_v)
        if mask is not None:
            mask = F.pad(mask, (0, k.shape[2] - mask.shape[-1]), value=mask.dtype == torch.bool)
        return k, v, mask


def _check_mask(name: str, mask: Tensor, shapes: Sequence[tuple[int, ...]]) -> None:
    if not (mask.dtype == torch.bool or mask.is_floating_point()):
        raise invalid(_NAME, name, "be bool or floating-point", mask)
    if not any(mask.shape == shape for shape in shapes):
        raise invalid(_NAME, name, f"have the shape {' or '.join(map(str, shapes))}", mask)
