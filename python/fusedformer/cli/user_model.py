"""Loading a user's model, and calling it as its users would."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from torch import Tensor

import fusedformer as ff
from fusedformer.cli.cases import Case
from fusedformer.cli.errors import fail, require_extra
from fusedformer.cli.precisions import sharing_weights

_NEW_TOKENS = 16
_MOST_TOKENS = 512


class UserModel:
    stock: Any

    def __init__(
        self, name: str, dtype: torch.dtype, device: torch.device, skip_padding: bool
    ) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.name, self.device = name, device
        try:
            self._load(dtype)
        except (OSError, ValueError, SafetensorError) as error:
            fail(f"cannot load {name!r} as a folder or a hub name: {str(error).splitlines()[0]}")
        self.stock = self.stock.to(device, dtype if self.is_sentence_encoder else None).eval()
        self.fused = ff.fuse(sharing_weights(self.stock), skip_padding=skip_padding or None)

    def _load(self, dtype: torch.dtype) -> None:
        config = transformers.AutoConfig.from_pretrained(self.name, trust_remote_code=False)
        architecture = (config.architectures or ["AutoModel"])[0]
        self.is_sentence_encoder = architecture.endswith("Model") and transformers.utils.has_file(
            self.name, "modules.json"
        )
        if self.is_sentence_encoder:
            require_extra("this model", "sentence_transformers")
            from sentence_transformers import SentenceTransformer

            self.stock = SentenceTransformer(self.name, device="cpu")
            self.takes_text = True
            return
        cls = getattr(transformers, architecture, transformers.AutoModel)
        self.stock = cls.from_pretrained(self.name, dtype=dtype)
        self.takes_text = self.stock.main_input_name == "input_ids"
        if self.takes_text:
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(
                self.name, trust_remote_code=False
            )
            self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token

    def cases(self, texts: list[str]) -> Iterator[Case]:
        """For the text of median length alone, and for all of them as a batch."""
        median = sorted(texts, key=len)[len(texts) // 2]
        for batch in [[median], texts][: 1 + (len(texts) > 1)]:
            size = f"batch of {len(batch)}"
            for name, run in self._calls(batch):
                yield Case(name, size, partial(run, self.stock), partial(run, self.fused), run)

    def _calls(self, texts: list[str]) -> Iterator[tuple[str, Callable[[Any], Tensor]]]:
        if self.is_sentence_encoder:
            options = {
                "batch_size": len(texts),
                "convert_to_tensor": True,
                "show_progress_bar": False,
            }
            yield "encode", lambda model: model.encode(texts, **options)
            return
        stock = self.stock
        inputs = self._tokens(texts) if self.takes_text else self._features(len(texts))
        inputs = {name: x.to(self.device) for name, x in inputs.items()}
        start = {}
        if stock.config.is_encoder_decoder and "Classification" not in type(stock).__name__:
            start["decoder_input_ids"] = torch.zeros(
                len(texts), 1, dtype=torch.long, device=self.device
            )
        mask = inputs.get("attention_mask")

        def inputs_for(model: Any) -> dict[str, Tensor]:
            return inputs if self.takes_text else {k: x.to(model.dtype) for k, x in inputs.items()}

        def forward(model: Any) -> Tensor:
            out: Tensor = model(**inputs_for(model), **start)[0]
            if mask is None or start or out.shape[:2] != mask.shape:
                return out
            # `skip_padding` changes what lies at the padding. A vocabulary's scores are many.
            return (
                out[mask.bool()]
                if out[0, 0].numel() <= 4096
                else out[:, -1 if self._decodes() else 0]
            )

        yield "forward", forward
        if stock.can_generate():
            options = {
                "min_new_tokens": _NEW_TOKENS,
                "max_new_tokens": _NEW_TOKENS,
                "do_sample": False,
            }
            yield (
                f"generate {_NEW_TOKENS} tokens",
                lambda model: model.generate(**inputs_for(model), **options),
            )

    def _decodes(self) -> bool:
        return bool(self.stock.can_generate() and not self.stock.config.is_encoder_decoder)

    def _tokens(self, texts: list[str]) -> dict[str, Tensor]:
        positions = getattr(self.stock.config, "max_position_embeddings", None) or _MOST_TOKENS
        # Some models reserve two positions, and a decoder needs room for its own tokens.
        room = positions - (_NEW_TOKENS if self._decodes() else 2)
        self.tokenizer.padding_side = "left" if self._decodes() else "right"
        longest = min(room, self.tokenizer.model_max_length)
        return dict(
            self.tokenizer(
                texts,
                padding=True,
                truncation=True,
                max_length=longest,
                return_tensors="pt",
                return_token_type_ids=False,
            )
        )

    def _features(self, count: int) -> dict[str, Tensor]:
        name, config = self.stock.main_input_name, self.stock.config
        if name == "pixel_values" and isinstance(getattr(config, "image_size", None), int):
            shape: tuple[int, ...] = config.num_channels, config.image_size, config.image_size
        elif name == "input_features" and hasattr(config, "max_source_positions"):
            shape = config.num_mel_bins, 2 * config.max_source_positions
        else:
            fail(f"bench cannot make the {name} that {self.name!r} takes")
        return {name: torch.randn(count, *shape, dtype=self.stock.dtype)}
