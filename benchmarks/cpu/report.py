"""Draws the chart and rewrites the tables in the README and docs from `results/`."""

import json
import re
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any

import matplotlib.pyplot as plt

from benchmarks.common import RESULTS

ROOT = RESULTS.parents[1]
OURS = "fusedformer"
PAGES = (
    "README.md",
    "docs/benchmarks.md",
    "docs/architectures.md",
    "docs/generation.md",
    "docs/int8.md",
    "docs/training.md",
)
PRECISIONS = "float32", "bfloat16", "int8"
SHARES = {"All": 100, "90% or more": 90, "Half or more": 50, "Under half": 0}


def main() -> None:
    suites = {path.stem: json.loads(path.read_text()) for path in RESULTS.glob("*.json")}
    results = {name: suite["results"] for name, suite in suites.items()}
    draw_chart(results["inference"])
    (memory,) = results["attention_memory"]
    sections = {
        **{f"{name.replace('-', '_')}_machine": machine(suite) for name, suite in suites.items()},
        "settings": settings_table(results["inference"]),
        "headline": inference_table(results["inference"]),
        "inference": inference_table(results["inference"], with_peak=True),
        "training": training_table(results["training"]),
        "fine_tuning": fine_tuning_table(results["fine_tuning"]),
        "sentences": sentences_table(results["tools"]),
        "generation": generation_table(results["generation"]),
        "families_float32": families_table(results["families-float32"]),
        "models": models_table(results["models"]),
        "architectures": architectures_text(suites["architectures"]),
        "int8": int8_table(results["int8"]),
        "precisions": precisions_table(results["int8"]),
        "int8_accuracy": accuracy_table(results["int8_accuracy"]),
        "sweep": sweep_table(results["sweep"]),
        "scaling": table(
            list(results["scaling"][0]), (row.values() for row in results["scaling"]), 2
        ),
        "launch_overhead": table(
            ["call", OURS, "against", "speed-up"],
            (
                [row["call"], f"{row['ms'][OURS]:.2f} ms", *peers(row), f"{speedups(row)[0]:.2f}×"]
                for row in results["launch_overhead"]
            ),
        ),
        "ops": ops_table(results["ops"]),
        "layers": layers_table(results["layers"]),
        "memory": f"Peak memory is {memory['ratio']:.2f}× the {memory['needed_mb']} MB of the "
        f"inputs, the output and their gradients, with {memory['heads']} heads.",
    }
    for page in (ROOT / name for name in PAGES):
        text = re.sub(
            r"<!-- (\w+) -->\n.*?<!-- end -->",
            lambda match: f"<!-- {match[1]} -->\n{sections[match[1]]}\n<!-- end -->",
            page.read_text(),
            flags=re.DOTALL,
        )
        page.write_text(text)


def table(header: Sequence[str], rows: Iterable[Sequence[Any]], text_columns: int = 1) -> str:
    rule = ["---"] * text_columns + ["--:"] * (len(header) - text_columns)
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, rule, *rows))


def sweep_table(rows: list[dict[str, Any]]) -> str:
    ratios: dict[str, list[float]] = {}
    for row in rows:  # which come worst first
        ratios.setdefault(row["cell"].partition(":")[0], []).append(row["ratio"])
    return table(
        ["through", "cells", "below 1.0×", "worst", "median"],
        (
            [
                name,
                len(found),
                sum(x < 1 for x in found),
                f"{found[0]:.2f}×",
                f"{found[len(found) // 2]:.2f}×",
            ]
            for name, found in sorted(ratios.items())
        ),
    )


def machine(suite: dict[str, Any]) -> str:
    facts = suite["environment"]
    packages = "torch", "transformers", "onnxruntime", "openvino", "ctranslate2"
    versions = ", ".join(f"{name} {facts[name]}" for name in packages if name in facts)
    peaks = [row["limit_gflops"] for row in suite["results"] if "limit_gflops" in row]
    peak = f", a measured peak of {min(peaks)} to {max(peaks)} GFLOP/s" if peaks else ""
    processor = f"{facts['processor']} with {facts['in use'].upper()}, {facts['threads']} threads"
    return f"*{processor}{peak}; {versions}.*"


def settings_table(rows: list[dict[str, Any]]) -> str:
    names = [name for name in peers(rows[0]) if len({row["settings"][name] for row in rows}) > 1]
    return table(
        ["batch", *names],
        ([row["workload"], *(row["settings"][name] for name in names)] for row in rows),
        text_columns=1 + len(names),
    )


def peers(row: dict[str, Any]) -> list[str]:
    return [name for name in row["ms"] if name != OURS]


def speedups(row: dict[str, Any]) -> list[float]:
    return [row["ms"][name] / row["ms"][OURS] for name in peers(row)]


def inference_table(rows: list[dict[str, Any]], with_peak: bool = False) -> str:
    return table(
        ["batch", OURS, *peers(rows[0]), *["processor's peak used"] * with_peak],
        (
            [
                row["workload"],
                f"{row['ms'][OURS]:.1f} ms",
                *(f"{x:.2f}×" for x in speedups(row)),
                *[f"{row['share_of_limit']:.0%}"] * with_peak,
            ]
            for row in rows
        ),
    )


def training_table(rows: list[dict[str, Any]]) -> str:
    def saved(row: dict[str, Any]) -> str:
        ours, theirs = row["saved_mb"][OURS], row["saved_mb"]["Hugging Face SDPA"]
        return f"{ours} MB of {theirs} ({ours / theirs:.0%})"

    return table(
        ["batch", OURS, *peers(rows[0]), "saved activations"],
        (
            [
                row["workload"],
                f"{row['ms'][OURS]} ms",
                *(f"{x:.2f}×" for x in speedups(row)),
                saved(row),
            ]
            for row in rows
        ),
    )


def models_table(rows: list[dict[str, Any]]) -> str:
    return table(
        ["model and call", OURS, *peers(rows[0])],
        (
            [row["workload"], f"{row['ms'][OURS]:.0f} ms", *(f"{x:.2f}×" for x in speedups(row))]
            for row in rows
        ),
    )


def precisions_table(rows: list[dict[str, Any]]) -> str:
    rows = rows[:3]
    return table(
        ["bert-base", *(row["workload"].partition(", ")[2] for row in rows), "error"],
        (
            [name, *(f"{row['ms'][name]:.0f} ms" for row in rows), f"{rows[0]['error'][name]:.1%}"]
            for name in PRECISIONS
        ),
    )


def int8_table(rows: list[dict[str, Any]]) -> str:
    others = [name for name in rows[0]["ms"] if name not in PRECISIONS]

    def cells(row: dict[str, Any]) -> list[str]:
        ms, error = row["ms"], row["error"]
        ratios = (f"{ms[name] / ms['int8']:.2f}× ({error[name]:.0%})" for name in others)
        return [row["workload"], f"{ms['int8']:.1f} ms ({error['int8']:.1%})", *ratios]

    return table(["model and batch", OURS, *others], map(cells, rows))


def accuracy_table(rows: list[dict[str, Any]]) -> str:
    phrases = {
        "error": "{:.1%} error",
        "least_cosine": "pooled cosine at least {:.4f}",
        "kl": "KL {:.4f}",
        "same_first": "the same best passage for {:.0%} of queries",
        "pairs_in_order": "{:.1%} of the top ten's pairs in order",
    }
    return table(
        ["model", "against float32", "seconds to quantise"],
        (
            [
                row["model"].partition("/")[2],
                ", ".join(text.format(row[key]) for key, text in phrases.items() if key in row),
                f"{row['seconds']:.2f}",
            ]
            for row in rows
        ),
        text_columns=2,
    )


def architectures_text(suite: dict[str, Any]) -> str:
    built = [row for row in suite["results"] if "difference" in row]
    unstable = [row["architecture"] for row in built if "instability" in row]
    stable = [row for row in built if "instability" not in row]
    errors = sorted(row["int8_error"] for row in stable)
    summary = (
        f"Of the {len(suite['results'])} architectures in transformers "
        f"{suite['environment']['transformers']}, {len(built)} can be built small. None raises. "
        f"{len(stable)} agree, to {max(row['difference'] for row in stable):.0e} at worst. The "
        f"other {len(unstable)} cannot be compared, because a change in the last bit of their "
        f"weights moves their unfused answers by more than the limit: {', '.join(unstable)}.\n\n"
        "After `ff.quantize` none raises either. The median error is "
        f"{errors[len(errors) // 2]:.1%}, and {sum(x > 0.1 for x in errors)} are more than 10% off."
    )
    bands: dict[str, list[str]] = {name: [] for name in SHARES}
    for row in (row for row in built if row["share"] is not None):
        name = next(name for name, least in SHARES.items() if row["share"] >= least)
        share = "" if row["share"] == 100 else f" ({int(row['share'])})"
        bands[name].append(row["architecture"] + share)
    rows = ([name, len(found), ", ".join(found)] for name, found in bands.items())
    header = "share fused", "count", "architectures, with the share in %"
    return f"{summary}\n\n{table(header, rows, text_columns=3)}"


def sentences_table(rows: list[dict[str, Any]]) -> str:
    return table(
        ["model", "call", OURS, *peers(rows[0])],
        (
            [
                row["model"],
                row["call"],
                f"{row['ms'][OURS] / 1e3:.1f} s",
                *(f"{x:.2f}×" for x in speedups(row)),
            ]
            for row in rows
        ),
        text_columns=2,
    )


def generation_table(rows: list[dict[str, Any]]) -> str:
    names = list(dict.fromkeys(name for row in rows for name in row["ms"]))
    return table(
        ["model", "precision", "search", *names],
        (
            [
                row["model"],
                row["precision"],
                row["call"],
                *(f"{row['ms'][x]:.1f}" if x in row["ms"] else "" for x in names),
            ]
            for row in rows
        ),
        text_columns=3,
    )


def fine_tuning_table(rows: list[dict[str, Any]]) -> str:
    return table(
        ["work", "run as", "ms", "our speed-up", "peak MB"],
        (
            [
                row["workload"] if name == OURS else "",
                name,
                ms,
                "" if name == OURS else f"{ms / row['ms'][OURS]:.2f}×",
                row["peak_mb"][name],
            ]
            for row in rows
            for name, ms in row["ms"].items()
        ),
        text_columns=2,
    )


def families_table(rows: list[dict[str, Any]]) -> str:
    cells: dict[tuple[str, str], list[str]] = {}
    for row in rows:
        cells.setdefault((row["model"], row["call"]), []).append(
            " / ".join(f"{x:.2f}×" for x in row["speedup"].values())
        )
    columns = dict.fromkeys(row["batch"] for row in rows)
    return table(
        ["model", "call", *columns], ([*key, *row] for key, row in cells.items()), text_columns=2
    )


def ops_table(rows: list[dict[str, Any]]) -> str:
    return table(
        ["op", "size", "eager", "speed-up"],
        (
            [row["case"], row["size"], f"{row['eager_ms']:.3g} ms", f"{row['speedup']:.2f}×"]
            for row in rows
        ),
        text_columns=2,
    )


def layers_table(rows: list[dict[str, Any]]) -> str:
    groups = groupby(
        rows, lambda row: (row["layer"].removeprefix("Transformer"), row["mode"], row["width"])
    )
    return table(
        ["layer", "mode", "width", *dict.fromkeys(row["shape"] for row in rows)],
        ([*key, *(f"{row['speedup']:.2f}×" for row in group)] for key, group in groups),
        text_columns=2,
    )


def draw_chart(rows: list[dict[str, Any]]) -> None:
    names = [OURS, *peers(rows[0])]
    colours = ["#d1495b", "#9aa5b1", "#7b8794", "#52606d", "#00798c", "#30638e", "#edae49"]
    figure, axes = plt.subplots(figsize=(10, 3.6), layout="constrained")
    width = 0.84 / len(names)
    for index, (name, colour) in enumerate(zip(names, colours, strict=True)):
        speeds = [row["ms"]["Hugging Face SDPA"] / row["ms"][name] for row in rows]
        places = [x + (index - (len(names) - 1) / 2) * width for x in range(len(rows))]
        bars = axes.bar(places, speeds, width, label=name, color=colour)
        if name == OURS:
            axes.bar_label(bars, fmt="%.1f×", fontsize=9)
    axes.set_xticks(range(len(rows)), [row["workload"].replace(" of ", "\nof ") for row in rows])
    axes.set_ylabel("speed, relative to Hugging Face")
    axes.set_title(
        "bert-base inference on a CPU, float32; fusedformer with skip_padding=True", loc="left"
    )
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(names), frameon=False, fontsize=8)
    figure.savefig(RESULTS / "inference.png", dpi=110)


if __name__ == "__main__":
    main()
