import platform
import re
from importlib.metadata import version
from pathlib import Path

import torch
from rich.console import Console
from rich.table import Table

from fusedformer import backends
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
        "forced backend": backends.forced or "none",
    }
    for (device, dtype), names in backends.TABLE.items():
        facts[f"{dtype} on {device}"] = f"{names[0]} kernels"
    facts["anything else"] = "the PyTorch reference (there are no GPU kernels in this version)"
    return facts


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return found[1] if found else platform.machine()
