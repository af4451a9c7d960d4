"""How far `ff.quantize` moves real models' answers from float32's."""

import copy
import time
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
import typer
from matplotlib import cbook
from PIL import Image
from rich import print
from torch import Tensor

import fusedformer as ff
from benchmarks.common import RESULTS, save
from benchmarks.cpu.texts import passages, sentences

Figures = dict[str, float]


def main(
    only: Annotated[str, typer.Option(help="Part of a model's name")] = "",
    output: Path = RESULTS / "int8_accuracy.json",
) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    results = []
    for name in filter(lambda name: only in name, MODELS):
        results.append({"model": name} | compare(name))
        print(*results[-1].items())
    save(output, results, ("transformers",))


def compare(name: str, count: int = 60) -> Figures:
    kind, measure = MODELS[name]
    exact = ff.fuse(getattr(transformers, kind).from_pretrained(name, dtype=torch.float32))
    quantized, start = copy.deepcopy(exact), time.perf_counter()
    ff.quantize(quantized)
    seconds = time.perf_counter() - start
    with torch.inference_mode():
        figures = measure(name, quantized, exact, count) | {"seconds": seconds}
    return {key: float(f"{x:.5g}") for key, x in figures.items()}


def relative_error(found: Tensor, expected: Tensor) -> float:
    return ((found - expected).norm() / expected.norm()).item()


def _tokens(name: str, count: int) -> list[dict[str, Tensor]]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = sentences(count) + passages(count // 4)
    return [tokenizer(x, return_tensors="pt", truncation=True, max_length=256) for x in texts]


def _states(inputs: list[Any], quantized: Any, exact: Any) -> Figures:
    found, expected = (
        [model(**x).last_hidden_state[0] for x in inputs] for model in (quantized, exact)
    )
    pooled = [torch.stack([x.mean(0) for x in states]) for states in (found, expected)]
    return {
        "error": relative_error(torch.cat(found), torch.cat(expected)),
        "least_cosine": F.cosine_similarity(*pooled).min().item(),
    }


def _text_states(name: str, quantized: Any, exact: Any, count: int) -> Figures:
    return _states(_tokens(name, count), quantized, exact)


def _image_states(name: str, quantized: Any, exact: Any, count: int) -> Figures:
    """Of a photograph that comes with matplotlib, and of parts of it."""
    photo = np.array(Image.open(cbook.get_sample_data("grace_hopper.jpg")))
    crops = [torch.tensor(photo[40 * i :, 30 * i :]).permute(2, 0, 1)[None] for i in range(6)]
    images = [F.interpolate(x / 127.5 - 1, 224, mode="area") for x in crops]
    return _states([{"pixel_values": x} for x in images], quantized, exact)


def _sound_states(name: str, quantized: Any, exact: Any, count: int) -> Figures:
    """Of a synthetic sound, with a sentence forced on the decoder."""
    seconds = np.arange(80_000) / 16_000
    hum = np.sign(np.sin(800 * seconds + 40 * np.sin(5 * seconds))) * np.sin(7 * seconds) ** 2 / 4
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    sound = extractor(hum, sampling_rate=16_000, return_tensors="pt")
    texts = _tokens(name, 4)
    return _states(
        [{**sound, "decoder_input_ids": x["input_ids"]} for x in texts], quantized, exact
    )


def _divergence(name: str, quantized: Any, exact: Any, count: int) -> Figures:
    """KL, in nats for each predicted token."""
    each = []
    for inputs in _tokens(name, count):
        labels = {"labels": inputs["input_ids"]} if exact.config.is_encoder_decoder else {}
        found, expected = (
            model(**inputs, **labels).logits[0].log_softmax(-1) for model in (quantized, exact)
        )
        each.append(F.kl_div(found, expected, reduction="none", log_target=True).sum(-1))
    return {"kl": torch.cat(each).mean().item()}


def _ordering(name: str, quantized: Any, exact: Any, count: int) -> Figures:
    """Each of twelve sentences as a query, against every passage."""
    tokenizer, documents = transformers.AutoTokenizer.from_pretrained(name), passages(count)
    encode = partial(tokenizer, return_tensors="pt", padding=True, truncation=True)
    batches = [encode([query] * count, documents) for query in sentences(12)]
    found, expected = (
        torch.stack([model(**x).logits[:, 0] for x in batches]) for model in (quantized, exact)
    )
    best = expected.topk(10).indices
    before = [x.gather(1, best)[:, :, None] > x.gather(1, best)[:, None] for x in (found, expected)]
    return {
        "same_first": (found.argmax(1) == best[:, 0]).float().mean().item(),
        "pairs_in_order": ((before[0] & before[1]).sum() / before[1].sum()).item(),
    }


_ENCODER, _DECODER = ("AutoModel", _text_states), ("AutoModelForCausalLM", _divergence)
MODELS: dict[str, tuple[str, Any]] = {
    "google-bert/bert-base-uncased": _ENCODER,
    "sentence-transformers/all-MiniLM-L6-v2": _ENCODER,
    "FacebookAI/roberta-base": _ENCODER,
    "sentence-transformers/all-mpnet-base-v2": _ENCODER,
    "distilbert/distilbert-base-uncased": _ENCODER,
    "answerdotai/ModernBERT-base": _ENCODER,
    "google/vit-base-patch16-224": ("AutoModel", _image_states),
    "openai/whisper-tiny": ("AutoModel", _sound_states),
    "openai-community/gpt2": _DECODER,
    "HuggingFaceTB/SmolLM2-135M-Instruct": _DECODER,
    "google/flan-t5-small": ("AutoModelForSeq2SeqLM", _divergence),
    "cross-encoder/ms-marco-MiniLM-L6-v2": ("AutoModelForSequenceClassification", _ordering),
}

if __name__ == "__main__":
    typer.run(main)
