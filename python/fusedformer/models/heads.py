"""Task heads: fusing the language-model head, and telling the encoder when only one token is read."""

from typing import Any

from torch import Tensor, nn

from fusedformer.models.encoder import FusedEncoder
from fusedformer.models.families import FAMILIES
from fusedformer.models.family import Family, TokenHeadParts, find
from fusedformer.models.fused_module import FusedModule, changed_container
from fusedformer.nn import blocks
from fusedformer.nn.inspection import is_observed


class FusedTokenHead(FusedModule):
    def forward(self, hidden_states: Tensor) -> Tensor:
        if self.obstacle() is not None:
            return super().forward(hidden_states)  # type: ignore[misc]
        parts = self.parts()
        x = blocks.project(hidden_states, parts.dense, parts.activation)
        return blocks.project(blocks.add_norm(x, None, None, parts.norm), parts.decoder)

    def parts(self) -> TokenHeadParts:
        return TokenHeadParts(*[find(self, path) for path in self.family.token_head_parts])  # type: ignore[arg-type]

    def obstacle(self) -> str | None:
        return changed_container(self, self.family, self.family.token_head_containers)


def pooling_family(head: nn.Module) -> Family | None:
    """The family of a task head that reads only the first token. A subclass might read more."""
    cls = type(head)
    if cls.__module__.startswith("torch.distributed.fsdp"):
        cls = cls.__bases__[-1]
    for family in FAMILIES:
        if cls.__module__ == family.module and cls.__name__ in family.pooling_heads:
            return family
    return None


def pooled_encoder(head: nn.Module) -> FusedEncoder | None:
    """The head's fused encoder, if nothing between them can see more than the first token."""
    family = pooling_family(head)
    if family is None or changed_container(head, family, family.pooling_containers) is not None:
        return None
    encoder = find(head, family.encoder_in_head)
    return encoder if isinstance(encoder, FusedEncoder) and not is_observed(encoder) else None  # type: ignore[arg-type]


def announce_pooling(head: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    """A forward pre-hook. The word travels with the call, so calling the base model directly, or
    from another thread, still computes every position."""
    return None if pooled_encoder(head) is None else (args, {**kwargs, "fusedformer_pooled": True})
