"""A small random sentence encoder, which needs no download."""

import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from tiny_bert import WIDTH, pair

TEXTS = ["the old mill by the river still turns", "rain", "the river turns"]


def sentence_encoder(folder, *after_pooling, **pooling):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(set(" ".join(TEXTS).split()))]
    vocabulary = {word: index for index, word in enumerate(words)}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(folder)
    pair(num_hidden_layers=2, max_position_embeddings=16)[1].save_pretrained(folder)
    steps = modules.Transformer(str(folder)), modules.Pooling(WIDTH, **pooling), *after_pooling
    return SentenceTransformer(modules=steps, device="cpu")
