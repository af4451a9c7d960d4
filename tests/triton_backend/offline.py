"""Compiles, for a card that is not here, the kernels that ops launch.

A stand-in driver lets Triton specialise and compile real launches exactly as it would on that card.
This runs as a script, because the interpreter takes over the tests' own process:

    python offline.py ARCHITECTURE GROUP    prints a line of JSON for each kernel compiled
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

import fusedformer as ff
from fusedformer import backends
from fusedformer.ops.qkv import qkv
from fusedformer.ops.rotary import rotary
from fusedformer.triton import tiles
from fusedformer.triton.cross_entropy import cross_entropy

HALF = torch.bfloat16


def tensor(*shape, dtype=HALF, grad=True):
    return torch.empty(shape, dtype=dtype, requires_grad=grad)


def train(out):
    out.backward(torch.empty_like(out))


def attention(width=64, dtype=HALF, queries=256, keys=256, samples=2, mask=None, **options):
    q, k, v = (
        tensor(samples, n, 4, width, dtype=dtype).transpose(1, 2) for n in (queries, keys, keys)
    )
    train(ff.attention(q, k, v, mask, **options))


def packed(dtype=HALF, tokens=300, longest=200, sequences=2):
    q, offsets = tensor(tokens, 4, 64, dtype=dtype), torch.zeros(sequences + 1, dtype=torch.int32)
    bias = tensor(4, 2 * longest - 1, dtype=dtype)
    offsets[1:] = torch.linspace(0, tokens, sequences + 1)[1:]
    train(
        ff.varlen_attention(
            q,
            q[:, :2],
            q[:, :2],
            offsets,
            offsets,
            longest,
            longest,
            relative_bias=bias,
            enable_gqa=True,
            is_causal=True,
        )
    )


def products(dtype=HALF, rows=256, width=768, gated=True):
    x, w1, w2, bias = (
        tensor(*shape, dtype=dtype)
        for shape in ((rows, width), (3072, width), (width, 3072), (3072,))
    )
    train(ff.feed_forward(x, w1, bias, w2, None))
    qkv(x, *[w1, bias] * 3)
    if gated:
        train(ff.feed_forward(x, w1, bias, w2, None, "silu", up=w1, dropout_p=0.1))
        train(ff.linear(x, w2.T, bias, "gelu_tanh"))


def rowwise(dtype=HALF, rows=256, width=768, length=128):
    x, weight = tensor(rows, width, dtype=dtype), tensor(width, dtype=dtype)
    train(ff.add_layer_norm(x, x, weight, weight, dropout_p=0.1))
    keep = torch.empty(rows, 1, length, dtype=torch.bool)
    train(ff.softmax(tensor(rows, 3, length, dtype=dtype), mask=keep, dropout_p=0.1))


def main_configurations():
    """What a BERT-, GPT- or T5-like model in bfloat16 runs."""
    attention()
    attention(128, is_causal=True)
    attention(mask=torch.empty(2, 1, 1, 256, dtype=torch.bool), dropout_p=0.1)
    with torch.no_grad():
        ff.attention(tensor(2, 4, 1, 64), tensor(2, 4, 999, 64), tensor(2, 4, 999, 64))
    attention(window_size=(64, 64))
    angles = tensor(1, 128, 64, grad=False)
    train(rotary(tensor(2, 128, 768), angles, angles, tensor(64)))
    target, weight = torch.empty(9, dtype=torch.int64), tensor(50304, grad=False)
    with torch.no_grad():
        grad = tensor(9, 50304)
        cross_entropy(grad, target, weight, None, tensor(9, dtype=torch.float32), grad, -100, 0.1)
    packed()
    products()
    rowwise()


def whole_table():
    """Every entry, with the features that take the most shared memory."""
    for dtype in (HALF, torch.float32):
        for width in tiles.HEAD_SIZES:
            mask = tensor(1, 4, 256, 256, dtype=torch.float32)
            attention(width, dtype, mask=mask)
            with torch.no_grad():
                q, k = tensor(2, 4, 1, width, dtype=dtype), tensor(2, 4, 256, width, dtype=dtype)
                ff.attention(q, k, k, mask[:, :, :1])
    products(torch.float32)


def unusual():
    """Other dtypes, and sizes that Triton turns into constants or that are below tl.dot's least."""
    attention(
        1, torch.float16, queries=1, keys=1, samples=1, mask=tensor(1, 1, dtype=torch.float16)
    )
    attention(26, torch.float16, mask=torch.empty(256, 256, dtype=torch.bool))
    ff.attention(*(tensor(1, 2, 70, width, grad=False) for width in (39, 39, 24)))
    products(torch.float16, rows=1, width=1)
    for activation in ("relu", "tanh", "sigmoid"):
        train(ff.linear(tensor(1, 7), tensor(1, 7), None, activation))
    for width in (1, 7, 8192, 20_000):
        x = tensor(3, width, dtype=torch.float32)
        train(sum(ff.add_rms_norm(x, None, tensor(width), return_sum=True)))
        train(ff.add_layer_norm(x, x, None, tensor(width)))
    train(
        ff.softmax(
            tensor(1, 1, dtype=torch.float32), mask=tensor(1, dtype=torch.float32), is_causal=True
        )
    )
    for section in tiles.TABLE.values():
        section |= dict.fromkeys(
            ["linear float32", "gated float32", "hidden_backward float32"], (64, 64, 4, 2, 16)
        )
    products(torch.float32, gated=False)


def tf32():
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    for width in tiles.HEAD_SIZES:
        attention(width, torch.float32, mask=tensor(256, 256, dtype=torch.float32, grad=False))


def other_sizes():
    """The main configurations, and then the same at other batch sizes and lengths."""
    for index, (samples, length) in enumerate([(2, 256), (1, 16), (3, 43), (16, 2), (17, 5000)]):
        if index == 1:
            print(json.dumps({"name": "from here on, nothing new"}))
        attention(samples=samples, queries=length, keys=length)
        attention(
            samples=samples,
            queries=length,
            keys=length,
            mask=torch.empty(samples, 1, 1, length, dtype=torch.bool),
            dropout_p=0.1,
        )
        attention(
            samples=samples,
            queries=length,
            keys=length,
            mask=tensor(1, 4, length, length, dtype=torch.float32),
        )
        with torch.no_grad():
            ff.attention(tensor(samples, 4, 1, 64), *[tensor(samples, 4, length, 64)] * 2)
        packed(tokens=samples * length, longest=length, sequences=samples)
        products(rows=samples)
        rowwise(rows=samples, length=length)


def unset_registers(listing):
    """The uniform registers that are read before any instruction has written them."""
    written, unset = set(), set()
    for name, operands in re.findall(r"\*/ +(?:@!?U?P\w )?([A-Z][\w.]+) ([^;]*);", listing):
        target = re.match(r"(?:U?P\w, )?UR(\d+),", operands) if "UTC" not in name else None
        sources = operands[target.end() if target else 0 :]
        unset |= set(map(int, re.findall(r"UR(\d+)", re.sub(r"gdesc\[\w+", "", sources)))) - written
        if target:
            count = 4 if ".128" in name else 2 if re.search(r"\.64|WIDE", name) else 1
            written |= set(range(int(target[1]), int(target[1]) + count))
    return sorted(unset)


def describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", file.name]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return {
        "name": kernel.src.fn.fn.__module__.rpartition(".")[2] + "." + kernel.name,
        "constants": " ".join(
            str(value) for value in kernel.src.constants.values() if value is not None
        ),
        "dtype": re.search(r"\*(\w+)", str(kernel.src.signature))[1],
        "shared": kernel.metadata.shared,
        "tensor_memory": getattr(kernel.metadata, "tmem_size", 0) or 0,
        "registers": int(re.search(r"REG:(\d+)", listing)[1]),
        "stack": int(re.search(r"STACK:(\d+)", listing)[1]),
        "tensor_cores": bool(re.search(r"\b(HMMA|HGMMA|UTCHMMA)\b", listing)),
        "wide_loads": bool(re.search(r"\bLDG(STS)?\.\S*128", listing)),
        "atomics": bool(re.search(r"\b(ATOMG|RED|REDG)\b", listing)),
        "unset": unset_registers(listing) if "HGMMA" in listing else [],
        "float64": "f64" in kernel.asm["ttir"],
    }


def main(architecture, group):
    target = GPUTarget("cuda", int(architecture.removeprefix("sm_")), 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: target,
        )
    )
    run, seen = JITFunction.run, set()

    def compile_only(kernel, *args, grid, warmup, **options):
        assert len(grid) == 1
        compiled = run(kernel, *args, grid=grid, warmup=True, **options)
        if compiled.hash not in seen:
            seen.add(compiled.hash)
            print(json.dumps(describe(compiled)), flush=True)

    JITFunction.run = compile_only
    tiles.TABLE["sm_90"] = tiles.TABLE[architecture]  # the section that CPU tensors use
    backends.ON_CPU = ("triton",)
    with ff.backend("triton"):
        globals()[group]()


if __name__ == "__main__":
    main(*sys.argv[1:])
