"""How the parts of any configuration connect, for an engine to fill in with its fastest operations."""

from __future__ import annotations

import abc
from typing import Any, NamedTuple

from . import Arrays, Config


class Keys(NamedTuple):
    """What one attention may see."""

    padding: str  # the name of its key padding mask, which the inputs may lack
    causal: bool = False
    memory: Any = None  # None in self-attention


class Wiring(abc.ABC):
    """Values are whatever the engine's are, always shaped (batch, length, width)."""

    def __init__(self, config: Config, weights: Arrays) -> None:
        self.config, self.weights = config, weights
        self.heads: int = config["nhead"]
        self.kv_heads: int = config.get("num_kv_heads") or self.heads
        self.head_width: int = config.get("head_dim", config["d_model"] // self.heads)

    @abc.abstractmethod
    def linear(self, x: Any, prefix: str) -> Any: ...

    @abc.abstractmethod
    def norm(self, x: Any, prefix: str) -> Any: ...

    @abc.abstractmethod
    def hidden(self, x: Any, prefix: str) -> Any:
        """The feed-forward network up to its last product."""

    @abc.abstractmethod
    def context(self, x: Any, prefix: str, keys: Keys) -> Any:
        """Attention up to its last product."""

    @abc.abstractmethod
    def mixture(self, x: Any, prefix: str) -> Any: ...

    @abc.abstractmethod
    def join(self, x: Any, branch: Any, scale: str) -> Any:
        """The residual sum. scale names the branch's learned factor, which the weights may lack."""

    @abc.abstractmethod
    def embed(self, ids: Any) -> Any: ...

    @abc.abstractmethod
    def swap_batch_and_length(self, x: Any) -> Any: ...

    def body(self, inputs: dict[str, Any]) -> Any:
        """Runs all but a GPT's head."""
        layer, causal = self.config["layer"], self.config["causal"]
        source = Keys("src_key_padding_mask", causal and layer != "transformer")
        if layer in ("gpt", "bert"):
            x = self.embed(inputs["input_ids"])
            return self.blocks(self.norm(x, "embed_norm.") if layer == "bert" else x, "", source)
        if layer.startswith("encoder"):
            return self.turned(self.blocks(self.turned(inputs["src"]), "", source))
        if layer == "transformer":
            prefix, memory = "decoder.", self.blocks(self.turned(inputs["src"]), "encoder.", source)
        else:
            prefix, memory = "", self.turned(inputs["memory"])
        own, cross = Keys("tgt_key_padding_mask", causal), Keys("memory_key_padding_mask", memory=memory)
        return self.turned(self.blocks(self.turned(inputs["tgt"]), prefix, own, cross))

    def head(self, x: Any) -> Any:
        if self.config["layer"] != "gpt":
            return x
        return self.linear(x, "embed_tokens." if self.config.get("tie_weights") else "head.")

    def turned(self, x: Any) -> Any:
        return x if self.config["batch_first"] else self.swap_batch_and_length(x)

    def blocks(self, x: Any, prefix: str, *attentions: Keys) -> Any:
        """One layer, or a stack of them."""
        if "num_layers" not in self.config:
            return self.block(x, prefix, attentions)
        depth = self.config["num_layers"]
        if prefix == "decoder.":
            depth = self.config.get("num_decoder_layers") or depth
        for index in range(depth):
            x = self.block(x, f"{prefix}layers.{index}.", attentions)
        return self.norm(x, prefix + "norm.") if self.config["final_norm"] else x

    def block(self, x: Any, prefix: str, attentions: tuple[Keys, ...]) -> Any:
        norm_first = self.config["norm_first"]
        for site, keys in enumerate((*attentions, None), 1):
            norm = f"{prefix}norm{site}."
            y = self.norm(x, norm) if norm_first else x
            if keys is not None:
                module = prefix + ("self_attn." if keys.memory is None else "multihead_attn.")
                y = self.linear(self.context(y, module, keys), module + "out_proj.")
            elif "num_experts" in self.config:
                y = self.mixture(y, prefix)
            else:
                y = self.feed_forward(y, prefix)
            x = self.join(x, y, f"{prefix}scale{site}.weight")
            x = x if norm_first else self.norm(x, norm)
        return x

    def feed_forward(self, x: Any, prefix: str) -> Any:
        return self.linear(self.hidden(x, prefix), prefix + "linear2.")

    def projection_widths(self) -> list[int]:
        """The rows of in_proj_weight that make q, k and v."""
        return [heads * self.head_width for heads in (self.heads, self.kv_heads, self.kv_heads)]
