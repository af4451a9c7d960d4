"""The kernels in a process that forks, is interrupted, runs out of memory or runs for long."""

import os
import subprocess
import sys
import textwrap

import torch

import fusedformer as ff

PRELUDE = """
import os, random, resource, signal, threading, torch, fusedformer as ff
torch.manual_seed(0)
torch.set_grad_enabled(False)
layer = ff.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True).eval()
x = torch.randn(8, 100, 64)
expected = layer(x)
def pages(column):
    return int(open("/proc/self/statm").read().split()[column]) * resource.getpagesize()
"""


def run(code):
    result = subprocess.run(
        [sys.executable, "-c", PRELUDE + textwrap.dedent(code)],
        env=os.environ | {"OMP_WAIT_POLICY": "passive"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


def test_a_failed_allocation_raises_and_the_next_call_works():
    """The first result fits but its scratch does not, in the calling thread and in a worker."""
    assert (
        run("""
        wide = torch.ones((), dtype=torch.bfloat16).expand(2, 50_000_000)
        resource.setrlimit(resource.RLIMIT_AS, (pages(0) + 300_000_000, -1))
        for too_much in (wide[:1], wide, wide[:1].expand(99, -1)):
            try:
                ff.softmax(too_much)
            except (MemoryError, RuntimeError) as error:
                print("memory" in str(error))
        print(torch.equal(layer(x), expected))
    """)
        == ["True"] * 4
    )


def test_ctrl_c_ends_a_long_call_and_leaves_nothing_behind():
    assert run("""
        endless = ff.nn.TransformerEncoder(layer, 1).eval()
        endless.layers.extend([layer] * 20_000)
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            with ff.backend("cpu"), ff.instruction_set("baseline"):
                endless(x)
        except KeyboardInterrupt:
            print(ff.backends.forced, torch.equal(layer(x), expected))
    """) == ["None", "True"]


def test_ten_thousand_shapes_leave_memory_flat():
    (growth,) = run("""
        def work(calls):
            for index in range(calls):
                x = torch.randn(random.randint(1, 4), random.randint(1, 40), 64)
                with torch.set_grad_enabled(index % 5 == 0):
                    out = ff.softmax(layer(x))
                    if out.requires_grad:
                        out.sum().backward()
        random.seed(0)
        work(500)
        before = pages(1)
        work(10_000)
        print(pages(1) - before)
    """)
    assert int(growth) < 4_000_000


def test_scratch_memory_does_not_grow_with_request_threads():
    """With OpenMP each of them has its own 16 workers."""
    code = """
        torch.set_num_threads(16)
        layer = SOURCE.TransformerEncoderLayer(256, 4, 1024, batch_first=True).eval()
        x, all_done = torch.randn(2, 32, 256), threading.Barrier(41)
        def request():
            with torch.no_grad():
                layer(x)
            all_done.wait(), all_done.wait()
        before = pages(1)
        for _ in range(40):
            threading.Thread(target=request).start()
        all_done.wait()
        print(pages(1) - before)
        all_done.wait()
    """
    ours, torchs = (int(run(code.replace("SOURCE", name))[0]) for name in ("ff.nn", "torch.nn"))
    assert ours < 1.5 * torchs + 4_000_000 * os.cpu_count()


def test_forked_data_loader_workers():
    layer = ff.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True).eval()
    batches = torch.randn(4, 8, 100, 64)
    encode = torch.no_grad()(lambda batch: layer(batch[0]))
    expected = [encode([batch]) for batch in batches]  # the parent's threads have run by now
    loader = torch.utils.data.DataLoader(
        batches, num_workers=2, collate_fn=encode, multiprocessing_context="fork", timeout=120
    )
    torch.testing.assert_close(list(loader), expected)
