"""Fused against unfused bert-base, ModernBERT and a Llama, in bfloat16 and with random weights.

The argument is "inference" or "training".
"""

import gc
import os
import sys
from collections.abc import Iterator
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

import fusedformer as ff
from benchmarks.gpu import contenders
from benchmarks.gpu.results import Record
from benchmarks.gpu.worker import Case, Worker
from benchmarks.gpu.workers.answers import require_same
from benchmarks.gpu.workers.compiled import SECONDS_TO_COMPILE, compile_afresh
from benchmarks.gpu.workers.timing import measure_alone, warm_up
from fusedformer.backends import cuda_library
from fusedformer.cli.batches import sample_lengths, token_batch

Batch = dict[str, Tensor]

BERT, MODERNBERT, LLAMA, DECODING = "BERT", "ModernBERT", "Llama", "Llama decoding"
MASKED, CAUSAL, LORA = "masked LM", "Llama's loss", "LoRA"
_CONFIGS = {
    BERT: transformers.BertConfig,
    MODERNBERT: transformers.ModernBertConfig,
    # The sizes of SmolLM2-135M.
    LLAMA: partial(
        transformers.LlamaConfig,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        pad_token_id=0,
        use_cache=False,
    ),
}
_CONFIGS |= dict.fromkeys([DECODING, CAUSAL], _CONFIGS[LLAMA])
_CONFIGS |= dict.fromkeys([MASKED, LORA], _CONFIGS[BERT])
_CLASSES = {
    DECODING: transformers.AutoModelForCausalLM,
    CAUSAL: transformers.AutoModelForCausalLM,
    MASKED: transformers.AutoModelForMaskedLM,
}
_STEPS = 16  # of decoding, after the rest of a workload's tokens as a prompt
_TINY = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "intermediate_size": 64,
}
_LABELS = 64  # enough logits to compare, even for one query
_MOST_TOKENS_IN_A_GRAPH = 4096
_SAMPLES_AT_ONCE_IN_FLOAT32 = 16


class Workload(NamedTuple):
    name: str
    shape: str  # "query", "ragged" or "dense", which have different targets, or else "other"
    lengths: list[int]
    model: str = BERT


class NestedEncoder(nn.Module):
    """The same arithmetic in `nn.TransformerEncoder`, whose fast path skips padding."""

    def __init__(self, bert: Any) -> None:
        super().__init__()
        config = bert.config
        sizes = config.hidden_size, config.num_attention_heads, config.intermediate_size
        layer = nn.TransformerEncoderLayer(*sizes, activation="gelu", batch_first=True)
        self.embeddings, self.pooler = bert.embeddings, bert.pooler
        self.encoder = nn.TransformerEncoder(layer, config.num_hidden_layers, mask_check=False)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> tuple[Tensor]:
        x = self.encoder(self.embeddings(input_ids), src_key_padding_mask=attention_mask == 0)
        return (self.pooler(x),)


def workloads(training: bool, tiny: bool) -> list[Workload]:
    """BERT's are few enough that the workers compile them all, in both modes, in one round."""

    def ragged(count: int, kind: str) -> Workload:
        return Workload(f"{count} {kind}", "ragged", sample_lengths(kind, count, seed=0))

    def dense(count: int, length: int) -> Workload:
        if count == 1:
            return Workload(f"1 query of {length} tokens", "query", [length])
        return Workload(f"{count}×{length}", "dense", [length] * count)

    def of(model: str, *loads: Workload) -> list[Workload]:
        return [Workload(f"{model}, {x.name}", "other", x.lengths, model) for x in loads]

    def fine_tuning(short: Workload, long: Workload) -> list[Workload]:
        lora = of(LORA, short) if find_spec("peft") else []
        return [*of(MASKED, short), *of(CAUSAL, long), *lora]

    if tiny:
        load = ragged(2, "sentences") if training else dense(1, 5)
        extra = fine_tuning(load, load) if training else of(DECODING, dense(1, _STEPS + 2))
        return [load, *of(MODERNBERT, load), *of(LLAMA, load), *extra]
    others = [
        *of(MODERNBERT, ragged(256, "pairs"), dense(2, 4096)),
        *of(LLAMA, ragged(64, "passages"), dense(8, 1024)),
    ]
    both = [ragged(256, "pairs"), ragged(64, "passages"), dense(32, 128)]
    if training:
        return [*both, dense(32, 512), *others, *fine_tuning(dense(16, 512), dense(8, 512))]
    others += of(MODERNBERT, dense(1, 16)) + of(LLAMA, dense(1, 16))
    others += of(DECODING, dense(1, 128), dense(16, 512))
    sizes = (64, 512), (8, 128), (4, 64), (1, 128)
    return [dense(1, 16), *both, *(dense(*size) for size in sizes), *others]


def _class_of(kind: str) -> Any:
    return _CLASSES.get(kind, transformers.AutoModelForSequenceClassification)


def _labels(batch: Batch, every: int) -> Tensor:
    ids = batch["input_ids"]
    is_chosen = torch.arange(ids.shape[1], device=ids.device) % every == 0
    return ids.masked_fill(~is_chosen | (batch["attention_mask"] == 0), -100)


def _with_lora(model: Any) -> Any:
    import peft

    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, config, autocast_adapter_dtype=False).eval()


def _decode(model: Any, ids: Tensor) -> Tensor:
    """The last step's logits. The tokens are given, so that all contenders decode the same."""
    cache = None
    for piece in (ids[:, :-_STEPS], *ids[:, -_STEPS:].split(1, 1)):
        logits, cache = model(piece, None, None, cache, use_cache=True, logits_to_keep=1)[:2]
    return logits


class Models:
    def __init__(self, worker: Worker, training: bool) -> None:
        self.worker, self.training = worker, training
        self._has_hopper_products = cuda_library.runs_hopper_products(torch.device(worker.device))

    def cases(self) -> Iterator[Case]:
        loads = workloads(self.training, self.worker.rehearse)
        pairs = [(load, name) for load in loads for name in self._uncompiled_contenders(load)]
        # These take a minute each, so they come last and together.
        pairs += [
            (load, name) for name in contenders.COMPILED for load in loads if load.model == BERT
        ]
        for load, name in pairs:
            yield Case(
                f"{load.name}: {name}",
                partial(self._measure, load, name),
                SECONDS_TO_COMPILE if name in contenders.COMPILED else 90,
                {
                    "workload": load.name,
                    "contender": name,
                    "shape": load.shape,
                },
            )

    def _uncompiled_contenders(self, load: Workload) -> Iterator[str]:
        yield from (contenders.FUSED, contenders.HUGGING_FACE)
        if self._has_hopper_products and load.model == BERT and not self.training:
            yield contenders.WITHOUT_HOPPER
        if not self.training and load.model == BERT:
            if sum(load.lengths) <= _MOST_TOKENS_IN_A_GRAPH:
                yield contenders.GRAPHS
            yield from (contenders.HUGGING_FACE_EAGER, contenders.NESTED)

    def _measure(self, load: Workload, name: str) -> Record:
        gc.collect()  # the last case's models and graphs
        batch = {key: x.to(self.worker.device) for key, x in token_batch(load.lengths).items()}
        if load.model in (MASKED, CAUSAL):
            batch["labels"] = _labels(batch, every=7 if load.model == MASKED else 1)
        model = self._contender(load.model, name)
        step = partial(self._step, model, batch)
        with ff.hopper_products(self._has_hopper_products and name != contenders.WITHOUT_HOPPER):
            if name in contenders.OURS:  # still in evaluation mode, where no dropout differs
                model.training = "labels" in batch  # which is all that `skip_logits` looks at
                found = warm_up(step, self.worker.device)
                self.worker.note(share_of_tolerance=self._compare(load.model, found, batch))
                del found
            model.train(self.training)
            warm_up(step, self.worker.device)
            return measure_alone(self.worker, step)

    def _contender(self, kind: str, name: str) -> Any:
        model = self._load(
            kind, attention="eager" if name == contenders.HUGGING_FACE_EAGER else "sdpa"
        )
        if name in contenders.OURS:
            return ff.fuse(
                model, skip_logits=kind in (MASKED, CAUSAL), cuda_graphs=name == contenders.GRAPHS
            )
        if name in contenders.COMPILED:
            return compile_afresh(model, contenders.COMPILED[name], self.worker.rehearse)
        if name == contenders.NESTED:
            return NestedEncoder(model.bert).to(model.device, model.dtype)
        return model

    def _load(self, kind: str, dtype: torch.dtype = torch.bfloat16, attention: str = "sdpa") -> Any:
        model = _class_of(kind).from_pretrained(
            self._checkpoint(kind), dtype=dtype, attn_implementation=attention
        )
        return (_with_lora(model) if kind == LORA else model).to(self.worker.device)

    @cache  # noqa: B019 (there is one instance)
    def _checkpoint(self, kind: str) -> Path:
        torch.manual_seed(0)
        folder = self.worker.folder / f"checkpoint-{kind}-{os.getpid()}"
        config = _CONFIGS[kind](num_labels=_LABELS, **(_TINY if self.worker.rehearse else {}))
        model = _class_of(kind).from_config(config)
        model.bfloat16().save_pretrained(folder)
        return folder

    def _step(self, model: Any, batch: Batch) -> list[Tensor]:
        """The logits or the loss, and in training each parameter's gradient."""
        torch.compiler.cudagraph_mark_step_begin()
        with torch.set_grad_enabled(self.training):
            if not self.training:
                decodes = getattr(model, "lm_head", None) is not None
                return [_decode(model, batch["input_ids"]) if decodes else model(**batch)[0]]
            out = model(**batch)[0]
            weights = [x for x in model.parameters() if x.requires_grad]
            return [out.detach(), *torch.autograd.grad(out.sum(), weights)]

    def _compare(self, kind: str, found: list[Tensor], batch: Batch) -> float:
        unfused = self._load(kind)
        # A key's bias has no gradient but rounding.
        names = [
            "logits",
            *(name for name, x in unfused.named_parameters() if self.training and x.requires_grad),
        ]
        compared = [index for index, name in enumerate(names) if not name.endswith("key.bias")]
        answers = found, self._step(unfused, batch), self._exact_step(kind, batch)
        return require_same(*([answer[index] for index in compared] for answer in answers))

    def _exact_step(self, kind: str, batch: Batch) -> list[Tensor]:
        """In pieces, because several workers share the card's memory. A loss takes one piece."""
        model, logits, gradients = self._load(kind, torch.float32), [], None
        for start in range(0, len(batch["input_ids"]), _SAMPLES_AT_ONCE_IN_FLOAT32):
            piece = {key: x[start:][:_SAMPLES_AT_ONCE_IN_FLOAT32] for key, x in batch.items()}
            out, *grads = self._step(model, piece)
            logits.append(out)
            gradients = grads if gradients is None else list(map(torch.add, gradients, grads))
        return [torch.cat(logits) if logits[0].dim() else logits[0], *(gradients or ())]


if __name__ == "__main__":
    worker = Worker()
    worker.serve(Models(worker, training=sys.argv[1] == "training").cases())
