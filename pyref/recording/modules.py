"""Builds the module that a config.json describes, from torch.nn's own classes wherever it has them."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from . import Config, Tensors, variants


def build(config: Config, weights: Tensors | None = None) -> nn.Module:
    """Returns the module in the config's dtype and mode. Without weights it is at default init."""
    module: nn.Module = _BUILDERS[config["layer"]](config).to(getattr(torch, config.get("dtype", "float32")))
    if weights is not None:
        module.load_state_dict(weights, strict=True)
    return module.train(config["training"])


def _layer(config: Config, decoder: bool) -> Any:
    if variants.needed(config):
        return (variants.DecoderLayer if decoder else variants.EncoderLayer)(config)
    activation = config["activation"]
    if activation == "gelu_tanh":
        # Not an nn.GELU module, which the fused path reads as erf GELU and a deep copy as ReLU.
        activation = functools.partial(functional.gelu, approximate="tanh")
    keys = ("d_model", "nhead", "dim_feedforward", "dropout", "layer_norm_eps", "batch_first", "norm_first")
    arguments = {key: config[key] for key in keys}
    if not config["bias"]:
        arguments["bias"] = False  # unknown before PyTorch 2.1
    kind = nn.TransformerDecoderLayer if decoder else nn.TransformerEncoderLayer
    return kind(activation=activation, **arguments)


def _final_norm(config: Config) -> nn.Module | None:
    return variants.norm(config) if config.get("final_norm") else None


def _encoder_stack(config: Config) -> nn.Module:
    return nn.TransformerEncoder(_layer(config, False), config["num_layers"], _final_norm(config))


def _decoder_stack(config: Config) -> nn.Module:
    depth = config.get("num_decoder_layers") or config["num_layers"]
    return nn.TransformerDecoder(_layer(config, True), depth, _final_norm(config))


def _transformer(config: Config) -> nn.Module:
    return nn.Transformer(
        config["d_model"],
        config["nhead"],
        batch_first=config["batch_first"],
        custom_encoder=_encoder_stack(config),
        custom_decoder=_decoder_stack(config),
    )


class TokenModel(nn.Module):
    """Embeddings and encoder layers: GPT when causal and given a head, BERT otherwise."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        width = config["d_model"]
        self.embed_tokens = nn.Embedding(config["vocab_size"], width)
        if config.get("positions", "learned") == "learned":
            self.embed_positions = nn.Embedding(config["context"], width)
        if config["layer"] == "bert":
            self.embed_types = nn.Embedding(config["type_vocab_size"], width)
            self.embed_norm = variants.norm(config)
        self.embed = variants.Stage()
        self.layers = nn.ModuleList(_layer(config, False) for _ in range(config["num_layers"]))
        self.norm = _final_norm(config)
        if config["layer"] == "gpt" and not config.get("tie_weights"):
            self.head = nn.Linear(width, config["vocab_size"], bias=False)

    def forward(
        self,
        input_ids: Tensor,
        token_type_ids: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
    ) -> Tensor:
        is_gpt = self.config["layer"] == "gpt"
        length = input_ids.shape[1]
        x: Tensor = self.embed_tokens(input_ids)
        if self.config.get("scale_embeddings"):
            x = x * math.sqrt(x.shape[-1])
        if self.config.get("positions") == "sinusoidal":
            x = x + sinusoids(length, x.shape[-1]).to(x)
        elif self.config.get("positions") != "none":
            x = x + self.embed_positions.weight[:length]
        if not is_gpt:
            types = torch.zeros_like(input_ids) if token_type_ids is None else token_type_ids
            x = self.embed_norm(x + self.embed_types(types))
        x = self.embed(x)

        future = causal_mask(length).to(x.device) if is_gpt else None
        for layer in self.layers:
            x = layer(x, src_mask=future, src_key_padding_mask=src_key_padding_mask)
        if self.norm is not None:
            x = self.norm(x)
        if not is_gpt:
            return x
        return functional.linear(
            x, (self.embed_tokens if self.config.get("tie_weights") else self.head).weight
        )


def causal_mask(length: int) -> Tensor:
    """True above the diagonal: a query may not see later keys."""
    return torch.ones(length, length, dtype=torch.bool).triu(1)


def sinusoids(length: int, width: int) -> Tensor:
    """The original translation model's positions, in float64: sines at even features, cosines at odd ones."""
    feature = torch.arange(width, dtype=torch.float64)
    angle = torch.arange(length, dtype=torch.float64)[:, None] / 10000 ** ((feature - feature % 2) / width)
    return torch.where(feature % 2 == 0, angle.sin(), angle.cos())


_BUILDERS: dict[str, Any] = {
    "encoder": functools.partial(_layer, decoder=False),
    "decoder": functools.partial(_layer, decoder=True),
    "encoder_stack": _encoder_stack,
    "decoder_stack": _decoder_stack,
    "transformer": _transformer,
    "gpt": TokenModel,
    "bert": TokenModel,
}
