"""`generate` against the unfused model, CTranslate2 and, if it is on the PATH, llama.cpp."""

import copy
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
import transformers
import typer
from rich import print
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoModelForSpeechSeq2Seq

import fusedformer as ff
from benchmarks.common import RESULTS, save
from benchmarks.cpu import onednn
from benchmarks.cpu.generation_peers import ctranslate2_search, llama_cpp_seconds
from fusedformer.cli.timing import race
from fusedformer.layers.packed_weight import PackedWeight

Row = dict[str, Any]

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
# name -> its class, and the numbers of beams. Five is the default of Whisper's pipeline.
MODELS = {
    SMOLLM: (AutoModelForCausalLM, (1,)),
    "openai-community/gpt2": (AutoModelForCausalLM, (1, 4)),
    "google/flan-t5-small": (AutoModelForSeq2SeqLM, (1, 4)),
    "openai/whisper-tiny": (AutoModelForSpeechSeq2Seq, (5,)),
}
PROMPT = "Write a long story about a lighthouse keeper who finds a message in a bottle."
WHISPER_PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
NEW_TOKENS, LONG_CACHE = 64, 2000
FLOOR = "memory floor"
# A step reads none of these weights.
_ONCE = (
    "encoder.",
    "encoder_attn.k_proj",
    "encoder_attn.v_proj",
    "EncDecAttention.k.",
    "EncDecAttention.v.",
)


def main(
    only: Annotated[str, typer.Option(help="Part of a model's name")] = "",
    rounds: int = 3,
    exports: Path = Path("build/peers"),
    output: Path = RESULTS / "generation.json",
) -> None:
    transformers.logging.set_verbosity_error()
    exports.mkdir(parents=True, exist_ok=True)
    results = []
    for name in MODELS:
        for row in searches(name, rounds, exports) if only in name else ():
            results.append({"model": name.split("/")[1], **row})
            print(results[-1])
    save(output, results, ("transformers", "ctranslate2"))


def searches(name: str, rounds: int, exports: Path) -> Iterator[Row]:
    cls, all_beams = MODELS[name]
    stock = cls.from_pretrained(name, dtype=torch.float32)
    inputs, prompt = _inputs(name, stock)
    ours = {"float32": ff.fuse(copy.deepcopy(stock)), "int8": ff.quantize(copy.deepcopy(stock))}
    others = {"unfused": stock, onednn.NAME: onednn.copy_of(stock)}
    for precision, model in ours.items():
        for beams in all_beams:
            options = {
                "max_new_tokens": NEW_TOKENS,
                "min_new_tokens": NEW_TOKENS,
                "num_beams": beams,
            }
            models = {"fusedformer": model} | (others if precision == "float32" else {})
            calls: dict[str, Callable[[], Any]] = {
                key: partial(x.generate, **inputs, **options) for key, x in models.items()
            }
            features = inputs.get("input_features")
            calls["CTranslate2"] = ctranslate2_search(
                name, exports, precision, prompt, features, beams, NEW_TOKENS
            )
            calls[FLOOR] = _reading(_bytes_in_a_step(model), NEW_TOKENS)
            first = {key: call() for key, call in calls.items()}
            if not torch.equal(first["fusedformer"], first.get("unfused", first["fusedformer"])):
                raise SystemExit(f"{name} writes other tokens when it is fused")
            seconds = race(calls, rounds, warm=True)
            if name == SMOLLM and shutil.which("llama-bench"):
                seconds["llama.cpp"] = llama_cpp_seconds(
                    stock, exports, precision, len(prompt), NEW_TOKENS
                )
            yield _row(precision, "greedy" if beams == 1 else f"{beams} beams", seconds, NEW_TOKENS)
    if name == SMOLLM:
        yield from steps_after_caches(ours["float32"], stock, rounds)


@torch.no_grad()
def steps_after_caches(fused: Any, stock: Any, rounds: int) -> Iterator[Row]:
    def step(model: Any, cache: Any) -> None:
        model(torch.tensor([[5]]), None, None, cache)
        cache.crop(-1)

    for length in (16, LONG_CACHE):
        cache = fused(torch.arange(length)[None], logits_to_keep=1)[1]
        size = sum(x.keys.nbytes + x.values.nbytes for x in cache.layers)
        calls: dict[str, Callable[[], Any]] = {
            "fusedformer": partial(step, fused, cache),
            "unfused": partial(step, stock, copy.deepcopy(cache)),
            FLOOR: _reading(_bytes_in_a_step(fused) + size, 1),
        }
        yield _row("float32", f"a step after {length:,} tokens", race(calls, 3 * rounds), 1)


def _inputs(name: str, model: Any) -> tuple[dict[str, Any], list[str]]:
    """For `generate`, and the prompt's tokens."""
    if model.main_input_name == "input_features":
        features = torch.randn(1, 80, 3000, generator=torch.Generator().manual_seed(0))
        return {"input_features": features, "language": "en"}, WHISPER_PROMPT
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    inputs = tokenizer(PROMPT, return_tensors="pt")
    return {**inputs, "pad_token_id": tokenizer.eos_token_id}, inputs.tokens()


def _bytes_in_a_step(model: Any) -> int:
    products = {
        name: vars(module)["_parameters"].get("weight")
        for name, module in model.named_modules()
        if not isinstance(module, torch.nn.Embedding) and not any(x in f"{name}." for x in _ONCE)
    }
    return sum(
        (x.packed if isinstance(x, PackedWeight) else x).nbytes
        for x in products.values()
        if x is not None
    )


def _reading(size: int, times: int) -> Callable[[], Any]:
    """So many bytes, through torch's fastest pass over memory."""
    values = torch.ones(size // 4)
    return lambda: [values.dot(values) for _ in range(times)]


def _row(precision: str, call: str, seconds: dict[str, float], steps: int) -> Row:
    times = {name: round(time * 1e3 / steps, 2) for name, time in seconds.items()}
    return {"precision": precision, "call": call, "ms": times}


if __name__ == "__main__":
    typer.run(main)
