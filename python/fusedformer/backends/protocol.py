"""What a backend of kernels provides. Each function fills the tensors that it is given.

Tensors are checked and on one device. An output that is None is not wanted. csrc/common/arguments.h
says what each argument means.
"""

from collections.abc import Sequence
from typing import Any, Protocol

from torch import Tensor

Optional = Tensor | None


class Elementwise(Protocol):
    """The step between two products: `dropout(activation(x) * gate)`."""

    def activation_forward(
        self, x: Tensor, gate: Optional, seed: Optional, out: Tensor, activation: int, p: float, /
    ) -> None: ...

    def activation_backward(
        self, grad_out: Tensor, pre: Tensor, gate: Optional, seed: Optional, /, *rest: Any
    ) -> None:
        """`rest`: grad_pre, grad_gate, grad_bias, out, activation, dropout_p."""


class Kernels(Elementwise, Protocol):
    def softmax_forward(
        self, scores: Tensor, mask: Optional, seed: Optional, out: Tensor, /, *rest: Any
    ) -> None:
        """`rest`: probabilities, scale, is_causal, dropout_p."""

    def softmax_backward(
        self, grad_out: Tensor, probabilities: Tensor, seed: Optional, /, *rest: Any
    ) -> None:
        """`rest`: grad_scores, grad_mask, scale, dropout_p."""

    def add_norm_forward(
        self, x: Tensor, residual: Optional, weight: Optional, bias: Optional, /, *rest: Any
    ) -> None:
        """`rest`: seed, out, sum, eps, centered, dropout_p."""

    def add_norm_backward(
        self, grad_out: Tensor, grad_sum: Optional, total: Tensor, weight: Optional, /, *rest: Any
    ) -> None:
        """`rest`: seed, grad_x, grad_residual, grad_weight, grad_bias, eps, centered, dropout_p."""

    def rotary(self, x: Tensor, cos: Tensor, sin: Tensor, weight: Optional, /, *rest: Any) -> None:
        """`rest`: out, eps, is_transposed."""

    def cross_entropy(self, logits: Tensor, target: Tensor, /, *rest: Any) -> None:
        """`rest`: weight, factors, losses, grad, ignore_index, smoothing."""

    def linear_cross_entropy(self, /, *args: Any) -> None:
        """`tiled_loss.linear_cross_entropy`, on these kernels."""

    def add_product(self, a: Tensor, b: Tensor, total: Tensor, starts: bool = False, /) -> None:
        """`total += a @ b`, where `total` has their dtype or float32. `starts` takes it as 0."""

    def attention_forward(self, /, *args: Any) -> None:
        """query, key, value, bias, cu_seq_q, cu_seq_k, seed, out, stats, and then the options:
        max_q, max_k, scale, is_causal, dropout_p, and the window's left and right."""

    def attention_backward(
        self, grad_out: Tensor, saved: tuple[Any, ...], grads: list[Optional], /, *options: Any
    ) -> None:
        """`saved` is forward's nine tensors, and `grads` are for the first four."""

    def products_backward(
        self,
        x: Tensor,
        grads: Sequence[Tensor],
        weights: Sequence[Tensor],
        needs: Sequence[bool],
        /,
    ) -> list[Optional]:
        """For layers that read one `x`, returns the gradients that `needs` asks for: of `x`, and
        then of each weight and its bias."""

    def linear(
        self, x: Tensor, weight: Tensor, bias: Optional, out: Tensor, pre: Optional, code: int, /
    ) -> None: ...

    def qkv(self, x: Tensor, /, *tensors: Any) -> None:
        """Three weights, each followed by its bias, and then three outputs."""

    def feed_forward(self, x: Tensor, w1: Tensor, b1: Optional, w2: Tensor, /, *rest: Any) -> None:
        """`rest`: b2, up, seed, out, pre, gate, activation, dropout_p."""

    def hidden_backward(self, grad_out: Tensor, w2: Tensor, /, *rest: Any) -> None:
        """`activation_backward` of `grad_out @ w2`."""
