"""The transformers library's own model for a configuration, where one of its families computes the same."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from pyref.record import Recipe, Tensors, borrowed, hub

from . import Config


class Published(nn.Module):
    """Is called as the recorder's TokenModel is."""

    def __init__(self, recipe: Recipe, config: Config, weights: Tensors) -> None:
        super().__init__()
        self.steps, dtype = config.get("generate", 0), getattr(torch, config["dtype"])
        self.weights = [w for w in recipe["weights"] if w["path"] in weights]  # a tied head is not
        settings = borrowed.library().AutoConfig.for_model(**recipe["settings"])
        with borrowed.precision(dtype):
            self.model = hub.auto_class(recipe).from_config(settings, dtype=dtype)
        self.model.pooler = None  # BERT's, which is no part of the case
        state = self._by_recipe({name: parameter.data for name, parameter in self.named_parameters()})
        for weight in self.weights:
            pieces = hub.pieces(state, weight["shape"], weight["places"])
            for piece, rows in zip(pieces, torch.split(weights[weight["path"]], [len(p) for p in pieces])):
                piece.copy_(rows)

    def _by_recipe(self, values: Tensors) -> Tensors:
        """Renames a value for each parameter as a recipe does: from the base model."""
        base = f"{self.model.base_model_prefix}."
        return {name.removeprefix("model.").removeprefix(base): value for name, value in values.items()}

    def under_our_names(self, gradients: Tensors) -> Tensors:
        return hub.under_our_names(self._by_recipe(gradients), self.weights)

    def forward(self, input_ids: Tensor, src_key_padding_mask: Tensor | None = None) -> Any:
        if self.steps:
            return self._generate(input_ids)
        mask = None if src_key_padding_mask is None else ~src_key_padding_mask
        return self.model(input_ids, attention_mask=mask, use_cache=False)[0]

    def _generate(self, ids: Tensor) -> Tensor:
        """Greedy decoding, without what the library's generate spends on each step."""
        cache, tokens = None, [ids]
        for _ in range(self.steps):
            step = self.model(tokens[-1], past_key_values=cache, use_cache=True, logits_to_keep=1)
            cache = step.past_key_values
            tokens.append(step.logits.argmax(-1))
        return torch.cat(tokens[1:], 1)
