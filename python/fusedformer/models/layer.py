"""The fused forward of a Hugging Face layer, for every family."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedformer.models import attention
from fusedformer.models.family import Layer
from fusedformer.models.fused_module import Call, FusedModule
from fusedformer.models.layout import Parts
from fusedformer.nn import blocks
from fusedformer.nn.inspection import is_tokenwise, output_collector
from fusedformer.nn.packing import Packing


class Sublayers(NamedTuple):
    """A layer's parts at one call, and why that call is left to transformers, if it is."""

    attention: Parts
    cross_attention: Parts | None
    feed_forward: Parts
    obstacle: str | None

    def modules(self) -> list[Any]:
        """What the fused forward either replaces by a kernel or calls."""
        return [
            part
            for parts in (self.attention, self.cross_attention or {}, self.feed_forward)
            for name, part in parts.items()
            if name != "module" and callable(part)
        ]

    def take_packed_tokens(self) -> bool:
        return self.obstacle is None and all(map(is_tokenwise, self.modules()))


@dataclass
class Plan:
    """What a stack wants of its layers in one call."""

    packing: Packing | None = None
    # Tokens pass between layers packed, as (tokens, 1, width). Otherwise each layer packs its own.
    stays_packed: bool = False
    # Attention runs on packed tokens too, and no mask is read.
    packs_attention: bool = False
    relative_bias: Tensor | None = None
    # Where layers return zeros.
    dropped: Tensor | None = None
    # The last layer, if nothing reads more of its output than each sample's first token.
    pooled_layer: Any = None
    # Each layer's parts, if the stack has found that all of them take packed tokens.
    checked: dict[nn.Module, Sublayers] = field(default_factory=dict)
    runs_own_code: bool = False
    # A mode saw the call, so every part of the layer ran its own code too.
    is_watched: bool = False


_NO_PLAN = Plan()


def requests(config: Any, call: Call, output: str) -> bool:
    """Whether a call returns this optional output."""
    # Not every model tells its layers what transformers' hooks are collecting from them.
    collector = output_collector()
    collected = collector.global_var if torch.compiler.is_compiling() else collector.get()
    if collected is not None and output in collected:
        return True
    name = f"output_{output}"
    value = call[name] if name in call else getattr(config, name, None)
    return value is not None and value is not False  # an index of 0 selects a hidden state


class FusedLayer(FusedModule):
    _description: Layer
    _methods = ("forward", "feed_forward_chunk")

    def forward(self, *args: Any, fusedformer_plan: Plan | None = None, **kwargs: Any) -> Any:
        plan = fusedformer_plan or _NO_PLAN
        if plan.runs_own_code or (not plan.checked and self.replaced_code()):
            return self._run_own_code(plan, args, kwargs)
        call = self._by_name(args, kwargs)
        found = plan.checked[self] if plan.checked else self._read(call)
        if found.obstacle is not None:
            return self._run_own_code(plan, args, kwargs)

        x, packing, pools = call["hidden_states"], plan.packing, self is plan.pooled_layer
        if plan.stays_packed:
            x = self._run(x.transpose(0, 1), found, call, plan, packing).transpose(0, 1)
        elif (
            packing is not None
            and (plan.checked or found.take_packed_tokens())
            and (plan.packs_attention or not pools)
        ):
            x = self._run(packing.pack(x), found, call, plan, packing)
            x = x.transpose(0, 1) if pools else packing.unpack(x)
        else:
            x = self._run(x, found, call, plan, None)
            x = x if plan.dropped is None else x.masked_fill(plan.dropped, 0)
        others = self._description.also_returns
        return x if others is None else (x, *(call.get(name) for name in others))

    def _run_own_code(self, plan: Plan, args: tuple[Any, ...], kwargs: Call) -> Any:
        if plan.is_watched:
            with torch.overrides.BaseTorchFunctionMode():
                out = super().forward(*args, **kwargs)
        else:
            out = super().forward(*args, **kwargs)
        if plan.dropped is None:
            return out
        if isinstance(out, tuple):
            return out[0].masked_fill(plan.dropped, 0), *out[1:]
        return out.masked_fill(plan.dropped, 0)

    def feed_forward_chunk(self, x: Tensor) -> Tensor:
        """BERT's own forward calls this, so a layer that is left to it is still half fused."""
        parts, obstacle = self._description.feed_forward.read(self, self.family.module)
        if obstacle is not None or self.replaced_code(("feed_forward_chunk",)):
            return super().feed_forward_chunk(x)  # type: ignore[misc]
        return blocks.add_norm(self._feed_forward(x, parts), x, parts["dropout"], parts["norm"])

    def sublayers(self, call: Call) -> Sublayers:
        found = self._read(call)
        return found._replace(obstacle=code) if (code := self.replaced_code()) else found

    def _read(self, call: Call) -> Sublayers:
        description, source = self._description, self.family.module
        own, obstacle = description.attention.read(self, source)
        feed_forward, other = description.feed_forward.read(self, source)
        cross, obstacle = None, obstacle or other
        if description.cross_attention and call.get("encoder_hidden_states") is not None:
            cross, other = description.cross_attention.read(self, source)
            obstacle = obstacle or other
        if call.get("position_bias") is not None and "position_bias" not in self._positional:
            obstacle = "position_bias is given"
        obstacle = obstacle or _attention_obstacle(own, call, cross is not None)
        if feed_forward.get("chunk_size") and obstacle is None:
            parts = (x for x in feed_forward.values() if callable(x))
            obstacle = None if all(map(is_tokenwise, parts)) else "its feed-forward is chunked"
        return Sublayers(own, cross, feed_forward, obstacle)

    def _run(
        self, x: Tensor, found: Sublayers, call: Call, plan: Plan, packing: Packing | None
    ) -> Tensor:
        """`x` is (1, tokens, width) with `packing`."""
        description, own = self._description, found.attention
        varlen, table = packing if plan.packs_attention else None, plan.relative_bias
        if varlen is not None and "bias_table" in own:
            if own["bias_table"] is not None and call.get("position_bias") is None:
                call["position_bias"] = attention.relative_table(own, varlen.max_q)
            table = call.get("position_bias")

        source = None
        if self is plan.pooled_layer:
            norm = own["norm"]
            source = blocks.add_norm(x, None, None, norm) if description.norm_first else x
            if varlen is None:
                x = x[:, :1]
            else:
                table = None if table is None else table[:, varlen.max_q - 1 :]
                x, varlen = varlen.first_queries(x)
        elif varlen is packing and found.cross_attention is None:
            out = self._in_one_call(x, found, call, varlen, table)
            if out is not None:
                return self._clamped(out)

        padded = attention.PaddedAttention(call, packing, description.finite_mask)

        def attend(x: Tensor) -> Tensor:
            keys = x if source is None else source
            if varlen is None:
                return padded.to_self(x, keys, own)
            return attention.attend_packed(x, keys, own, varlen, table)

        cross, last = found.cross_attention, found.feed_forward
        samples = len(x) if packing is None else packing.padded_shape[0]
        feed_forward = partial(self._feed_forward_in_chunks, parts=last, samples=samples)
        steps = [self._step(attend, own), self._step(feed_forward, last)]
        if cross is not None:
            steps.insert(1, self._step(lambda x: padded.to_memory(x, cross), cross))
        if description.clamps_sublayers and x.dtype == torch.float16:
            for step in steps[:-1]:
                x = self._clamped(blocks.add_sublayers(x, [step], description.norm_first))
            steps = steps[-1:]
        return self._clamped(blocks.add_sublayers(x, steps, description.norm_first))

    def _in_one_call(
        self, x: Tensor, found: Sublayers, call: Call, varlen: Packing | None, table: Tensor | None
    ) -> Tensor | None:
        own, last = found.attention, found.feed_forward
        if (
            "bias_table" in own
            or (last.get("chunk_size") and not x.is_cpu)  # a CPU's kernel has its own tiles
            or attention.cache_of(call) is not None
            or attention.dropout_rate(own)
        ):
            return None
        names = ("stacked", "output") if "stacked" in own else ("query", "key", "value", "output")
        parameters = blocks.linear_parameters(*(own[name] for name in names))
        if parameters is None:
            return None
        if "stacked" in own:
            parameters[2:2] = [None] * 4
        mask, bias, is_causal = call.get("attention_mask"), call.get("position_bias"), False
        if varlen is not None:
            mask = varlen
        elif bias is None:
            is_causal = mask is None and attention.implies_causal_mask(own["module"])
        elif mask is None:
            mask = bias
        else:
            return None
        tail = blocks.LayerTail(
            self._dropout(own.get("dropout")),
            own["norm"],
            last["expand"],
            last["activation"],
            self._dropout(last.get("hidden_dropout")),
            last["contract"],
            self._dropout(last["dropout"]),
            last["norm"],
        )
        size, norm_first = own["head_size"], self._description.norm_first
        scale = own.get("scale", size**-0.5)
        return blocks.whole_layer(
            x, parameters, tail, mask, size, scale, is_causal, norm_first, table
        )

    def _step(self, function: Any, parts: Parts) -> blocks.Sublayer:
        return function, self._dropout(parts.get("dropout")), parts["norm"]

    def _feed_forward_in_chunks(self, x: Tensor, parts: Parts, samples: int) -> Tensor:
        """`chunk_size_feed_forward` limits how many tokens' hidden values exist at a time."""
        tokens = (parts.get("chunk_size") or 0) * samples
        if tokens <= 0:
            return self._feed_forward(x, parts)
        chunks = x.reshape(1, -1, x.shape[-1]).split(tokens, 1)
        return torch.cat([self._feed_forward(chunk, parts) for chunk in chunks], 1).view(x.shape)

    def _feed_forward(self, x: Tensor, parts: Parts) -> Tensor:
        dropout = self._dropout(parts.get("hidden_dropout"))
        return blocks.feed_forward(
            x,
            parts["expand"],
            parts["activation"],
            dropout,
            parts["contract"],
            parts.get("up"),
            self._description.casts_hidden,
        )

    def _dropout(self, dropout: Any) -> Any:
        """A probability applies only in training. A module knows that by itself."""
        return dropout if self.training or callable(dropout) else None

    def _clamped(self, x: Tensor) -> Tensor:
        clamp = self._description.clamp
        return clamp(x) if clamp is not None and x.dtype == torch.float16 else x


def _attention_obstacle(parts: Parts, call: Call, has_memory: bool) -> str | None:
    module, dropout = parts["module"], parts["weights_dropout"]
    config = vars(module).get("config")
    if config is not None and config._attn_implementation not in ("sdpa", "eager"):
        return f"its attention is {config._attn_implementation!r}"
    if requests(config, call, "attentions"):
        return "attention weights are returned"
    if isinstance(dropout, nn.Module) and blocks.dropout_rate(dropout) is None:
        return "the dropout of its attention weights has a hook or an unknown class"
    is_causal = call.get("is_causal", None if config is None else vars(config).get("is_causal"))
    if is_causal not in (None, attention.is_decoder(module)):
        return f"is_causal is set to {is_causal}"
    if call.get("softcap") is not None:
        return "softcap is given"
    if (cache := attention.cache_of(call)) is None:
        return None
    if not attention.is_decoder(module):
        return "an encoder layer is given a cache"
    return attention.cache_obstacle(cache, has_memory)
