"""Any configuration as lean PyTorch: one product for q, k and v, flash attention, and a cache made once."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional

from recording.modules import causal_mask, sinusoids

from . import Config
from .wiring import Keys, Wiring


class Functional(Wiring):
    """Serves one set of inputs, whose masks and position tables are made ahead of any call."""

    def __init__(self, config: Config, weights: dict[str, Tensor], inputs: dict[str, Tensor]) -> None:
        super().__init__(config, weights)
        self.dropout = 0.0
        self.start = 0  # the position of the first token that a call is given
        self.cache: dict[str, Tensor] | None = None
        dtype = getattr(torch, config["dtype"])
        sequence = next(inputs[name] for name in ("input_ids", "tgt", "src") if name in inputs)
        length = sequence.shape[1 if config["batch_first"] else 0]
        self.capacity = length + config.get("generate", 0)

        self.masks: dict[tuple[str, bool], Tensor] = {}
        for name in [name for name in inputs if name.endswith("padding_mask")]:
            padding = inputs[name][:, None, None, :]
            self.masks[name, False] = additive(padding, dtype)
            if config["causal"]:
                self.masks[name, True] = additive(padding | causal_mask(length), dtype)
        self.positions = weights.get("embed_positions.weight")
        if config.get("positions") == "sinusoidal":
            self.positions = sinusoids(self.capacity, config["d_model"]).to(dtype)
        if "rope" in config:
            exponents = torch.arange(0, self.head_width, 2, dtype=torch.float64) / self.head_width
            angles = torch.arange(self.capacity)[:, None] / config.get("rope_base", 10000.0) ** exponents
            self.cos, self.sin = angles.cos().to(dtype), angles.sin().to(dtype)

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        output: Tensor = self.head(self.body(inputs))
        return output

    def generate(self, inputs: dict[str, Tensor]) -> Tensor:
        """Greedy decoding. Only the last position goes through the head."""
        ids, tokens = inputs["input_ids"], []
        self.cache, self.start = self.cache or {}, 0
        for _ in range(self.config["generate"]):
            x = self.body({"input_ids": ids})
            self.start += ids.shape[1]
            ids = self.head(x[:, -1]).argmax(-1, keepdim=True)
            tokens.append(ids)
        return torch.cat(tokens, 1)

    def linear(self, x: Tensor, prefix: str) -> Tensor:
        return functional.linear(x, self.weights[prefix + "weight"], self.weights.get(prefix + "bias"))

    def norm(self, x: Tensor, prefix: str) -> Tensor:
        gain, eps = self.weights[prefix + "weight"], self.config["layer_norm_eps"]
        if self.config.get("norm") == "rms":
            return functional.rms_norm(x, gain.shape, gain, eps)
        return functional.layer_norm(x, gain.shape, gain, self.weights.get(prefix + "bias"), eps)

    def hidden(self, x: Tensor, prefix: str) -> Tensor:
        y, activation = self.linear(x, prefix + "linear1."), self.config["activation"]
        if activation == "swiglu":
            y = functional.silu(self.linear(x, prefix + "linear_gate.")) * y
        elif activation == "relu":
            y = y.relu_()
        else:
            y = functional.gelu(y, approximate="tanh" if activation == "gelu_tanh" else "none")
        return self.dropped(y)

    def context(self, x: Tensor, prefix: str, keys: Keys) -> Tensor:
        widths = self.projection_widths()
        if keys.memory is None:
            parts = self.linear(x, prefix + "in_proj_").split(widths, -1)  # type: ignore[no-untyped-call]
        else:
            parts = (
                self.rows(x, prefix, slice(widths[0])),
                *self.rows(keys.memory, prefix, slice(widths[0], None)).chunk(2, -1),
            )
        q, k, v = (part.view(*part.shape[:2], -1, self.head_width).transpose(1, 2) for part in parts)
        if "rope" in self.config and keys.memory is None:
            q, k = self.rotated(q), self.rotated(k)
        if self.cache is not None:
            k, v = self.remembered(self.cache, prefix + "k", k), self.remembered(self.cache, prefix + "v", v)
        mask = self.masks.get((keys.padding, keys.causal))
        causal = keys.causal and mask is None and self.start == 0  # after the prompt, one query sees all
        grouped = {"enable_gqa": True} if self.kv_heads != self.heads else {}
        y = functional.scaled_dot_product_attention(q, k, v, mask, self.dropout, causal, **grouped)
        return y.transpose(1, 2).flatten(2)

    def rows(self, x: Tensor, prefix: str, rows: slice) -> Tensor:
        bias = self.weights.get(prefix + "in_proj_bias")
        weight = self.weights[prefix + "in_proj_weight"][rows]
        return functional.linear(x, weight, None if bias is None else bias[rows])

    def rotated(self, x: Tensor) -> Tensor:
        cos, sin = (table[self.start : self.start + x.shape[2]] for table in (self.cos, self.sin))
        if self.config["rope"] == "halves":
            a, b = x.chunk(2, -1)
            return torch.cat((a * cos - b * sin, b * cos + a * sin), -1)
        a, b = x[..., 0::2], x[..., 1::2]
        return torch.stack((a * cos - b * sin, b * cos + a * sin), -1).flatten(-2)

    def remembered(self, cache: dict[str, Tensor], name: str, new: Tensor) -> Tensor:
        if name not in cache:
            cache[name] = new.new_empty(*new.shape[:2], self.capacity, self.head_width)
        end = self.start + new.shape[2]
        cache[name][:, :, self.start : end] = new
        return cache[name][:, :, :end]

    def mixture(self, x: Tensor, prefix: str) -> Tensor:
        """Each expert sees only its own tokens."""
        tokens = x.flatten(0, 1)
        logits, chosen = self.linear(tokens, prefix + "router.").topk(self.config["experts_per_token"])
        shares, total = logits.softmax(-1), torch.zeros_like(tokens)
        for expert in sorted(set(chosen.flatten().tolist())):
            rows, ranks = torch.where(chosen == expert)
            answer = self.feed_forward(tokens[rows], f"{prefix}experts.{expert}.")
            total.index_add_(0, rows, answer * shares[rows, ranks, None])
        return total.view(x.shape)

    def join(self, x: Tensor, branch: Tensor, scale: str) -> Tensor:
        return x + self.dropped(branch * self.weights[scale] if scale in self.weights else branch)

    def dropped(self, x: Tensor) -> Tensor:
        return functional.dropout(x, self.dropout) if self.dropout else x

    def embed(self, ids: Tensor) -> Tensor:
        x = functional.embedding(ids, self.weights["embed_tokens.weight"])
        if self.config.get("scale_embeddings"):
            x = x * math.sqrt(x.shape[-1])
        if self.positions is not None:
            x = x + self.positions[self.start : self.start + ids.shape[1]]
        types = self.weights.get("embed_types.weight")
        return x if types is None else x + types[0]

    def swap_batch_and_length(self, x: Tensor) -> Tensor:
        return x.transpose(0, 1)


def additive(hide: Tensor, dtype: torch.dtype) -> Tensor:
    """The float form of a bool mask, which PyTorch would otherwise make on every call."""
    return torch.zeros(hide.shape, dtype=dtype).masked_fill(hide, -math.inf)
