"""How a family of Hugging Face models is described. Nothing here imports transformers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from fusedformer.models.layout import Layout


@dataclass(frozen=True)
class Layer:
    """A Transformer layer: a layout for each sublayer, with paths that start at the layer.

    Every sublayer has a `norm`, and may have a `dropout` before its residual addition. A dropout is
    a module or a probability.

    An attention has `module`, `output`, `head_size` and `weights_dropout`, and its projections are
    `query`, `key` and `value`, or `stacked` for those that one module computes. It may have a
    `scale`, and a `bias_table` if its module's `compute_bias` gives the stack's relative bias.

    A feed-forward has `expand`, `activation` and `contract`, and may have `up` (the other factor of
    a gated one), `hidden_dropout` and `chunk_size`.
    """

    attention: Layout
    feed_forward: Layout
    cross_attention: Layout | None = None
    norm_first: bool = False
    # Where the forward returns a tuple, the arguments that it hands back after the hidden states.
    also_returns: tuple[str, ...] | None = None
    # Keeps float16 finite, after the layer or else after each sublayer.
    clamp: Callable[[Tensor], Tensor] | None = None
    clamps_sublayers: bool = False
    # The feed-forward's second product may be kept in float32 in a float16 model.
    casts_hidden: bool = False
    # Masked scores become the lowest finite value, so a query with no visible key sees all keys.
    finite_mask: bool = False


@dataclass(frozen=True)
class Stack:
    """A module that embeds its input, and then loops over `layers`. Any other part in the layout is
    a module that sees the last layer's output."""

    layout: Layout
    has_padding: bool = field(default=True, kw_only=True)


@dataclass(frozen=True)
class Encoder(Stack):
    """A stack that is given hidden states and a four-dimensional mask."""

    # From the encoder and a length, the table that `ff.varlen_attention` takes.
    relative_bias: Callable[[Any, int], Tensor] | None = None


@dataclass(frozen=True)
class TokenHead:
    """A language-model head of `dense`, `activation`, `norm` and `decoder`."""

    layout: Layout


@dataclass(frozen=True)
class PoolingHead:
    """A task head that reads only each sample's first token from its `stack`. If a `reader` module
    takes that token out, `reader_class` names its class."""

    layout: Layout
    reader_class: str | None = None


@dataclass(frozen=True)
class Generator:
    """A model whose `decoder` masks the padding of the `stack` that encodes its source."""

    layout: Layout


Description = Layer | Stack | TokenHead | PoolingHead | Generator


@dataclass(frozen=True, eq=False)
class Family:
    """Classes are named as they are in transformers.models.<folder>.modeling_<folder>."""

    name: str
    folder: str
    classes: dict[str, Description]
    # For a class, its large `Linear`s outside the layers, such as the vocabulary projection.
    projections: dict[str, tuple[str, ...]] = field(default_factory=dict)
    # For each class that returns its `stack`'s output, where that is. Sentence encoders use these.
    bases: dict[str, Layout] = field(default_factory=dict)
    module: str = field(init=False)

    def __post_init__(self) -> None:
        module = f"transformers.models.{self.folder}.modeling_{self.folder}"
        object.__setattr__(self, "module", module)
