"""How a family of Hugging Face models is described. Nothing here imports transformers."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from fusedformer.nn.inspection import has_global_hooks, is_plain


class Layout:
    """Where a module's parts are, by dotted path as in a `state_dict`.

    `containers` names the class of each submodule on the way to them, whose forward is bypassed.
    """

    def __init__(self, containers: dict[str, str], **parts: str) -> None:
        self.containers, self.parts = containers, parts
        # This is walked at every call, so each path is one step from a container found before it.
        known = ["", *containers]
        steps = [path.rpartition(".") for path in (*containers, *parts.values())]
        steps_from = [(known.index(parent), name) for parent, _, name in steps]
        self._container_steps, self._steps = steps_from[: len(containers)], steps_from

    def find(self, module: nn.Module) -> dict[str, Any]:
        """Each part by name, or None if it is missing."""
        found = _walk(module, self._steps)[len(self.containers) :]
        return dict(zip(self.parts, found, strict=True))

    def find_containers(self, module: nn.Module) -> list[Any]:
        return _walk(module, self._container_steps)

    def obstacle(self, module: nn.Module, family: "Family") -> str | None:
        """Why the containers' forwards cannot be bypassed, if they cannot."""
        if has_global_hooks():
            return "a global module hook is registered"
        for (path, name), found in zip(
            self.containers.items(), self.find_containers(module), strict=True
        ):
            cls = type(found)
            if cls.__name__ != name or cls.__module__ != family.module or not is_plain(found, cls):
                return f"{path} has a hook, or is not a plain {name}"
        return None


def _walk(module: nn.Module, steps: list[tuple[int, str]]) -> list[Any]:
    found: list[Any] = [module]
    for parent, name in steps:
        if found[parent] is None:
            found.append(None)
            continue
        state = found[parent].__dict__
        found.append(state[name] if name in state else state["_modules"].get(name))
    return found[1:]


@dataclass(frozen=True, eq=False)
class Family:
    """Classes are named as they are in `module`."""

    name: str
    module: str

    encoder_class: str
    encoder: Layout  # layers

    layer_class: str
    layer: Layout  # the parts that models/layer.py reads
    head_size: str  # an attribute of the layer's `attention`

    token_head_class: str
    token_head: Layout  # dense, activation, norm, decoder

    pooling_head_classes: tuple[str, ...]  # task heads that read only the first token
    pooling_head: Layout  # encoder

    # Every parameter of the forwards that are replaced. One more means unfamiliar code.
    known_parameters: frozenset[str]
