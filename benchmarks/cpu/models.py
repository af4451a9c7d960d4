"""Whole models at their published sizes, of the newer families and of none."""

import copy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import timm
import torch
import transformers
import typer
from rich import print
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

import fusedformer as ff
from benchmarks.common import RESULTS, save
from benchmarks.cpu import onednn
from benchmarks.cpu.families import DEBERTA_V3
from benchmarks.cpu.plain_gpt import PlainGPT
from benchmarks.cpu.texts import texts
from fusedformer.cli.batches import sample_lengths, token_batch
from fusedformer.cli.timing import race

Call = Callable[[Any], Any]
MODERNBERT = "answerdotai/ModernBERT-base"


def main(
    only: Annotated[str, typer.Option(help="Part of a row's name")] = "",
    rounds: int = 5,
    output: Path = RESULTS / "models.json",
) -> None:
    transformers.logging.set_verbosity_error()
    results = []
    for name, (build, call) in workloads().items():
        if only in name:
            models = variants(build())
            with torch.inference_mode():
                found, expected = call(models["fusedformer"]), call(models["unfused"])
                assert (found - expected).norm() <= 1e-4 * expected.norm(), name
                seconds = race({key: partial(call, x) for key, x in models.items()}, rounds)
            times = {key: round(time * 1e3, 2) for key, time in seconds.items()}
            results.append({"workload": name, "ms": times})
            print(name, times, *(f"{x / times['fusedformer']:.2f}×" for x in times.values()))
    save(output, results, ("transformers", "timm"))


def variants(stock: Any) -> dict[str, Any]:
    if isinstance(stock, transformers.Pipeline):
        baseline = copy.copy(stock)
        baseline.model = onednn.copy_of(stock.model)
    else:
        baseline = onednn.copy_of(stock.eval())
    return {"fusedformer": ff.fuse(copy.deepcopy(stock)), "unfused": stock, onednn.NAME: baseline}


def workloads() -> dict[str, tuple[Callable[[], Any], Call]]:
    pairs, prompt = token_batch(sample_lengths("pairs", 32, 0)), token_batch([256])
    images, ids = torch.randn(4, 3, 224, 224), torch.randint(8192, (4, 256))
    captions = token_batch(sample_lengths("sentences", 8, 0)) | {"pixel_values": images}
    llama = partial(
        AutoModelForCausalLM.from_pretrained,
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        dtype=torch.float32,
    )
    modernbert = partial(AutoModel.from_pretrained, MODERNBERT)
    return {
        "ModernBERT, classifying 32 pairs": (
            partial(AutoModelForSequenceClassification.from_pretrained, MODERNBERT),
            first_output(pairs),
        ),
        "ModernBERT, one text of 4,096 tokens": (modernbert, first_output(token_batch([4096]))),
        "ModernBERT, one query of 14 tokens": (modernbert, first_output(token_batch([14]))),
        "DeBERTa-v3, classifying 32 pairs": (deberta, first_output(pairs)),
        "SmolLM2, a prompt of 256 tokens": (llama, first_output(prompt | {"logits_to_keep": 1})),
        "DINOv2-small, 4 images": (
            partial(AutoModel.from_pretrained, "facebook/dinov2-small"),
            first_output({"pixel_values": images}),
        ),
        "CLIP ViT-B/32, 4 images and 8 captions": (
            lambda: transformers.CLIPModel(transformers.CLIPConfig()),
            first_output(captions),
        ),
        "wav2vec2-base, 5 seconds": (
            partial(AutoModel.from_pretrained, "facebook/wav2vec2-base-960h"),
            first_output({"input_values": torch.randn(1, 80_000)}),
        ),
        "timm's ViT-S/16, 4 images": (
            partial(timm.create_model, "vit_small_patch16_224"),
            lambda model: model(images),
        ),
        "A hand-written GPT, 4 × 256 tokens": (PlainGPT, lambda model: model(ids)),
        "A hand-written GPT, 16 tokens": (PlainGPT, lambda model: model(ids[:1, :16])),
        "A token-classification pipeline, 32 texts": (
            partial(
                transformers.pipeline, "token-classification", "dslim/bert-base-NER", device="cpu"
            ),
            partial(tag, texts("sentences", 26, 0) + texts("pairs", 6, 0)),
        ),
    }


def first_output(inputs: dict[str, Any]) -> Call:
    return lambda model: model(**inputs)[0]


def tag(sentences: list[str], pipeline: Any) -> torch.Tensor:
    found = pipeline(sentences, batch_size=len(sentences), ignore_labels=[])
    return torch.tensor([token["score"] for sentence in found for token in sentence])


def deberta() -> Any:
    config = transformers.DebertaV2Config(num_hidden_layers=12, **DEBERTA_V3)
    return transformers.DebertaV2ForSequenceClassification(config)


if __name__ == "__main__":
    typer.run(main)
