import platform
import re
from importlib.metadata import version
from pathlib import Path

import torch
from rich.console import Console
from rich.table import Table

from fusedformer import backends
from fusedformer.backends import cuda_library
from fusedformer.backends.cpu import extension


def info() -> None:
    """Say what is built, and what is used on this machine."""
    table = Table.grid(padding=(0, 2))
    for name, value in environment().items():
        table.add_row(name, value)
    Console(markup=False, highlight=False).print(table)


def environment() -> dict[str, str]:
    sets = extension.instruction_sets()
    facts = {
        "fusedformer": version("fusedformer"),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "built with": f"{extension.compiler}, torch {extension.torch_headers}",
        "processor": _processor(),
        "threads": str(torch.get_num_threads()),
        "instruction sets": ", ".join(
            name if ok else f"{name} (not on this processor)" for name, ok in sets.items()
        ),
        "in use": extension.active_instruction_set(),
        "int8 dot product": "yes" if extension.uses_int8_dot() else "no",
        "forced backend": backends.forced or "none",
    }
    facts["triton"] = version("triton") if backends.HAS_TRITON else "not installed"
    facts["cuda"] = cuda_library.description()
    facts["tensors on cpu"] = backends.describe(torch.device("cpu"), torch.float32)
    for device in devices()[1:]:
        facts[str(device)] = torch.cuda.get_device_name(device)
        if cuda_library.path and (problem := cuda_library.problem(device.index, True)):
            facts[str(device)] += f", which cannot run every CUDA kernel: {problem}"
        for label, dtype in (("float32", torch.float32), ("half precision", torch.float16)):
            facts[f"{label} on {device}"] = backends.describe(device, dtype)
        facts[f"small inputs on {device}"] = backends.describe(device, torch.float16, is_small=True)
    facts["other devices"] = "the torch backend"
    facts["float64"] = "the reference backend"
    return facts


def devices() -> list[torch.device]:
    gpus = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    return [torch.device("cpu"), *(torch.device("cuda", index) for index in gpus)]


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return found[1] if found else platform.machine()
