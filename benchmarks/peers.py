"""The ways of running BERT on a CPU that fusedformer is compared with, all in float32."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import ctranslate2
import numpy as np
import onnxruntime
import openvino
import torch
from onnxruntime.transformers.optimizer import optimize_model
from torch import Tensor
from transformers import AutoModel

import fusedformer as ff
from common import MODEL

Batch = dict[str, Tensor]
# Takes a batch and returns the call to time, which gives the last hidden state.
Runner = Callable[[Batch], Callable[[], Any]]

PACKAGES = ("transformers", "onnxruntime", "openvino", "ctranslate2")


def load_all(folder: Path) -> dict[str, Runner]:
    """`folder` keeps the exported models from one run to the next."""
    folder.mkdir(parents=True, exist_ok=True)
    stock, exported = AutoModel.from_pretrained(MODEL), _export_onnx(folder)
    return {
        "fusedformer": _pytorch(ff.fuse(AutoModel.from_pretrained(MODEL), skip_padding=True)),
        "Hugging Face SDPA": _pytorch(stock),
        "torch.compile": _pytorch(torch.compile(stock, dynamic=False)),
        "ONNX Runtime": _onnx_runtime(exported),
        "ONNX Runtime, optimised": _onnx_runtime(_optimise_onnx(exported)),
        "OpenVINO": _openvino(exported),
        "CTranslate2": _ctranslate2(folder / "ctranslate2"),
    }


def _pytorch(model: Any) -> Runner:
    return lambda batch: lambda: model(**batch).last_hidden_state


class _LastHiddenState(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = AutoModel.from_pretrained(MODEL, attn_implementation="eager")

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        return self.model(input_ids, attention_mask).last_hidden_state


def _export_onnx(folder: Path) -> Path:
    path = folder / "bert.onnx"
    if not path.exists():
        example = torch.ones(2, 9, dtype=torch.long), torch.ones(2, 9, dtype=torch.long).tril(6)
        axes = {0: "batch", 1: "length"}
        torch.onnx.export(
            _LastHiddenState().eval(),
            example,
            path,
            input_names=["input_ids", "attention_mask"],
            dynamic_shapes=(axes, axes),
            opset_version=18,
            external_data=False,
        )
    return path


def _optimise_onnx(exported: Path) -> Path:
    """With the fusions of ONNX Runtime's own optimiser for Transformers."""
    path = exported.with_name("bert-optimised.onnx")
    if not path.exists():
        optimize_model(str(exported), "bert", num_heads=12, hidden_size=768).save_model_to_file(
            str(path)
        )
    return path


def _arrays(batch: Batch) -> dict[str, np.ndarray]:
    return {name: tensor.numpy() for name, tensor in batch.items()}


def _onnx_runtime(path: Path) -> Runner:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda batch: lambda: session.run(None, _arrays(batch))[0]


def _openvino(path: Path) -> Runner:
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",  # the default is bfloat16 where the processor has it
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "PERFORMANCE_HINT": "LATENCY",
    }
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda batch: lambda: request.infer(_arrays(batch), share_outputs=True)[0]


def _ctranslate2(folder: Path) -> Runner:
    if not folder.exists():
        ctranslate2.converters.TransformersConverter(MODEL).convert(str(folder))
    encoder = ctranslate2.Encoder(
        str(folder), compute_type="float32", intra_threads=torch.get_num_threads()
    )

    def prepare(batch: Batch) -> Callable[[], Any]:
        rows = zip(batch["input_ids"], batch["attention_mask"].bool(), strict=True)
        ids = [row[real].tolist() for row, real in rows]
        return lambda: np.array(encoder.forward_batch(ids).last_hidden_state)

    return prepare
