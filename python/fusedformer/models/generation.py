"""The options of `generate` under which nothing but the decoder sees the encoder's output.

An option that is not listed counts as seeing it. Among those left out, a cache or a dictionary of
outputs shows the padded positions, chunked prefill cuts the source's mask, a quantized cache takes
its scales from them, and an assistant or a custom search may do anything.
"""

from typing import Any

_INPUTS = """attention_mask decoder_attention_mask decoder_input_ids input_ids inputs inputs_embeds
    labels"""
_CALLBACKS = "logits_processor prefix_allowed_tokens_fn stopping_criteria streamer tokenizer"
_LENGTH = """early_stopping max_cache_len max_length max_new_tokens max_time min_length
    min_new_tokens stop_strings"""
_SEARCH = """compile_config disable_compile do_sample length_penalty num_beams num_return_sequences
    synced_gpus use_cache"""
_SCORES = """bad_words_ids begin_suppress_tokens encoder_no_repeat_ngram_size
    encoder_repetition_penalty epsilon_cutoff eta_cutoff exponential_decay_length_penalty
    forced_bos_token_id forced_eos_token_id min_p no_repeat_ngram_size remove_invalid_values
    renormalize_logits repetition_penalty sequence_bias suppress_tokens temperature top_h top_k
    top_p typical_p watermarking_config"""
_TOKENS = "bos_token_id decoder_start_token_id eos_token_id pad_token_id"
# These do nothing without an option that is left out.
_IDLE = """assistant_confidence_threshold assistant_lookbehind num_assistant_tokens
    num_assistant_tokens_schedule output_logits output_scores target_lookbehind
    transformers_version"""
_BLIND = frozenset(
    " ".join([_INPUTS, _CALLBACKS, _LENGTH, _SEARCH, _SCORES, _TOKENS, _IDLE]).split()
)
_BLIND_VALUES: dict[str, tuple[Any, ...]] = {
    "cache_implementation": ("dynamic", "static", "offloaded", "offloaded_static"),
    "diversity_penalty": (0,),
    "num_beam_groups": (1,),
}


def returns_only_tokens(defaults: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """For a call of `generate` on a model whose generation config is `defaults`."""
    options = dict(kwargs)
    given = args[1] if len(args) > 1 else options.pop("generation_config", None)
    configs = [vars(config) for config in (defaults, given) if config is not None]
    return all(x is None for x in args[6:]) and all(
        _is_blind(name, value) for table in (options, *configs) for name, value in table.items()
    )


def _is_blind(name: str, value: Any) -> bool:
    return (
        value is None
        or value is False
        or name in _BLIND
        or name.startswith("_")
        or value in _BLIND_VALUES.get(name, ())
    )
