"""Fused against unfused calls in the tools that people use: encode, predict and generate."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import ctranslate2
import torch
import typer
from rich import print
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

import fusedformer as ff
from benchmarks.common import RESULTS, save
from benchmarks.cpu import onednn
from benchmarks.cpu.texts import texts
from fusedformer.cli.timing import race

Row = dict[str, Any]

EMBEDDERS = ("sentence-transformers/all-MiniLM-L6-v2", "sentence-transformers/all-mpnet-base-v2")
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
GENERATORS = {
    "openai-community/gpt2": AutoModelForCausalLM,
    "google/flan-t5-small": AutoModelForSeq2SeqLM,
    "google/flan-t5-base": AutoModelForSeq2SeqLM,
}
PROMPT = "Write a long story about a lighthouse keeper who finds a message in a bottle."
NEW_TOKENS = 32


def main(
    only: Annotated[str, typer.Option(help="Part of a model's name")] = "",
    seed: int = 0,
    rounds: int = 3,
    exports: Path = Path("build/peers"),
    output: Path = RESULTS / "tools.json",
) -> None:
    suites = {
        **dict.fromkeys(EMBEDDERS, partial(encode, seed=seed)),
        RERANKER: partial(predict, seed=seed),
        **dict.fromkeys(GENERATORS, partial(generate, exports=exports)),
    }
    results = []
    for name, suite in suites.items():
        for row in suite(name, rounds) if only in name else ():
            results.append({"model": name.split("/")[1], **row})
            print(results[-1], f"{row['ms']['unfused'] / row['ms']['fusedformer']:.2f}×")
    save(output, results, ("transformers", "sentence-transformers", "ctranslate2"))


def variants(model: Any) -> dict[str, Any]:
    fused = ff.fuse(copy.deepcopy(model))
    return {"fusedformer": fused, "unfused": model, onednn.NAME: onednn.copy_of(model)}


def contenders(models: dict[str, Any], call: Callable[[Any], Any]) -> dict[str, Callable[[], Any]]:
    expected = call(models["unfused"])
    for name in models.keys() - {"unfused"}:
        torch.testing.assert_close(call(models[name]), expected, rtol=0, atol=1e-4)
    return {name: partial(call, model) for name, model in models.items()}


def milliseconds(seconds: dict[str, float], steps: int = 1) -> dict[str, float]:
    return {name: round(time * 1e3 / steps, 2) for name, time in seconds.items()}


def encode(name: str, rounds: int, seed: int) -> Iterator[Row]:
    models = variants(SentenceTransformer(name, device="cpu"))
    mixed = texts("sentences", 800, seed) + texts("pairs", 150, seed) + texts("passages", 50, seed)
    contenders(models, lambda model: model.encode(mixed[::25]))
    calls = {name: partial(model.encode, mixed) for name, model in models.items()}
    yield {"call": "encode 1,000 mixed texts", "ms": milliseconds(race(calls, rounds, warm=True))}


def predict(name: str, rounds: int, seed: int) -> Iterator[Row]:
    pairs = [("who came to see the house", text) for text in texts("passages", 100, seed)]
    calls = contenders(variants(CrossEncoder(name, device="cpu")), lambda x: x.predict(pairs))
    yield {"call": "rerank 100 passages", "ms": milliseconds(race(calls, rounds, warm=True))}


def generate(name: str, rounds: int, exports: Path) -> Iterator[Row]:
    model, tokenizer = GENERATORS[name].from_pretrained(name), AutoTokenizer.from_pretrained(name)
    inputs = tokenizer(PROMPT, return_tensors="pt")
    peer = ctranslate2_search(name, model, tokenizer, exports / name.replace("/", "-"))
    # As many bytes as a step's products read, through torch's fastest pass over memory.
    weights = torch.ones(weights_per_step(model))
    models = variants(model)
    for search, beams in (("greedy", 1), ("4 beams", 4)):
        options = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "num_beams": beams}
        options["pad_token_id"] = tokenizer.eos_token_id
        calls = contenders(models, lambda model, given=inputs | options: model.generate(**given))
        calls["CTranslate2"] = partial(peer, beams)
        calls["memory floor"] = lambda: [weights.dot(weights) for _ in range(NEW_TOKENS)]
        yield {"call": search, "ms": milliseconds(race(calls, rounds), NEW_TOKENS)}


def weights_per_step(model: Any) -> int:
    """Cross-attention's keys and values are projected only once."""
    decoder = model.decoder.block if model.config.is_encoder_decoder else model.transformer.h
    once = ("EncDecAttention.k.weight", "EncDecAttention.v.weight")
    sizes = (weight.numel() for key, weight in decoder.named_parameters() if not key.endswith(once))
    return sum(sizes) + model.lm_head.weight.numel()


def ctranslate2_search(name: str, model: Any, tokenizer: Any, folder: Path) -> Callable[[int], Any]:
    if not folder.exists():
        ctranslate2.converters.TransformersConverter(name).convert(str(folder))
    settings = {"compute_type": "float32", "intra_threads": torch.get_num_threads()}
    prompt = [tokenizer.convert_ids_to_tokens(tokenizer.encode(PROMPT))]
    if model.config.is_encoder_decoder:
        translator = ctranslate2.Translator(str(folder), **settings)
        lengths = {"min_decoding_length": NEW_TOKENS, "max_decoding_length": NEW_TOKENS}
        return lambda beams: translator.translate_batch(prompt, beam_size=beams, **lengths)
    generator = ctranslate2.Generator(str(folder), **settings)
    lengths = {"min_length": NEW_TOKENS, "max_length": NEW_TOKENS}
    return lambda beams: generator.generate_batch(
        prompt, beam_size=beams, include_prompt_in_result=False, **lengths
    )


if __name__ == "__main__":
    typer.run(main)
