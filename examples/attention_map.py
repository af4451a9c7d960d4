"""Draws each head's attention weights for a sentence, as computed by `ff.softmax`.

python examples/attention_map.py "我爱大红袍" google-bert/bert-base-multilingual-cased
"""

import math
import warnings
from pathlib import Path
from typing import Annotated, Any

import matplotlib.pyplot as plt
import torch
import typer
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import AutoModel, AutoTokenizer

import fusedformer as ff

# Labels stay text, so the viewer finds a font for any script, and "$" starts no formula.
STYLE = {"svg.fonttype": "none", "text.parse_math": False, "font.size": 9}
COLUMNS = 4


class FusedSoftmax(TorchFunctionMode):
    """Sends the softmax of a model's eager attention to the fused kernel."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.softmax:
            return ff.softmax(args[0])
        return func(*args, **(kwargs or {}))


@torch.no_grad()
def attention_weights(sentence: str, name: str) -> tuple[list[str], Tensor]:
    """The tokens, and the weights as (layers, heads, queries, keys)."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModel.from_pretrained(name, attn_implementation="eager")
    model = model.get_encoder() if model.config.is_encoder_decoder else model
    ids = tokenizer(sentence, truncation=True, return_tensors="pt")["input_ids"]
    if ids.numel() == 0:
        raise typer.BadParameter("the sentence has no tokens")
    with FusedSoftmax():
        weights = model(ids, output_attentions=True).attentions
    tokens = [tokenizer.decode([index]) for index in ids[0].tolist()]
    return [token if token.isprintable() else repr(token) for token in tokens], torch.cat(weights)


@plt.rc_context(STYLE)
def draw(tokens: list[str], heads: Tensor, title: str, path: Path) -> None:
    rows, side = math.ceil(len(heads) / COLUMNS), 1.2 + 0.16 * len(tokens)
    figure = plt.figure(figsize=(COLUMNS * side + 1, rows * side + 0.7), layout="constrained")
    for head, weights in enumerate(heads.float().numpy()):
        axes = figure.add_subplot(rows, COLUMNS, head + 1, title=f"head {head}")
        image = axes.imshow(weights, vmin=0, vmax=1, cmap="Blues", interpolation="nearest")
        axes.set_xticks(range(len(tokens)), tokens, rotation=90, rotation_mode="xtick")
        axes.set_yticks(range(len(tokens)), tokens)
    figure.colorbar(image, ax=figure.axes, shrink=0.5, label="weight")
    figure.suptitle(title)
    figure.supxlabel("key")
    figure.supylabel("query")
    # matplotlib's own font only measures the labels.
    warnings.filterwarnings("ignore", "Glyph .* missing from font")
    figure.savefig(path, format="svg", metadata={"Date": None})
    plt.close(figure)


def main(
    sentence: str,
    model: Annotated[str, typer.Argument()] = "google-bert/bert-base-multilingual-cased",
    layer: Annotated[int, typer.Option(min=0)] = 0,
    output: Annotated[Path, typer.Option(help="An SVG file")] = Path("attention.svg"),
) -> None:
    if output.suffix != ".svg":
        raise typer.BadParameter(f"the output must be an .svg file, but is {output}")
    tokens, weights = attention_weights(sentence, model)
    if layer >= len(weights):
        raise typer.BadParameter(f"{model} has layers 0 to {len(weights) - 1}, but not {layer}")
    draw(tokens, weights[layer], f"{model}, layer {layer}", output)
    print(f"Wrote {output}")


if __name__ == "__main__":
    typer.run(main)
