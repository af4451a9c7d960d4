"""What a Transformer layer computes, as one value.

Families and `ff.nn` bind their modules to it, and everything that runs a layer reads it. It names
modules and holds no weight: those are read at each call. BERT's layer, for one, is

    Layer((Sublayer(Attention(...), 0.1, norm_after=Norm(...)),
           Sublayer(FeedForward(...), 0.1, norm_after=Norm(...))))
"""

from collections.abc import Callable, Iterator
from enum import IntEnum
from typing import Any, NamedTuple

from torch import Tensor, nn

from fusedformer.ops.int8_linear import Int8Rows


class Opaque(NamedTuple):
    """A module or function that has to be called: it has a hook, an adapter or unknown code."""

    module: Any
    # It treats every token alike, so it may be given packed ones.
    is_tokenwise: bool = False


class Dense(NamedTuple):
    """`x @ weight.T + bias`"""

    module: nn.Module
    names: tuple[str, str] = ("weight", "bias")
    is_transposed: bool = False  # the weight is stored as (inputs, outputs)
    # (1, 3, 3) is the last two thirds of the outputs.
    share: tuple[int, int, int] = (0, 1, 1)
    is_int8: bool = False

    def read(self) -> tuple[Tensor, Tensor | None]:
        return self.view(*_read(self.module, *self.names))

    def view(self, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Its part of the module's parameters."""
        weight = weight.t() if self.is_transposed else weight
        if self.share[2] == 1:
            return weight, bias
        rows = self._rows(weight.shape[0])
        return weight[rows], None if bias is None else bias[rows]

    def read_int8(self) -> tuple[Int8Rows, Tensor | None]:
        weight, bias = _read(self.module, *self.names)
        whole: Int8Rows = weight.rows
        if self.share[2] == 1:
            return whole, bias
        rows = self._rows(whole.outputs)
        part = whole._replace(first=rows.start, outputs=rows.stop - rows.start)
        return part, None if bias is None else bias[rows]

    def _rows(self, outputs: int) -> slice:
        start, stop, parts = self.share
        return slice(outputs * start // parts, outputs * stop // parts)

    def split(self, count: int) -> list["Dense"]:
        start, stop, parts = self.share
        cuts = [start * count + (stop - start) * index for index in range(count + 1)]
        return [self._replace(share=(*cuts[i : i + 2], parts * count)) for i in range(count)]  # type: ignore[arg-type]


class Adapted(NamedTuple):
    """A LoRA layer with one active adapter: `base(x) + scaling * up(down(dropout(x)))`"""

    module: nn.Module
    base: Dense
    down: Dense
    up: Dense
    scaling: float
    dropout: float


class NormKind(IntEnum):
    """The first three are numbered as in csrc/common/arguments.h."""

    LAYER = 1
    RMS = 2  # Llama's, whose result has the wider of its input's and its weight's dtypes
    OFFSET_RMS = 3  # Gemma's, which stores its weight less 1
    T5 = 4  # RMS, with a result in its weight's dtype


class Norm(NamedTuple):
    """Over the last axis."""

    module: nn.Module
    eps: float
    width: int
    kind: NormKind

    @property
    def names(self) -> tuple[str, str | None]:
        return "weight", "bias" if self.kind is NormKind.LAYER else None

    def read(self) -> tuple[Tensor | None, Tensor | None]:
        weight, bias = _read(self.module, *self.names)
        return 1 + weight.float() if self.kind is NormKind.OFFSET_RMS else weight, bias


class Scale(NamedTuple):
    """Layer scale: one factor for each channel."""

    module: nn.Module
    names: tuple[str, None]

    def read(self) -> tuple[Tensor, None]:
        return _read(self.module, *self.names)


def _read(module: nn.Module, weight: str, bias: str | None) -> tuple[Any, Any]:
    # Module.__getattr__ costs ten times the lookup. A DataParallel replica has plain attributes.
    own = module._parameters
    if weight in own and (bias is None or bias in own):
        return own[weight], None if bias is None else own[bias]
    return getattr(module, weight), None if bias is None else getattr(module, bias)


Projection = Dense | Adapted | Opaque
Dropout = float | Opaque
Leaf = Dense | Adapted | Norm | Scale | Opaque


class Disentangled(NamedTuple):
    """DeBERTa's scores between a token and the embedding of its distance to another."""

    # These project the embeddings. Queries meet the first result, and keys the second.
    keys: Projection | None
    queries: Projection | None
    dropout: Dropout


class Attention(NamedTuple):
    # Queries, keys and values. Where there are fewer than three, the last yields the rest side by
    # side. Keys and values may have fewer heads than the queries.
    projections: tuple[Projection, ...]
    output: Projection
    head_size: int
    scale: float
    dropout: float
    # Cross-attention: keys and values come from an encoder's output.
    reads_memory: bool = False
    cache_index: int | None = None
    # For each head, before the rotary positions that the call's `Mask` brings.
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    disentangled: Disentangled | None = None


class OpaqueAttention(NamedTuple):
    """A module that is called as `nn.MultiheadAttention` is."""

    module: Opaque
    reads_memory: bool = False


class FeedForward(NamedTuple):
    """`contract(dropout(activation(expand(x)) * up(x)))`"""

    expand: Projection
    activation: str | Opaque | None
    dropout: Dropout
    contract: Projection
    up: Projection | None = None
    # At most so many positions of each sample have their hidden values at a time, if not 0.
    chunk_size: int = 0
    # `contract` may be kept in float32 in a float16 model.
    casts_hidden: bool = False
    # An `expand` that has to be called yields the activation's input and the gate side by side.
    is_stacked: bool = False


class Sublayer(NamedTuple):
    """`norm_after(x + dropout(scale(branch_norm(body(norm_before(x))))))`"""

    body: Attention | OpaqueAttention | FeedForward
    dropout: Dropout
    norm_before: Norm | Opaque | None = None
    norm_after: Norm | Opaque | None = None
    # Keeps a float16 result finite.
    clamp: Callable[[Tensor], Tensor] | None = None
    branch_norm: Norm | Opaque | None = None
    scale: Scale | Opaque | None = None


class Layer(NamedTuple):
    sublayers: tuple[Sublayer, ...]


def leaves_of(part: Any) -> Iterator[Leaf]:
    """Every module that a layer, or a part of one, replaces by a kernel or calls."""
    if isinstance(part, (Dense, Adapted, Norm, Scale, Opaque)):
        yield part
    elif isinstance(part, tuple):
        for field in part:
            yield from leaves_of(field)


def has_dropout(layer: Layer) -> bool:
    return any(x.dropout or getattr(x.body, "dropout", 0) for x in layer.sublayers)


def takes_packed_tokens(part: Any) -> bool:
    return all(leaf.is_tokenwise for leaf in leaves_of(part) if isinstance(leaf, Opaque))


class Head(NamedTuple):
    """`projection(norm(x))`, after the last layer."""

    norm: Norm | None
    projection: Dense
