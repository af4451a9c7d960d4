"""Peak memory of training through attention at length 8192, on Linux."""

import re
from pathlib import Path

import torch
import typer

import fusedformer as ff
from benchmarks.common import RESULTS, save


def main(
    length: int = 8192, heads: int = 12, output: Path = RESULTS / "attention_memory.json"
) -> None:
    train(heads, 256)  # starts the threads, and loads the code
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident_bytes("VmRSS")
    needed = train(heads, length)
    ratio = (resident_bytes("VmHWM") - before) / needed
    print(f"{ratio:.2f}× the {needed / 1e6:.0f} MB of the inputs, the output and their gradients")
    save(
        output,
        [
            {
                "length": length,
                "heads": heads,
                "needed_mb": round(needed / 1e6),
                "ratio": round(ratio, 3),
            }
        ],
    )


def train(heads: int, length: int) -> int:
    q, k, v = (torch.randn(1, heads, length, 64, requires_grad=True) for _ in range(3))
    out = ff.attention(q, k, v, dropout_p=0.1)
    out.backward(torch.randn_like(out))
    return 8 * q.nbytes


def resident_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


if __name__ == "__main__":
    typer.run(main)
