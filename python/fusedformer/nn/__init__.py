"""Drop-ins for torch.nn's Transformer classes, and the blocks that torch.nn lacks."""

from fusedformer.nn.attention import MultiheadAttention
from fusedformer.nn.feed_forward import FeedForward
from fusedformer.nn.normalization import AddLayerNorm, LayerNorm
from fusedformer.nn.positional_encoding import PositionalEncoding
from fusedformer.nn.transformer import Transformer, TransformerDecoder, TransformerEncoder
from fusedformer.nn.transformer_layers import TransformerDecoderLayer, TransformerEncoderLayer

__all__ = [
    "AddLayerNorm",
    "FeedForward",
    "LayerNorm",
    "MultiheadAttention",
    "PositionalEncoding",
    "Transformer",
    "TransformerDecoder",
    "TransformerDecoderLayer",
    "TransformerEncoder",
    "TransformerEncoderLayer",
]
