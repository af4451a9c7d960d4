"""Trains an encoder-decoder built from `ff.nn` to put numbers into German word order.

"twenty three" becomes "drei und zwanzig", for a few numbers in a row, until every held-out
sentence decodes correctly.
"""

import random

import torch
import torch.nn.functional as F
import typer
from torch import Tensor, nn

import fusedformer as ff

UNITS = {
    "one": "ein",
    "two": "zwei",
    "three": "drei",
    "four": "vier",
    "five": "fünf",
    "six": "sechs",
}
TENS = {"twenty": "zwanzig", "thirty": "dreißig", "forty": "vierzig", "fifty": "fünfzig"}
WORDS = ["<pad>", "<start>", "<end>", "und", *UNITS, *UNITS.values(), *TENS, *TENS.values()]
PAD, START, END = range(3)
WIDTH = 64

Pair = tuple[tuple[str, ...], tuple[str, ...]]


def random_pair() -> Pair:
    english, german = [], []
    for _ in range(random.randint(1, 3)):
        ten, unit = random.choice(list(TENS)), random.choice(list(UNITS))
        english += [ten, unit]
        german += [UNITS[unit], "und", TENS[ten]]
    return tuple(english), tuple(german)


def encode(sentences: tuple[tuple[str, ...], ...]) -> Tensor:
    rows = [torch.tensor([START, *map(WORDS.index, words), END]) for words in sentences]
    return nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=PAD)


class Translator(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(len(WORDS), WIDTH)
        self.positions = ff.nn.PositionalEncoding(WIDTH, batch_first=True)
        self.transformer = ff.nn.Transformer(WIDTH, 4, 2, 2, 128, dropout=0.05, batch_first=True)
        self.output = nn.Linear(WIDTH, len(WORDS))

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        states = self.transformer(
            self.positions(self.embedding(source)),
            self.positions(self.embedding(target)),
            tgt_mask=self.transformer.generate_square_subsequent_mask(target.shape[1]),
            src_key_padding_mask=source == PAD,
            memory_key_padding_mask=source == PAD,
            tgt_is_causal=True,
        )
        return self.output(states)

    @torch.no_grad()
    def translate(self, source: Tensor, length: int) -> Tensor:
        target = torch.full((len(source), 1), START)
        while target.shape[1] < length:
            word = self(source, target)[:, -1].argmax(-1).masked_fill((target == END).any(1), PAD)
            target = torch.cat([target, word[:, None]], 1)
        return target


def main(most_steps: int = 5000) -> None:
    random.seed(0)
    torch.manual_seed(0)
    held_out = [pair for pair in (random_pair() for _ in range(200)) if len(pair[0]) == 6]
    test_source, test_target = map(encode, zip(*held_out, strict=True))
    model = Translator()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    for step in range(1, most_steps + 1):
        pairs = [pair for pair in (random_pair() for _ in range(64)) if pair not in held_out]
        source, target = map(encode, zip(*pairs, strict=True))
        loss = F.cross_entropy(
            model.train()(source, target[:, :-1]).mT, target[:, 1:], ignore_index=PAD
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 100 == 0:
            decoded = model.eval().translate(test_source, test_target.shape[1])
            correct = (decoded == test_target).all(1)
            print(f"step {step}: loss {loss.item():.3f}, {correct.sum()} of {len(correct)} correct")
            if correct.all():
                print(*held_out[0][0], "->", *(WORDS[index] for index in decoded[0, 1:-1]))
                return
    raise SystemExit(f"not every sentence was correct after {most_steps} steps")


if __name__ == "__main__":
    typer.run(main)
