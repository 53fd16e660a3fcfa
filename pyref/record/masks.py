"""Draws attention masks of every kind that PyTorch takes."""

import math

import torch
from torch import Tensor

from . import Tensors
from .measure import Random
from .modules import causal_mask

_EMPTYING = ("left-padding", "all-padding", "empty-row", "empty-row-float")


def empties_a_row(masks: tuple[str, ...]) -> bool:
    """Whether some query is left with no key. Left padding is only ever used beside a causal mask."""
    return any(mask.split(":")[1] in _EMPTYING for mask in masks)


def draw(mask: str, random: Random, batch: int, heads: int, queries: int, keys: int) -> Tensors:
    """Returns one argument of forward. mask is "site:kind", and the site is src, tgt or memory.

    A kind that ends in -float is added to the scores: -inf where it hides and, unless it is causal,
    random numbers elsewhere. "finite" hides nothing, as in ALiBi.
    """
    site, kind = mask.split(":")
    pattern = kind.removesuffix("-float")
    if pattern == "finite":
        return {f"{site}_mask": 2 * random.normal(queries, keys)}
    hidden = _hidden(pattern, random, batch, heads, queries, keys)
    name = f"{site}_key_padding_mask" if "padding" in pattern else f"{site}_mask"
    if pattern == kind:
        return {name: hidden}
    offsets = random.normal(*hidden.shape) if pattern != "causal" else torch.zeros(hidden.shape)
    return {name: offsets.masked_fill(hidden, -math.inf)}


def _hidden(pattern: str, random: Random, batch: int, heads: int, queries: int, keys: int) -> Tensor:
    key = torch.arange(keys)
    example = torch.arange(batch)[:, None]
    if pattern == "causal":
        return causal_mask(queries)
    if pattern == "padding":  # each example has its own length
        return key >= (keys - 1 - example * max(keys // 4, 1)).clamp(min=1)
    if pattern == "left-padding":
        return key < 2 * example
    if pattern == "all-padding":
        return (key >= keys - 1) | (example == batch - 1)

    shape = {"random": (queries, keys), "empty-row": (queries, keys), "heads": (batch * heads, queries, keys)}
    hidden = random.uniform(*shape[pattern]) < 0.4
    # Every row keeps a key from the front, where padding never reaches, and one key is surely hidden.
    hidden &= key != random.below(min(keys, 2), *hidden.shape[:-1], 1)
    hidden[..., 0, -2] = True
    if pattern == "empty-row":
        hidden[1] = True
    return hidden
