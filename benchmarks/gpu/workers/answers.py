"""No time is recorded for a wrong answer."""

from collections.abc import Sequence

from torch import Tensor

from benchmarks.gpu.worker import Failure
from fusedformer.reference.tolerance import share_of_tolerance

# The tests judge rounding. This is to catch a wrong answer, in sums far longer than theirs.
_SLACK = 4


def require_same(
    found: Sequence[Tensor], unfused: Sequence[Tensor], exact: Sequence[Tensor]
) -> float:
    """The worst error, as a share of the tolerance. `exact` is `unfused` in higher precision."""
    worst = share_of_tolerance(found, unfused, exact)
    if not worst <= _SLACK:
        raise Failure(f"differs from the unfused answer, by {worst:.3g} times the tolerance")
    return worst
