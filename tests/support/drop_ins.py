import torch

import fusedformer as ff
from conformance import conform_modules, randomize


def pair(name, *args, **kwargs):
    """Our module and torch's, with the same weights."""
    stock = randomize(getattr(torch.nn, name)(*args, **kwargs))
    fused = getattr(ff.nn, name)(*args, **kwargs)
    fused.load_state_dict(stock.state_dict())
    return fused, stock


def check(fused, stock, *inputs, **options):
    """Compares them in training, and in inference."""

    def run(module, convert):
        converted = {
            id(x): convert(x)
            for x in (*inputs, *options.values())
            if torch.is_tensor(x) and x.is_floating_point()
        }
        return module(
            *[converted.get(id(x), x) for x in inputs],
            **{name: converted.get(id(x), x) for name, x in options.items()},
        )

    conform_modules(fused.train(), stock.train(), run)
    with torch.no_grad():
        conform_modules(fused.eval(), stock.eval(), run)


def padding(lengths, length=None):
    return torch.arange(length or max(lengths)) >= torch.tensor(lengths)[:, None]


def as_float(mask):
    return torch.zeros(mask.shape).masked_fill(mask, -torch.inf)
