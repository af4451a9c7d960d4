import torch.nn.functional as F
from torch import Tensor

from fusedformer.reference.precision import widened


def linear_cross_entropy(
    x: Tensor,
    linear_weight: Tensor | None,
    linear_bias: Tensor | None,
    target: Tensor,
    weight: Tensor | None,
    is_summed: bool,
    ignore_index: int,
    smoothing: float,
) -> Tensor:
    """Each row's loss or their sum, in at least float32. Without a weight, `x` is the logits."""
    logits = widened(x if linear_weight is None else F.linear(x, linear_weight, linear_bias))
    surprises, counts = -logits.log_softmax(1), target != ignore_index
    weights = logits.new_ones(logits.shape[1]) if weight is None else weight.to(logits.dtype)
    classes = target.masked_fill(~counts, 0)
    losses = (1 - smoothing) * weights[classes] * surprises.gather(1, classes[:, None])[:, 0]
    if smoothing > 0:
        losses = losses + smoothing * (weights * surprises).mean(1)
    losses = losses.masked_fill(~counts, 0)
    return losses.sum() if is_summed else losses
