"""The runtimes that `generate` is compared with. Each gets a copy of the model in `folder`."""

import json
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ctranslate2
import gguf
import torch

_LLAMA_CPP_TYPES = {
    "float32": gguf.GGMLQuantizationType.F32,
    "int8": gguf.GGMLQuantizationType.Q8_0,
}


def ctranslate2_search(
    name: str,
    folder: Path,
    precision: str,
    prompt: list[str],
    features: Any,
    beams: int,
    tokens: int,
) -> Callable[[], Any]:
    """`features` are Whisper's, or else None."""
    if not (path := folder / name.replace("/", "-")).exists():
        ctranslate2.converters.TransformersConverter(name).convert(str(path))
    settings = {"compute_type": precision, "intra_threads": torch.get_num_threads()}
    if features is not None:
        whisper = ctranslate2.models.Whisper(str(path), **settings)
        audio = ctranslate2.StorageView.from_array(features.numpy())
        # It writes at most half of `max_length` tokens, and may not end early.
        limits = {"max_length": 2 * tokens, "suppress_tokens": [-1, 50257]}
        return lambda: whisper.generate(audio, [prompt], beam_size=beams, **limits)
    if any(path.glob("s*_vocabulary.json")):
        translator = ctranslate2.Translator(str(path), **settings)
        lengths = {"min_decoding_length": tokens, "max_decoding_length": tokens}
        return lambda: translator.translate_batch([prompt], beam_size=beams, **lengths)
    generator = ctranslate2.Generator(str(path), **settings)
    lengths = {"min_length": tokens, "max_length": tokens}
    return lambda: generator.generate_batch(
        [prompt], beam_size=beams, include_prompt_in_result=False, **lengths
    )


def llama_cpp_seconds(model: Any, folder: Path, precision: str, prompt: int, tokens: int) -> float:
    """By its own benchmark, which picks no tokens, with the better of its two attentions."""
    if not (path := folder / f"{model.name_or_path.replace('/', '-')}-{precision}.gguf").exists():
        _write_gguf(model, path, _LLAMA_CPP_TYPES[precision])
    work = ["-p", "0", "-n", "0", "-pg", f"{prompt},{tokens}", "-fa", "0,1", "-r", "3"]
    command = [
        "llama-bench",
        "-m",
        str(path),
        "-t",
        str(torch.get_num_threads()),
        *work,
        "-o",
        "json",
    ]
    runs = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return min(sorted(run["samples_ns"])[1] for run in runs) / 1e9


def _write_gguf(model: Any, path: Path, kind: Any) -> None:
    """A Llama's weights without its tokenizer, which serves only to be timed."""
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("no_vocab")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        stored = kind if weight.dim() == 2 else gguf.GGMLQuantizationType.F32
        values = gguf.quants.quantize(weight.detach().numpy(), stored)
        writer.add_tensor(names.get_name(name, (".weight",)), values, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
