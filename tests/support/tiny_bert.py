import copy

import torch
import transformers

import fusedformer as ff
from conformance import randomize

WIDTH = 32


def pair(head="BertModel", skip_padding=None, **config):
    """A small random BERT, fused, and an unfused copy. Dropout is off unless asked for."""
    defaults = {
        "vocab_size": 50,
        "hidden_size": WIDTH,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "intermediate_size": 48,
        "initializer_range": 0.15,
        "hidden_dropout_prob": 0.0,
        "attention_probs_dropout_prob": 0.0,
    }
    stock = randomize(
        getattr(transformers, head)(transformers.BertConfig(**defaults | config))
    ).eval()
    return ff.fuse(copy.deepcopy(stock), skip_padding=skip_padding), stock


MASKS = {
    "none": ["111111", "111111", "111111"],
    "right": ["111111", "110000", "111100"],
    "left": ["111111", "000011", "001111"],
    "middle": ["110011", "100001", "111111"],
    "last columns": ["111100", "110000", "111000"],
    "empty sample": ["111110", "000000", "110000"],
    "all empty": ["000000", "000000", "000000"],
}


def batch(kind="right"):
    mask = torch.tensor([[int(flag) for flag in row] for row in MASKS[kind]])
    ids = torch.randint(1, 50, mask.shape, generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids, "attention_mask": mask}


def tokens_computed(calls):
    """How many tokens the first layer's kernels were given."""
    shapes = (shape for name, shape in calls if not name.startswith("add_norm"))
    return torch.Size(next(shapes)[:-1]).numel()
