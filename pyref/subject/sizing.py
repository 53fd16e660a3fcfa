"""Chooses the sizes that a class is built at, and the other values that it must be given."""

from collections.abc import Mapping
from typing import Any

from pyref.base import vocabulary

# Small, so that a review is quick; all different, so that no two axes can be taken for each other.
SMALL = {"d_model": 24, "nhead": 6, "dim_feedforward": 52}
_LARGER = {"d_model": 128, "nhead": 8, "dim_feedforward": 208}
USUAL = {"d_model": 768, "nhead": 12, "dim_feedforward": 3072}
MODEL = {"num_layers": 2, "vocab_size": 37, "context": 160}


# For arguments that have no default and that --set does not give.
FALLBACKS = {
    "activation": "gelu",
    "batch_first": True,
    "bias": True,
    "causal": False,
    "drop_path": 0.0,
    "experts_per_token": 2,
    "final_norm": True,
    "layer_index": 0,
    "layer_norm_eps": 1e-5,
    "norm_first": True,
    "num_experts": 4,
    "ratio": 4,
    "rope_base": 10000.0,
    "tie_weights": False,
}


def candidates(namespace: Mapping[str, Any]) -> list[dict[str, int]]:
    """The sizes to try, which include those that the file has as constants."""
    constants: dict[Any, int] = {
        meaning: value
        for key, value in namespace.items()
        if type(value) is int and (meaning := vocabulary.meaning(key, namespace)) in SMALL and len(key) > 1
    }
    found = [SMALL, _LARGER]
    if constants:  # other constants may be derived from these, so they come first if they are small enough
        found.insert(constants.get("d_model", 0) > _LARGER["d_model"], {**SMALL, **constants})
    return found


def derived(sizes: Mapping[str, Any]) -> dict[str, int]:
    width = sizes["d_model"] // sizes["nhead"]
    return {"head_dim": width, "rope_width": width // 2, "num_kv_heads": sizes["nhead"]}


def fitted(base: Mapping[Any, int], settings: Mapping[str, Any]) -> dict[str, Any]:
    sizes = {**MODEL, **base, **settings}
    is_unfit = sizes["d_model"] % sizes["nhead"] or sizes["d_model"] < 4 * sizes["nhead"]
    if "d_model" not in settings and is_unfit and "nhead" in settings:
        sizes["d_model"] = 4 * sizes["nhead"]
    if "nhead" not in settings:
        groups = settings.get("num_kv_heads", 1)
        fitting = [n for n in (sizes["nhead"], 4, 8, 12, 2, 3, 5) if sizes["d_model"] % n == 0 == n % groups]
        sizes["nhead"] = fitting[0] if fitting else groups
    if "context" not in settings:
        sizes["context"] = max(sizes["context"], settings.get("seq", 0))
    return {**derived(sizes), **sizes}


def by_layer(values: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """The lists that have an entry for each layer, cut to the layers that are built."""
    counts = (value for name, value in values.items() if vocabulary.meaning(name, values) == "num_layers")
    built, own = next((count for count in counts if type(count) is int), None), defaults.get("num_layers")
    if built is None or built == own:
        return {}
    lists = {name: value for name, value in values.items() if isinstance(value, (list, tuple))}
    return {name: (value * built)[:built] for name, value in lists.items() if len(value) == own}
