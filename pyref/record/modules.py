"""Builds the module that a config.json describes, from torch.nn's own classes wherever it has them."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from . import Config, Tensors, borrowed, variants


def build(config: Config, weights: Tensors | None = None) -> nn.Module:
    """Returns the module in the config's dtype and mode. Without weights it is at default init."""
    module: nn.Module = _BUILDERS[config["layer"]](config).to(getattr(torch, config.get("dtype", "float32")))
    if weights is not None:
        module.load_state_dict(weights, strict=True)
    return module.train(config["training"])


def _layer(config: Config, decoder: bool) -> Any:
    if config["layer"] == "attention":
        return variants.AttentionOnly(config)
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


def _alone(config: Config) -> nn.Module:
    layer: nn.Module = _layer(config, config["layer"] == "decoder")
    variants.arrange(layer, [layer], config)
    return layer


def _encoder_stack(config: Config) -> nn.Module:
    stack = nn.TransformerEncoder(_layer(config, False), config["num_layers"], _final_norm(config))
    variants.arrange(stack, stack.layers, config)
    return stack


def _decoder_stack(config: Config) -> nn.Module:
    depth = config.get("num_decoder_layers") or config["num_layers"]
    stack = nn.TransformerDecoder(_layer(config, True), depth, _final_norm(config))
    variants.arrange(stack, stack.layers, config, causal=config["layer"] == "seq2seq")
    return stack


def _transformer(config: Config) -> nn.Module:
    sizes: Config = {key: config[key] for key in ("d_model", "nhead", "batch_first")}
    encoder, decoder = _encoder_stack(config), _decoder_stack(config)
    return nn.Transformer(custom_encoder=encoder, custom_decoder=decoder, **sizes)


class _Embedded(nn.Module):
    """What a model of tokens has around its layers."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        width = config["d_model"]
        self.embed_tokens = nn.Embedding(config["vocab_size"], width)
        if config.get("positions", "learned") == "learned":
            offset = config.get("position_offset", 0)
            pad = offset - 1 if config.get("skip_padding") else None
            self.embed_positions = nn.Embedding(offset + config["context"], width, pad)
        if config.get("type_vocab_size"):
            self.embed_types = nn.Embedding(config["type_vocab_size"], width)
        if config["layer"] == "bert" or config.get("embed_norm"):
            self.embed_norm = variants.norm(config)

    def add_head(self, config: Config) -> None:
        self.head = nn.Linear(config["d_model"], config["vocab_size"], variants.has_bias(config, "head"))
        if config.get("tie_weights"):
            del self.head.weight

    def embedded(self, ids: Tensor, types: Tensor | None = None) -> Tensor:
        length, offset = ids.shape[1], self.config.get("position_offset", 0)
        x: Tensor = self.embed_tokens(ids)
        if self.config.get("scale_embeddings"):
            x = x * math.sqrt(x.shape[-1])
        if self.config.get("positions") == "sinusoidal":
            x = x + sinusoids(length, x.shape[-1]).to(x)
        elif self.config.get("skip_padding"):
            x = x + self.embed_positions(borrowed.unpadded_positions(ids, offset - 1))
        elif self.config.get("positions") != "none":
            x = x + self.embed_positions.weight[offset : offset + length]
        if hasattr(self, "embed_types"):
            x = x + self.embed_types(torch.zeros_like(ids) if types is None else types)
        return self.embed_norm(x) if hasattr(self, "embed_norm") else x

    def through_head(self, x: Tensor) -> Tensor:
        x = x * self.config["head_scale"] if "head_scale" in self.config else x
        matrix = (self.embed_tokens if self.config.get("tie_weights") else self.head).weight
        return variants.capped(functional.linear(x, matrix, self.head.bias), self.config.get("logit_cap", 0))


class TokenModel(_Embedded):
    """Embeddings and encoder layers: GPT when causal and given a head, BERT otherwise."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.embed = variants.Stage()
        self.layers = nn.ModuleList(_layer(config, False) for _ in range(config["num_layers"]))
        variants.arrange(self, self.layers, config)
        self.norm = _final_norm(config)
        if config["layer"] == "gpt":
            self.add_head(config)

    def forward(self, input_ids: Tensor, token_type_ids: Tensor | None = None, **masks: Tensor) -> Tensor:
        is_gpt = self.config["layer"] == "gpt"
        x: Tensor = self.embed(self.embedded(input_ids, token_type_ids))
        future = causal_mask(input_ids.shape[1]).to(x.device) if is_gpt else None
        for layer in self.layers:
            x = layer(x, src_mask=future, **masks)
        if self.norm is not None:
            x = self.norm(x)
        return self.through_head(x) if is_gpt else x


class Seq2Seq(_Embedded):
    """One table of tokens, an encoder, a causal decoder and a head."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.encoder, self.decoder = _encoder_stack(config), _decoder_stack(config)
        self.add_head(config)

    def forward(self, input_ids: Tensor, decoder_input_ids: Tensor, **masks: Tensor) -> Tensor:
        padding = masks.pop("src_key_padding_mask", None)
        memory = self.encoder(self.embedded(input_ids), src_key_padding_mask=padding)
        future = causal_mask(decoder_input_ids.shape[1]).to(memory.device)
        return self.through_head(self.decoder(self.embedded(decoder_input_ids), memory, future, **masks))


def causal_mask(length: int) -> Tensor:
    """True above the diagonal: a query may not see later keys."""
    return torch.ones(length, length, dtype=torch.bool).triu(1)


def sinusoids(length: int, width: int) -> Tensor:
    """The original translation model's positions, in float64: sines at even features, cosines at odd ones."""
    feature = torch.arange(width, dtype=torch.float64)
    angle = torch.arange(length, dtype=torch.float64)[:, None] / 10000 ** ((feature - feature % 2) / width)
    return torch.where(feature % 2 == 0, angle.sin(), angle.cos())


_BUILDERS: dict[str, Any] = {
    "encoder": _alone,
    "decoder": _alone,
    "attention": _alone,
    "seq2seq": Seq2Seq,
    "encoder_stack": _encoder_stack,
    "decoder_stack": _decoder_stack,
    "transformer": _transformer,
    "gpt": TokenModel,
    "bert": TokenModel,
}
