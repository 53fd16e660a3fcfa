"""Reads what a class's constructor says that it is, and which of those settings it can be rebuilt with.

An argument is a claim whatever the class does with it. A config serves many classes, so one of its fields
is a claim only if the class changes with it.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any

from pyref.base import vocabulary
from pyref.base.errors import guess
from pyref.base.vocabulary import GATED, UNGATED
from pyref.lift import designs, inferring
from pyref.lift.inferring import Inference
from pyref.lift.rebuilding import rebuild
from pyref.subject.building import Claim
from pyref.subject.probing import same

OPTIONS = (
    *("norm_first", "activation", "layer_norm_eps", "bias", "batch_first"),
    *("causal", "rope_base", "final_norm", "tie_weights"),
)
# A class has these only where an argument gives them. Each has a value at which its effect is plain to see.
GIVEN: dict[str, Any] = {"window": 4, "score_cap": 0.5, "logit_cap": 0.5, "attention_scale": 0.5}
GIVEN.update(rope_fraction=0.75, experts_per_token=3, relative_distance=20, routing="plain")
SIZES = ("d_model", "nhead", "dim_feedforward")


@dataclasses.dataclass
class Claims:
    config: dict[str, Any]  # what was observed, with the claims in its place
    varies: list[str] = dataclasses.field(default_factory=list)
    # The class with the other norm order and with the other causality, where it has those.
    others: dict[str, Inference] = dataclasses.field(default_factory=dict)
    # The number of parameters at two values of an argument whose effect no case would show.
    counts: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    heads: list[dict[str, int]] = dataclasses.field(default_factory=list)  # given, and found
    fixed_feedforward: bool = False  # its width does not follow d_model
    untried: list[str] = dataclasses.field(default_factory=list)


def read(found: Inference) -> Claims:
    seen = found.config
    claims = Claims(dict(seen) if found.anatomy.is_another_design else designs.plain(seen))
    _read_tables(found, claims.config)
    for key in GIVEN:
        if key in found.recipe.claims and key not in found.settings and _applies(key, claims.config):
            _read_given(found, claims, key)
    for key in ("score_cap", "logit_cap", "attention_scale", "window"):
        if (found.recipe.is_live or key not in found.recipe.claims) and key not in found.settings:
            _read_held(found, claims, key)
    for key in OPTIONS:
        if key in found.recipe.claims and key not in found.settings and _applies(key, claims.config):
            (_read_activation if key == "activation" else _read_option)(found, claims, key)
    _read_heads(found, claims)
    _read_widths(found, claims)
    if "dropout" in found.recipe.claims and guess(rebuild, found, {"dropout": 0.0}) is not None:
        claims.varies.append("dropout")
    if (longest := found.lengths[1]) and not found.lengths[0] and "context" not in found.settings:
        longer = _try(found, {"context": longest + 1})
        if longer and longer.trial.takes(1, longest + 1):
            claims.varies.append("context")
    found.is_causal = claims.config["causal"]
    return claims


def _applies(key: str, config: dict[str, Any]) -> bool:
    needs: dict[str, bool] = {
        "activation": config["layer"] != "attention",
        "norm_first": config["layer"] != "attention",
        "bias": "biases" not in config,
        "rope_fraction": "rope" in config,
        "experts_per_token": "num_experts" in config,
        "routing": "num_experts" in config,
        "relative_distance": "relative_buckets" in config,
        "batch_first": "vocab_size" not in config,
        "causal": config["layer"] != "gpt",
        "rope_base": "rope" in config,
        "final_norm": "num_layers" in config,
        "tie_weights": config["layer"] == "gpt",
    }
    return needs.get(key, True)


def _agreed(made: list[Claim]) -> Any:
    values = {claim.value for claim in made}
    return values.pop() if len(values) == 1 else None


def _are_fields(made: list[Claim]) -> bool:
    return all(claim.is_field for claim in made)


def _another(key: str, value: Any) -> Any:
    return not value if isinstance(value, bool) else 0.25 if key == "layer_norm_eps" else 2.0 * value


def _try(found: Inference, changes: dict[str, Any]) -> Inference | None:
    """The class rebuilt, if its constructor can be given these settings and takes them."""
    other = guess(rebuild, found, changes)
    made = other.recipe.claims if other else {}
    is_taken = all(value in [claim.value for claim in made.get(key, [])] for key, value in changes.items())
    return other if is_taken else None


def _acts(found: Inference, other: Inference) -> bool:
    if other.trial.instance.shapes() != found.trial.instance.shapes():
        return True
    layout = found.trial.batch_first
    return not same(found.trial.attempt(), dataclasses.replace(other.trial, batch_first=layout).attempt())


def _read_tables(found: Inference, config: dict[str, Any]) -> None:
    """A class that cannot run without RoPE's tables claims to turn by them."""
    tables = found.trial.tables
    if tables.packing and (found.trial.needs_tables or "rope" in config):
        config.setdefault("rope", "halves")
        config["rope_base"] = tables.base
        width = found.anatomy.attentions[0].head_dim
        if tables.fraction < 1 and int(tables.fraction * width) == config.get("rope_fraction", 1) * width:
            config["rope_fraction"] = tables.fraction
    elif "rope" in found.settings:
        config.pop("rope_base", None)  # that key comes with a base of 10000, unless more is said


def _read_given(found: Inference, claims: Claims, key: str) -> None:
    made, config = found.recipe.claims[key], claims.config
    value = _agreed(made)
    if value is None or (key != "routing" and value <= 0):
        return
    if made[0].name == "scale" and not math.isclose(value, found.anatomy.attentions[0].scale):
        return  # so short a name may be about anything
    another = GIVEN[key] if value != GIVEN[key] else "" if key == "routing" else 1
    other = None if any(claim.is_fixed for claim in made) else guess(rebuild, found, {key: another})
    is_idle = other is None or not _acts(found, other)
    if is_idle and _are_fields(made) and not _is_taken(found, key, value):
        return
    if key == "logit_cap" and config["layer"] != "gpt":
        config["score_cap"] = value  # in a layer, the only logits are the scores
        return
    config[key] = value
    if other and key == "window" and value != GIVEN[key]:
        _read_window(found, other, claims)
    if other and key in ("window", "score_cap", "logit_cap") and config[key] == value:
        claims.varies.append(key)


def _read_held(found: Inference, claims: Claims, key: str) -> None:
    """A config that was made out of sight, as by a function in --new, still gives what is seen to act."""
    modules = found.trial.instance.attributes()
    kept = (item for held in modules for item in held.items() if hasattr(item[1], "__dict__"))
    configs = [vars(value) for name, value in kept if vocabulary.meaning(name, ()) == "config"]
    if found.recipe.is_live and key != "attention_scale":
        configs += modules  # its attributes are all that is left of its arguments

    def numbers(holders: list[dict[str, Any]], meaning: str) -> list[tuple[dict[str, Any], str, Any]]:
        items = [(holder, *item) for holder in holders for item in holder.items()]
        items = [item for item in items if type(item[2]) in (int, float) and item[2] > 0]
        return [item for item in items if vocabulary.meaning(item[1], ()) == meaning]

    if key == "attention_scale":
        seen = found.anatomy.attentions[0]
        given = [n for *_, n in numbers(configs, key)]
        given += [n**-0.5 for *_, n in numbers(configs, "attention_scalar")]
        if scale := next((n for n in given if math.isclose(n, seen.scale, rel_tol=1e-6)), None):
            claims.config.update({} if math.isclose(scale, seen.head_dim**-0.5) else {key: scale})
        return
    if not (fields := numbers(configs, key)) or (key == "logit_cap" and claims.config["layer"] != "gpt"):
        return
    value, before, narrow = fields[0][2], found.trial.attempt(), None
    places = [(holder, name) for holder, name, n in fields + numbers(modules, key) if n == value]
    try:
        for holder, name in places:
            holder[name] = 1 if key == "window" else 1e-3
        after = found.trial.attempt()
        if before is None or after is None or same(before, after):
            return
        if key == "window":
            for holder, name in places:
                holder[name] = GIVEN[key]
            is_another = found.anatomy.is_another_design
            narrow = inferring.match(found.recipe, found.trial, found.settings, is_another)
    finally:
        for holder, name in places:
            holder[name] = value
    claims.config[key] = value
    if narrow:
        _read_window(found, narrow, claims)


def _is_taken(found: Inference, key: str, value: Any) -> bool:
    """Whether the class copies a field out of its config, and so means to use it."""
    if key == "window" and any(mask.state == "works" for mask in found.masks):
        return False  # it may be left to the mask
    kept = (item for module in found.trial.instance.module.modules() for item in vars(module).items())
    return any(vocabulary.meaning(name, ()) == key and held == value for name, held in kept)


def _read_window(found: Inference, narrow: Inference, claims: Claims) -> None:
    """Which layers have the window and, where it reaches both ways, how it is counted."""
    config, size = claims.config, GIVEN["window"]
    reaches = [attention.reach or size for attention in narrow.anatomy.attentions]
    layers = "".join(str(int(reach < found.trial.length)) for reach in reaches)
    if "0" in layers and "1" in layers and len(layers) == config.get("num_layers"):
        config["window_layers"] = layers
    if not found.is_causal and min(reaches) == size // 2 + 1:
        config["window"] = config["window"] // 2 + 1


def _read_activation(found: Inference, claims: Claims, key: str) -> None:
    made, config = found.recipe.claims[key], claims.config
    is_gated, seen = config[key] in UNGATED, UNGATED.get(config[key], config[key])
    value = _agreed(made)
    # GELU's name is also given to its approximation.
    if value in (None, "other") or (value, seen) == ("gelu", "gelu_tanh"):
        value = seen
    if not found.anatomy.is_another_design and value == "gelu_tanh":
        value = "gelu"
    other = _try(found, {key: "gelu" if value in ("relu", "silu") else "silu" if is_gated else "relu"})
    if _are_fields(made) and not (other and _acts(found, other)):
        return
    config[key] = GATED.get(value, config[key]) if is_gated else value
    if other and (other.config[key] in UNGATED) == is_gated:
        is_approximate = found.anatomy.is_another_design and "tanh" in other.config[key]
        claims.varies += [] if is_approximate else [key]


def _read_option(found: Inference, claims: Claims, key: str) -> None:
    made, config = found.recipe.claims[key], claims.config
    if key == "rope_base" and found.trial.tables.packing:
        return  # it is about tables that the class is given
    value = _agreed(made)
    if value is None:
        value = config.get(key, made[0].value)
    other = _try(found, {key: _another(key, value)})
    # Layers that are built from a config leave causality to the mask that they are given.
    is_hint = key == "causal" and any(c.is_field for group in found.recipe.claims.values() for c in group)
    if (is_hint or _are_fields(made)) and not (other and _acts(found, other)):
        return
    if other and key == "norm_first" and _only_adds_a_norm(found, other):
        claims.untried.append(f"{made[0].name}, which adds a norm")
        return
    if key not in ("bias", "tie_weights") or value:  # some biases and not all are compared with all
        config[key] = value
    if other is None or (key == "bias" and found.anatomy.is_another_design and "biases" in other.config):
        return
    if _are_fields(made) and other.config.get("norm") != found.config.get("norm"):
        return  # a config may tell the kind of norm by which eps it has
    claims.varies.append(key)
    if key == "layer_norm_eps" and "qk_norm_eps" in other.config:
        config["qk_norm_eps"] = other.config["qk_norm_eps"]  # it does not follow the argument
    if key in ("bias", "tie_weights"):
        more, fewer = (found, other) if value == (key == "bias") else (other, found)
        _count(claims, made, more, fewer)
        if key == "bias" and not value and config[key]:
            claims.varies.remove(key)  # its default is already the case with biases
    elif key == "causal":
        inferring.probe(other)
        other.is_causal = not value
        claims.others[key] = other
    elif key == "norm_first":
        claims.others[key] = other
        if other.config.get("final_norm") != found.config.get("final_norm"):
            claims.varies.append("final_norm")


def _only_adds_a_norm(found: Inference, other: Inference) -> bool:
    """In a stack, a name such as post_norm may be about the last norm, and not about the order."""
    same_order = other.config["norm_first"] == found.config["norm_first"]
    return same_order and other.trial.instance.size() != found.trial.instance.size()


def _count(claims: Claims, made: list[Claim], more: Inference, fewer: Inference) -> None:
    sizes = {"more": more.trial.instance.size(), "fewer": fewer.trial.instance.size()}
    claims.counts.append({"argument": made[0].name, **sizes})


def _read_heads(found: Inference, claims: Claims) -> None:
    config, made = found.config, found.recipe.claims.get("nhead", [])
    width, heads, given = config["d_model"], config["nhead"], _agreed(made)
    groups = config.get("num_kv_heads", 1)
    counts = [n * groups for n in (4, 2, 3, 8) if n * groups not in (given, heads)]
    if "d_model" in found.settings:
        options = [{"nhead": count} for count in counts if width % (2 * count) == 0][:1]
    else:
        each = 2 * inferring.ROTARY_WIDTH if "rope_fraction" in config else 10
        options = [{"nhead": counts[0], "d_model": each * counts[0]}, {"d_model": each * heads}]
    seen = [(given, heads)]
    for sizes in options:
        other = None if sizes.keys() & found.settings.keys() else guess(rebuild, found, sizes)
        if other is None or other.config["d_model"] != sizes.get("d_model", width):
            continue
        now = other.config
        seen.append((_agreed(other.recipe.claims.get("nhead", [])), now["nhead"]))
        follows = now["nhead"] == sizes.get("nhead", heads) and given in (None, heads)
        if now.get("rope_fraction") != config.get("rope_fraction"):
            claims.untried.append("wider heads, of which RoPE turns another share")
            break
        if follows and now.get("head_dim") == config.get("head_dim"):
            claims.varies += sizes
            claims.fixed_feedforward = now["dim_feedforward"] == config["dim_feedforward"]
            break
    is_used = not _are_fields(made) or len({count for _, count in seen}) > 1
    is_width = given != heads and given in (width, config["dim_feedforward"])  # as a name such as h can be
    if is_used and not is_width:
        claims.heads = [{"given": asked, "found": count} for asked, count in seen if asked]


def _read_widths(found: Inference, claims: Claims) -> None:
    config, made = found.config, found.recipe.claims
    now = {"num_kv_heads": config["nhead"], **config}
    # Far wider, since a class may round its width up to a multiple of some hundreds.
    others = {"dim_feedforward": config["dim_feedforward"] + 1024}
    others["num_kv_heads"] = 1 if now["num_kv_heads"] > 1 else config["nhead"]
    if "dim_feedforward" not in made and (ratio := _agreed(made.get("ratio", []))):
        others["ratio"] = ratio + 1 + 1024 // config["d_model"]
    for key, value in others.items():
        given = _agreed(made.get(key, []))
        if given in (None, value) or key in found.settings or not (other := _try(found, {key: value})):
            continue
        if given == now.get(key) and other.config.get(key, config["nhead"]) == value:
            claims.varies.append(key)
        if not _are_fields(made[key]) and vocabulary.is_plain(made[key][0].name):
            _count(claims, made[key], *((other, found) if value > given else (found, other)))
