"""Tells a design that is meant from a plain layer with a fault in it."""

from collections.abc import Mapping
from typing import Any

# What a fault or a habit can give a plain layer. There it is left to the review to name.
_DEPARTURES = ("norm", "biases", "norm_gain", "parallel", "branch_norm")
# All else that a plain layer, stack or model can have.
_PLAIN = {
    *("layer", "d_model", "nhead", "dim_feedforward", "activation", "layer_norm_eps", "norm_first", "bias"),
    *("num_layers", "num_decoder_layers", "final_norm", "vocab_size", "context", "tie_weights", "positions"),
    *("scale_embeddings", "type_vocab_size", "position_offset", "skip_padding", "embed_norm"),
}


def is_another(config: Mapping[str, Any]) -> bool:
    """Whether what was seen has structure that no fault produces."""
    return (
        bool(config.keys() - _PLAIN - set(_DEPARTURES))
        or config["layer"] == "attention"
        or config["activation"] not in ("relu", "gelu", "gelu_tanh")
        or config.get("branch_norm") == "sandwich"
    )


def plain(config: Mapping[str, Any]) -> dict[str, Any]:
    """The nearest configuration of torch.nn's."""
    nearest = {key: value for key, value in config.items() if key not in _DEPARTURES}
    if config.get("branch_norm"):
        nearest["norm_first"] = False
    return {**nearest, "activation": "gelu"} if config["activation"] == "gelu_tanh" else nearest
