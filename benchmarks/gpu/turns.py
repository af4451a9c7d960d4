"""How workers share a card: all prepare a case at once, and then each times its own alone.

Preparing is mostly compiling, which takes far longer than timing and needs only a core. The locks
are the kernel's, so a worker that dies gives them up.
"""

from fcntl import LOCK_EX, LOCK_SH, LOCK_UN, flock
from pathlib import Path


class Turns:
    def __init__(self, folder: Path) -> None:
        self._card = (folder / "card.lock").open("w")
        # Held by those who wait to time. It keeps new preparations from overtaking them.
        self._queue = (folder / "queue.lock").open("w")

    def wait_to_prepare(self) -> None:
        self.leave()
        flock(self._queue, LOCK_EX)
        flock(self._card, LOCK_SH)
        flock(self._queue, LOCK_UN)

    def wait_to_time(self) -> None:
        self.leave()
        flock(self._queue, LOCK_SH)
        flock(self._card, LOCK_EX)
        flock(self._queue, LOCK_UN)

    def leave(self) -> None:
        flock(self._card, LOCK_UN)
