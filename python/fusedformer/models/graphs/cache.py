"""Replaying a function of a few tensors from CUDA graphs."""

import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

# Further shapes run without a graph. Evicting one instead could mean a capture at every call.
MOST_GRAPHS = 64


class Recorder:
    """All that needs a GPU. The graphs share one pool of memory, so they must run one at a time."""

    @staticmethod
    def serves(device: torch.device) -> bool:
        return device.type == "cuda"

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool = torch.cuda.graph_pool_handle()
        self._side = torch.cuda.Stream(device)
        self._turn_ended = torch.cuda.Event()

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Queues the block's work after that of the last turn, on whichever stream that was."""
        stream = torch.cuda.current_stream(self._device)
        self._turn_ended.wait(stream)
        try:
            yield
        finally:
            self._turn_ended.record(stream)

    def record(self, function: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        """What replays `function`, and the result that each replay fills."""
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self._device)
        self._side.wait_stream(stream)
        # torch.cuda.graph would also synchronise, collect garbage and empty the allocator's cache.
        with torch.cuda.stream(self._side):
            function()  # compiles kernels and starts cuBLAS, which a capture may not do
            # torch keeps cuBLAS's workspace, and torch.compile frees it at will. With none kept,
            # the capture takes one from our pool, which only our graphs go on using.
            torch._C._cuda_clearCublasWorkspaces()
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                result = function()
            finally:
                graph.capture_end()
                torch._C._cuda_clearCublasWorkspaces()
        stream.wait_stream(self._side)
        return graph.replay, result

    def finish(self) -> None:
        """Before the graphs' memory is freed."""
        self._turn_ended.synchronize()


class _Graph(NamedTuple):
    inputs: list[Tensor]
    replay: Callable[[], None]
    result: Any


class Graphs:
    """One module's graphs, for any number of threads and streams."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._state: Any = None
        self._recorder: Recorder | None = None
        self._graphs: dict[Hashable, _Graph] = {}

    def __len__(self) -> int:
        return len(self._graphs)

    def run(
        self,
        state: Any,
        key: Hashable,
        inputs: Sequence[Tensor],
        rows: int,
        function: Callable[..., Any],
        copy_out: Callable[[Any], Any],
    ) -> Any:
        """`copy_out(function(*inputs))`, or None if this call is to run without a graph.

        The first input is padded to `rows` rows. `key` stands for the shapes and for all else that
        varies from call to call. `state` stands for what `function` reads besides its inputs, and a
        change in it drops every graph. `copy_out` must keep no view of the result.
        """
        with self._lock:
            # Only a state that lasts is worth a capture.
            if state != self._state:
                self._forget()
                self._state = state
                return None
            if key not in self._graphs and len(self._graphs) >= MOST_GRAPHS:
                return None
            if self._recorder is None:
                self._recorder = Recorder(inputs[0].device)
            with self._recorder.turn():
                if graph := self._graphs.get(key):
                    _fill(graph.inputs, inputs)
                else:
                    # Only inference mode can write what it makes, torch's state for graphs too.
                    with torch.inference_mode(False), torch.no_grad():
                        buffers = _fill(_buffers(inputs, rows), inputs)
                        recorded = self._recorder.record(lambda: function(*buffers))
                    graph = self._graphs[key] = _Graph(buffers, *recorded)
                graph.replay()
                return copy_out(graph.result)

    def _forget(self) -> None:
        if self._recorder is not None:
            self._recorder.finish()
        self._recorder = None
        self._graphs.clear()

    def __del__(self) -> None:
        self._forget()


def _buffers(inputs: Sequence[Tensor], rows: int) -> list[Tensor]:
    first, *others = inputs
    padded = first.new_zeros(rows, *first.shape[1:])
    return [padded, *(torch.empty_like(x, device=first.device) for x in others)]


def _fill(buffers: list[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    for buffer, given in zip(buffers, inputs, strict=True):
        buffer[: len(given)].copy_(given, non_blocking=True)
    return buffers
