"""How a family of Hugging Face models is described. Nothing here imports transformers."""

import sys
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn


class LayerParts(NamedTuple):
    """The parts of a post-norm encoder layer: paths in a description, and modules once found."""

    query: Any
    key: Any
    value: Any
    attention_output: Any
    attention_output_dropout: Any
    attention_norm: Any
    expand: Any
    activation: Any
    contract: Any
    output_dropout: Any
    output_norm: Any


class TokenHeadParts(NamedTuple):
    """The parts of a language-model head, in the order that they run."""

    dense: Any
    activation: Any
    norm: Any
    decoder: Any


@dataclass(frozen=True, eq=False)
class Family:
    """Classes are named as they are in `module`. Paths are dotted, as in a `state_dict`."""

    name: str
    module: str

    encoder: str
    layers: str  # the encoder's list of layers

    layer: str
    layer_parts: LayerParts
    # The modules between a layer and its parts, by path. Their forwards are bypassed.
    containers: dict[str, str]
    attention: str  # the path of the container with `config`, `scaling` and `dropout`
    head_size: str  # that container's attribute
    # Every parameter of the forwards above. One more means code that this was not written for.
    known_parameters: frozenset[str]

    token_head: str
    token_head_parts: TokenHeadParts
    token_head_containers: dict[str, str]

    # Task heads that use only the first token, and the modules on its way, from the head.
    pooling_heads: tuple[str, ...]
    pooling_containers: dict[str, str]
    encoder_in_head: str

    def cls(self, name: str) -> type:
        return getattr(sys.modules[self.module], name)


def find(module: nn.Module, path: str) -> Any:
    """The attribute at `path`, or None. Children are looked up directly: this runs at every call."""
    found: Any = module
    for name in path.split("."):
        state = getattr(found, "__dict__", {})
        found = state[name] if name in state else state.get("_modules", {}).get(name)
    return found
