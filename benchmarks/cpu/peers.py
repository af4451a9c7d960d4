"""The ways of running BERT on a CPU that fusedformer is compared with."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import ctranslate2
import numpy as np
import onnx
import onnxruntime
import openvino
import torch
from onnxruntime.transformers.optimizer import optimize_model
from torch import Tensor
from transformers import AutoConfig, AutoModel

import fusedformer as ff
from benchmarks.common import MODEL
from benchmarks.cpu import onednn
from fusedformer.cli.timing import race

Batch = dict[str, Tensor]
# Takes a batch and returns the call to time, which gives the last hidden state. A setting
# that does not apply to the batch returns None.
Runner = Callable[[Batch], Callable[[], Any] | None]

PACKAGES = ("transformers", "onnxruntime", "openvino", "ctranslate2")


def load_all(folder: Path) -> dict[str, dict[str, Runner]]:
    """Each peer's settings, by name. `folder` keeps the exported models between runs."""
    stock = AutoModel.from_pretrained(MODEL)
    fused = ff.fuse(AutoModel.from_pretrained(MODEL), skip_padding=True)
    return {
        "fusedformer": {"skip_padding=True": pytorch(fused)},
        "Hugging Face SDPA": {"default": pytorch(stock)},
        onednn.NAME: {
            "plain weights": pytorch(onednn.copy_of(stock)),
            "prepacked weights": pytorch(onednn.copy_of(stock, prepacks=True)),
        },
        "torch.compile": {"static shapes": pytorch(torch.compile(stock, dynamic=False))},
        "ONNX Runtime": onnx_runtime_settings(MODEL, folder),
        "OpenVINO": also_split({"plain graph": openvino_request(export_onnx(MODEL, folder))}),
        "CTranslate2": {"default": ctranslate2_encoder(MODEL, folder, "float32")},
    }


def onnx_runtime_settings(model: str, folder: Path) -> dict[str, Runner]:
    exported = export_onnx(model, folder)
    optimised = optimise_onnx(exported, AutoConfig.from_pretrained(model))
    return also_split(
        {"plain graph": onnx_runtime(exported), "fused attention": onnx_runtime(optimised)}
    )


def fastest(settings: dict[str, Runner], batch: Batch) -> tuple[str, Callable[[], Any]]:
    calls = {name: call for name, runner in settings.items() if (call := runner(batch))}
    seconds = race(calls, rounds=2) if len(calls) > 1 else dict.fromkeys(calls, 0.0)
    name = min(seconds, key=seconds.__getitem__)
    return name, calls[name]


def also_split(runners: dict[str, Runner]) -> dict[str, Runner]:
    return runners | {
        f"{name}, sorted into batches of {size}": partial(_in_sorted_batches, runner, size)
        for name, runner in runners.items()
        for size in (1, 2, 4, 8, 16)
    }


def _in_sorted_batches(runner: Runner, size: int, batch: Batch) -> Callable[[], Any] | None:
    """How a runtime that computes padding is best given texts of different lengths."""
    lengths = batch["attention_mask"].sum(1)
    if size >= len(lengths) or batch["attention_mask"].all():
        return None
    parts = [(rows.numpy(), int(lengths[rows].max())) for rows in lengths.argsort().split(size)]
    calls: list[Any] = [
        runner({name: x[rows, :length] for name, x in batch.items()}) for rows, length in parts
    ]
    out = np.zeros((*batch["input_ids"].shape, calls[0]().shape[-1]), np.float32)

    def run() -> np.ndarray:
        for (rows, length), call in zip(parts, calls, strict=True):
            out[rows, :length] = call()
        return out

    return run


def pytorch(model: Any) -> Runner:
    return lambda batch: lambda: model(**batch).last_hidden_state


class _LastHiddenState(torch.nn.Module):
    def __init__(self, model: str) -> None:
        super().__init__()
        self.model = AutoModel.from_pretrained(model, attn_implementation="eager")

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        return self.model(input_ids, attention_mask).last_hidden_state


def export_onnx(model: str, folder: Path) -> Path:
    """With the older exporter, in whose graph alone ONNX Runtime's optimiser finds attention."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{model.partition('/')[2]}.onnx"
    if not path.exists():
        example = torch.ones(2, 9, dtype=torch.long), torch.ones(2, 9, dtype=torch.long).tril(6)
        names = ["input_ids", "attention_mask"]
        torch.onnx.export(
            _LastHiddenState(model).eval(),
            example,
            path,
            input_names=names,
            dynamic_axes={name: {0: "batch", 1: "length"} for name in names},
            opset_version=17,
            dynamo=False,
        )
    return path


def optimise_onnx(exported: Path, config: Any) -> Path:
    """With the fusions of ONNX Runtime's own optimiser for Transformers."""
    path = exported.with_stem(f"{exported.stem}-optimised")
    if not path.exists():
        sizes = {"num_heads": config.num_attention_heads, "hidden_size": config.hidden_size}
        optimize_model(str(exported), "bert", **sizes).save_model_to_file(str(path))
    fused = sum(node.op_type.endswith("Attention") for node in onnx.load(path).graph.node)
    if fused != config.num_hidden_layers:
        raise SystemExit(f"{path} has {fused} fused attentions, not {config.num_hidden_layers}")
    return path


def arrays(batch: Batch) -> dict[str, np.ndarray]:
    return {name: tensor.numpy() for name, tensor in batch.items()}


def onnx_runtime(path: Path) -> Runner:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda batch: lambda: session.run(None, arrays(batch))[0]


def openvino_request(path: Path, precision: str = "f32") -> Runner:
    settings = {
        "INFERENCE_PRECISION_HINT": precision,  # the default is bfloat16 where the processor has it
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "PERFORMANCE_HINT": "LATENCY",
    }
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda batch: lambda: request.infer(arrays(batch), share_outputs=True)[0]


def ctranslate2_encoder(model: str, exports: Path, precision: str) -> Runner:
    folder = exports / f"{model.partition('/')[2]}-ctranslate2"
    if not folder.exists():
        ctranslate2.converters.TransformersConverter(model).convert(str(folder))
    encoder = ctranslate2.Encoder(
        str(folder), compute_type=precision, intra_threads=torch.get_num_threads()
    )

    def prepare(batch: Batch) -> Callable[[], Any]:
        rows = zip(batch["input_ids"], batch["attention_mask"].bool(), strict=True)
        ids = [row[real].tolist() for row, real in rows]
        return lambda: np.array(encoder.forward_batch(ids).last_hidden_state)

    return prepare
