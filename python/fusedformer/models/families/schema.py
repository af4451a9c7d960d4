"""How a family of Hugging Face models is described. Nothing here imports transformers."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from torch import Tensor

from fusedformer.models.families.paths import Bypassed, Path
from fusedformer.models.needed_tokens import NeededTokens
from fusedformer.reference.window import Window


@dataclass(frozen=True, kw_only=True)
class Sublayer:
    """Paths start at the layer. A dropout is a module or a probability."""

    bypassed: Bypassed
    norm: Path
    # Before the residual addition.
    dropout: Path | None = None
    # These come between the body and the addition, in this order.
    branch_norm: Path | None = None
    layer_scale: Path | None = None
    drop_path: Path | None = None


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
    # The layer is given `position_embeddings`. The norms are for each head, and need those.
    is_rotary: bool = False
    query_norm: Path | None = None
    key_norm: Path | None = None
    # The module is DeBERTa's `DisentangledSelfAttention`.
    is_disentangled: bool = False


@dataclass(frozen=True, kw_only=True)
class FeedForward(Sublayer):
    expand: Path
    # Where this leads nowhere, SiLU is written into the forward.
    activation: Path
    contract: Path
    # The other factor of a gated one.
    up: Path | None = None
    # Where this leads anywhere, `expand` holds both factors, the activation's first.
    stacked: Path | None = None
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
    # Its stack says with the keyword `is_causal` whether it is.
    takes_is_causal: bool = False
    # Optional steps that we lack. A layer that has one runs its own code.
    unless: tuple[Path, ...] = ()


@dataclass(frozen=True)
class Stack:
    """A module that embeds its input, and then loops over its layers."""

    # Or, from the stack, the layers in the order in which they run.
    layers: Path | Callable[[Any], list[Any]]
    # Other modules that packing changes the input of, such as a last norm.
    neighbours: tuple[Path, ...] = ()
    _: KW_ONLY
    has_padding: bool = True
    # A head may read this position even where it is padding. A decoder's last one always counts.
    keeps_first: bool = False
    keeps_last: bool = False
    # Modules of its own that read only that position.
    readers: Bypassed = field(default_factory=dict)
    # Optional steps between the layers, with which nothing is skipped.
    unless: tuple[Path, ...] = ()


@dataclass(frozen=True, kw_only=True)
class RotaryStack(Stack):
    """It gives each layer its angles, and takes a four-dimensional mask as it is."""

    # From the config, the window of the layers that have one.
    window: Callable[[Any], Window | None] = field(default=lambda config: None)
    # It takes a dictionary of masks, for "full_attention" and "sliding_attention" layers.
    has_layer_types: bool = False


@dataclass(frozen=True, kw_only=True)
class Encoder(Stack):
    """A stack that is given hidden states and a four-dimensional mask, and only loops."""

    keeps_first: bool = True
    output_class: str = "BaseModelOutput"
    # A module that the hidden states pass before the first layer.
    entry: Path | None = None
    # From the encoder and a length, the table that `ff.varlen_attention` takes.
    relative_bias: Callable[[Any, int], Tensor] | None = None


@dataclass(frozen=True, kw_only=True)
class DisentangledEncoder(Encoder):
    """DeBERTa's, which makes its own mask, and embeds the distances between tokens."""


@dataclass(frozen=True, kw_only=True)
class BaseModel:
    """What a model with BERT's embeddings does around its `Encoder`. Paths start at the model."""

    bypassed: Bypassed
    output_class: str
    has_token_types: bool = True
    # As in RoBERTa, positions count the tokens that are not padding.
    counts_tokens: bool = False
    projection: Path | None = None
    pooler: Path | None = "pooler.dense"
    pooler_activation: Path = "pooler.activation"


@dataclass(frozen=True)
class DisentangledModel:
    """It asks its encoder for every layer's states, even where it returns only the last."""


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
    """A task head that reads only some of its stack's tokens."""

    # The modules between the two.
    between: Bypassed
    stack: Path
    # A module that takes that token out, and its class.
    reader: Path | None = None
    reader_class: str = ""
    _: KW_ONLY
    # Modules that every token passes before that.
    neighbours: tuple[Path, ...] = ()
    # Which tokens, from the head and the arguments of its call. None is all of them.
    needs: Callable[[Any, dict[str, Any]], NeededTokens | None] = field(
        default=lambda head, call: NeededTokens.FIRST
    )


@dataclass(frozen=True, kw_only=True)
class Generator:
    """A model that generates: `finish(head(norm(the decoder's layers(embed(ids)))))`."""

    decoder: Path
    norm: Path | None
    head: Path = "lm_head"
    # The modules that lie between the model and its stacks.
    between: Bypassed = field(default_factory=dict)
    has_encoder: bool = False
    # The encoder, if the decoder masks its padding.
    source: Path | None = None
    output_class: str
    # From the decoder, one id for each sample, their positions, and the number of cached tokens.
    embed: Callable[[Any, Tensor, Tensor, int], Tensor]
    # From the decoder, the hidden states, their positions and a type of layer.
    angles: Callable[[Any, Tensor, Tensor, str], tuple[Tensor, Tensor]] | None = None
    # From the model and the head's result.
    finish: Callable[[Any, Tensor], Tensor] = field(default=lambda model, logits: logits)


Description = Layer | Stack | TokenHead | PoolingHead | Generator | DisentangledModel


@dataclass(frozen=True, eq=False)
class Family:
    """Classes are named as they are in transformers.models.<folder>.modeling_<folder>."""

    name: str
    folder: str
    classes: dict[str, Description]
    # For each class that returns its stack's output, where that is. Sentence encoders use these.
    bases: dict[str, Path] = field(default_factory=dict)
    # Of the forwards that are replaced, beyond those that every family may have.
    parameters: tuple[str, ...] = ()
    base_model: BaseModel | None = None
    module: str = field(init=False)

    def __post_init__(self) -> None:
        module = f"transformers.models.{self.folder}.modeling_{self.folder}"
        object.__setattr__(self, "module", module)
