"""Streams, graphs and devices. Only a GPU can run these."""

import pytest
import torch

import fusedformer as ff
from calls import CALLS, WITH_DROPOUT, call, inputs, results

pytestmark = pytest.mark.parametrize("device", ["triton-gpu", "cuda-gpu"], indirect=True)
every_op = pytest.mark.parametrize("name", CALLS)


@every_op
def test_the_current_stream_is_used_without_synchronising(device, name):
    function, tensors = call(name, ff), inputs(name, device="cuda", dtype=torch.float16)
    expected = results(function, tensors)
    late = torch.zeros_like(tensors[0])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # a kernel on another stream would read `late` too early
        torch.cuda.set_sync_debug_mode("error")
        try:
            found = results(function, [late.copy_(tensors[0]), *tensors[1:]])
        finally:
            torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert all(map(torch.equal, found, expected))


@pytest.mark.parametrize("name", WITH_DROPOUT)
@torch.no_grad()
def test_a_graph_draws_new_masks_at_each_replay(device, name):
    function, tensors = call(name, ff, 0.5), inputs(name, device="cuda", dtype=torch.float16)
    function(*tensors)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = function(*tensors)
    torch.cuda.synchronize()  # the capture wrote the old seed, on a stream of its own
    torch.manual_seed(1)
    graph.replay()
    first = out.clone()
    graph.replay()
    assert not torch.equal(first, out)
    torch.manual_seed(1)
    assert torch.equal(first, function(*tensors))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@every_op
def test_the_tensors_device_is_used(device, name):
    tensors = inputs(name, device="cuda:0")
    found = results(call(name, ff), [x.to("cuda:1") for x in tensors])
    torch.testing.assert_close([x.to("cuda:0") for x in found], results(call(name, ff), tensors))
