"""int8 inference against the peers' int8, with each one's error beside its time."""

import copy
import logging
from pathlib import Path
from typing import Annotated, Any

import nncf
import openvino
import torch
import typer
from onnxruntime.quantization import quantize_dynamic
from rich import print
from transformers import AutoConfig, AutoModel, AutoTokenizer

import fusedformer as ff
from benchmarks.common import MODEL, RESULTS, save
from benchmarks.cpu import peers
from benchmarks.cpu.int8_accuracy import relative_error
from benchmarks.cpu.texts import passages, sentences
from fusedformer.backends.cpu import extension
from fusedformer.cli.batches import sample_lengths, token_batch
from fusedformer.cli.timing import race

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
_SPLIT = "32 pairs, sorted and split"
Runners = dict[str, dict[str, peers.Runner]]


def main(
    only: Annotated[str, typer.Option(help="Part of a row's name")] = "",
    rounds: int = 5,
    exports: Path = Path("build/peers"),
    output: Path = RESULTS / "int8.json",
) -> None:
    nncf.set_log_level(logging.ERROR)
    query = {"1 query of 14 tokens": [14]}
    pairs = sample_lengths("pairs", 32, 0)
    batches = {"4 × 112 tokens": [112] * 4, "32 pairs, in one batch": pairs, _SPLIT: pairs}
    results = []
    for model, label, workloads in (
        (MODEL, "bert-base", query | batches),
        (MINILM, "MiniLM", query),
    ):
        runners = load_all(model, exports)
        split = {x: peers.also_split(runners[x]) for x in ("ONNX Runtime", "OpenVINO")}
        for name, lengths in workloads.items():
            if only in f"{label}, {name}":
                row = measure(model, lengths, runners | (split if name == _SPLIT else {}), rounds)
                results.append({"workload": f"{label}, {name}"} | row)
                print(results[-1])
    save(output, results, (*peers.PACKAGES, "nncf"))


def load_all(model: str, folder: Path) -> Runners:
    fused = ff.fuse(AutoModel.from_pretrained(model), skip_padding=True)
    ours = {
        "int8": ff.quantize(copy.deepcopy(fused), skip_padding=True),
        "bfloat16": copy.deepcopy(fused).bfloat16(),
        "float32": fused,
    }
    plain = peers.export_onnx(model, folder)
    graphs = {
        "plain graph": plain,
        "fused attention": peers.optimise_onnx(plain, AutoConfig.from_pretrained(model)),
    }
    return {
        **{name: {"skip_padding=True": peers.pytorch(x)} for name, x in ours.items()},
        "ONNX Runtime": {name: peers.onnx_runtime(_dynamic(x)) for name, x in graphs.items()},
        "CTranslate2": {"default": peers.ctranslate2_encoder(model, folder, "int8")},
        "OpenVINO": {
            f"the rest in {precision}": peers.openvino_request(_calibrated(model, plain), precision)
            for precision in ("f32", "bf16")[: 1 + extension.has_avx512_bf16()]
        },
    }


@torch.inference_mode()
def measure(model: str, lengths: list[int], runners: Runners, rounds: int) -> dict[str, Any]:
    """Errors are those of the fastest setting, on real sentences."""
    best = {peer: peers.fastest(x, token_batch(lengths)) for peer, x in runners.items()}
    seconds = race({peer: call for peer, (_, call) in best.items()}, rounds)
    texts = _encoded(model, sentences(60))
    states = {
        peer: torch.cat(
            [
                torch.as_tensor(runners[peer][setting.partition(",")[0]](x)())[0].clone()
                for x in texts
            ]
        )
        for peer, (setting, _) in best.items()
    }
    return {
        "ms": {peer: round(time * 1e3, 2) for peer, time in seconds.items()},
        "error": {
            peer: round(relative_error(x, states["float32"]), 4) for peer, x in states.items()
        },
        "settings": {peer: setting for peer, (setting, _) in best.items()},
    }


def _encoded(model: str, texts: list[str]) -> list[peers.Batch]:
    tokenizer = AutoTokenizer.from_pretrained(model)
    return [dict(tokenizer(x, return_tensors="pt", return_token_type_ids=False)) for x in texts]


def _dynamic(graph: Path) -> Path:
    """With a scale for each output. Without VNNI its sums saturate, unless weights have 7 bits."""
    saturates = not extension.uses_int8_dot()
    path = graph.with_stem(f"{graph.stem}-int{8 - saturates}")
    if not path.exists():
        options = {"DefaultTensorType": 1}  # float32, where a fused node's type is not inferred
        quantize_dynamic(
            graph, path, ["MatMul", "Attention"], True, saturates, extra_options=options
        )
    return path


def _calibrated(model: str, graph: Path) -> Path:
    path = graph.with_name(f"{graph.stem}-calibrated.xml")
    if not path.exists():
        data = [peers.arrays(x) for x in _encoded(model, sentences(50) + passages(14))]
        quantized = nncf.quantize(
            openvino.Core().read_model(graph),
            nncf.Dataset(data),
            model_type=nncf.ModelType.TRANSFORMER,
            subset_size=len(data),
        )
        openvino.save_model(quantized, path, compress_to_fp16=False)
    return path


if __name__ == "__main__":
    typer.run(main)
