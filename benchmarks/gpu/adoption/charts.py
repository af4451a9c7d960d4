from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.gpu.contenders import OURS


def draw_speedups(rows: dict[str, dict[str, float]], title: str, path: Path) -> bool:
    """`rows` are each workload's times by contender. False if there is nothing to compare."""
    speedups = {}
    for load, found in rows.items():
        peers = [time for name, time in found.items() if name not in OURS]
        if 0 < len(peers) < len(found):
            speedups[load] = {name: min(peers) / found[name] for name in OURS if name in found}
    if not speedups:
        return False
    figure = Figure(figsize=(10, 1.5 + 0.25 * len(speedups)), layout="constrained")
    axes = figure.subplots()
    for name in OURS:
        points = [(row[name], y) for y, row in enumerate(speedups.values()) if name in row]
        if points:
            axes.plot(*zip(*points, strict=True), "o", label=name)
    axes.axvline(1, color="grey", linewidth=1)
    axes.set(xscale="log", xlabel="speed, relative to the best peer", title=title)
    axes.set_yticks(range(len(speedups)), list(speedups))
    axes.set_ylim(len(speedups) - 0.5, -0.5)
    axes.grid(axis="y", linewidth=0.3)
    figure.legend(loc="outside right upper")
    figure.savefig(path, dpi=110)
    return True
