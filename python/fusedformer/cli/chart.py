from pathlib import Path
from typing import Any

from matplotlib.figure import Figure


def draw(results: list[dict[str, Any]], title: str, path: Path) -> None:
    figure = Figure(figsize=(8, 1.3 + 0.35 * len(results)), layout="constrained")
    axes = figure.subplots()
    labels = [f"{row['case']}, {row['size']}" for row in results]
    axes.bar_label(axes.barh(labels, [row["speedup"] for row in results]), fmt="%.2f×", padding=3)
    axes.axvline(1, color="grey", linewidth=1)
    axes.invert_yaxis()
    axes.margins(x=0.12)
    axes.set_xlabel("speed, relative to eager PyTorch")
    axes.set_title(title, loc="left", parse_math=False)
    figure.savefig(path, dpi=110)
