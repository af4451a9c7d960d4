"""How a family of Hugging Face models is described. Nothing here imports transformers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from fusedformer.models.families.paths import Bypassed, Path


@dataclass(frozen=True, kw_only=True)
class Sublayer:
    """Paths start at the layer. A dropout is a module or a probability."""

    bypassed: Bypassed
    norm: Path
    # Before the residual addition.
    dropout: Path | None = None


@dataclass(frozen=True, kw_only=True)
class Attention(Sublayer):
    module: Path
    # Queries, keys and values. Where there are fewer than three, the last yields the rest.
    projections: tuple[Path, ...]
    output: Path
    head_size: Path
    weights_dropout: Path
    scale: Path | None = None
    # Where this leads anywhere, the module's `compute_bias` gives the stack's relative bias.
    bias_table: Path | None = None


@dataclass(frozen=True, kw_only=True)
class FeedForward(Sublayer):
    expand: Path
    activation: Path
    contract: Path
    # The other factor of a gated one.
    up: Path | None = None
    hidden_dropout: Path | None = None
    chunk_size: Path | None = None


@dataclass(frozen=True)
class Layer:
    attention: Attention
    feed_forward: FeedForward
    cross_attention: Attention | None = None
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
    """A module that embeds its input, and then loops over its layers."""

    layers: Path
    # Other modules that packing changes the input of, such as a last norm.
    neighbours: tuple[Path, ...] = ()
    has_padding: bool = field(default=True, kw_only=True)


@dataclass(frozen=True)
class Encoder(Stack):
    """A stack that is given hidden states and a four-dimensional mask, and only loops."""

    output_class: str = field(default="BaseModelOutput", kw_only=True)
    # From the encoder and a length, the table that `ff.varlen_attention` takes.
    relative_bias: Callable[[Any, int], Tensor] | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class TokenHead:
    """A language-model head: `decoder(norm(activation(dense(x))))`."""

    bypassed: Bypassed
    dense: Path
    activation: Path
    norm: Path
    decoder: Path


@dataclass(frozen=True)
class PoolingHead:
    """A task head that reads only each sample's first token from its stack."""

    # The modules between the two.
    between: Bypassed
    stack: Path
    # A module that takes that token out, and its class.
    reader: Path | None = None
    reader_class: str = ""


@dataclass(frozen=True)
class Generator:
    """A model whose decoder masks the padding of the stack that encodes its source."""

    between: Bypassed
    stack: Path
    decoder: Path


Description = Layer | Stack | TokenHead | PoolingHead | Generator


@dataclass(frozen=True, eq=False)
class Family:
    """Classes are named as they are in transformers.models.<folder>.modeling_<folder>."""

    name: str
    folder: str
    classes: dict[str, Description]
    # For a class, its large `Linear`s outside the layers, such as the vocabulary projection.
    projections: dict[str, tuple[str, ...]] = field(default_factory=dict)
    # For each class that returns its stack's output, where that is. Sentence encoders use these.
    bases: dict[str, Path] = field(default_factory=dict)
    module: str = field(init=False)

    def __post_init__(self) -> None:
        module = f"transformers.models.{self.folder}.modeling_{self.folder}"
        object.__setattr__(self, "module", module)
