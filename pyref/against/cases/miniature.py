"""Makes a config of transformers small, and keeps its structure.

Every width is divided by one factor, so that products, equalities and inequalities survive. No family is
known here: a field goes by its name, and whoever builds the result finds out whether it runs.
"""

import dataclasses
import math
import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from pyref.base import vocabulary
from pyref.base.errors import guess

# The fields that give a length at which a model starts to act otherwise, and a value that short cases cross.
LENGTHS, SHORT = re.compile(r"sliding_window$|window_size$|chunk_size$|original_max_position"), 16

# Matched in order against a field's name.
_KINDS = [
    ("token", r"token_(id|index|ids)$|_index$"),
    ("vocabulary", r"vocab_size"),
    ("length", LENGTHS.pattern),
    ("kept", r"window|block_size|image|patch|posit|kernel|stride|mel|feature_size|bucket|codebook|pos_|seq"),
    ("head width", r"head_?(dim|size)|(dim|d)_(head|kv)$|kv_channels|rotary_dim|_section$"),
    ("state", r"state_size|d_state"),
    ("heads", r"heads?$|^(mamba_)?n_groups$|query_groups"),
    ("experts", r"^(moe_)?(n|num)_(local_|routed_)?experts$"),
    ("chosen", r"experts_per_tok|top_?k$|^moe_k$|^n_group$"),
    ("layers", r"^(?!.*(dense|shared|kv|nextn|window|conv|mtp|feat)).*(_layers?|_blocks|^depth)$"),
    ("width", r"(size|dim|rank|width|channels|_embd|_inner|_ff|^dff)s?($|_)|^d_"),
]
# What a count is cut to, unless the real ones are kept.
_FEW = {"experts": 16, "chosen": 4}
_VOCABULARY, _STATE, _LEAST_WIDTH = 256, 16, 32

Fields = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Wish:
    keeps_counts: bool = False  # of heads, groups and experts
    keeps_vocabulary: bool = False
    head_width: int = 8  # the least
    most_parameters: int = 4_000_000
    block: int = 1  # widths are multiples of it, where the model allows


def configs(config: Any, build: Callable[[Any], nn.Module], wish: Wish) -> Iterator[Any]:
    """Small configs, the smallest first. `build` is only called on the meta device."""
    fields, made = config.to_dict(), set()
    fields.pop("quantization_config", None)

    def built(small: Fields) -> nn.Module:
        with torch.device("meta"):
            return build(rebuilt(config, small))

    def count(small: Fields) -> int:
        return guess(lambda: sum(p.numel() for p in built(small).parameters())) or 0

    of_heads, of_width = _factors(fields, wish)
    for by_heads, by_width in dict.fromkeys([(of_heads, of_width), (1, of_width), (of_heads, 1)]):
        narrow = _narrowed(fields, by_heads, by_width, wish)
        layers = guess(lambda: _layers_needed(built(narrow), narrow))  # noqa: B023 (it is called at once)
        # Some fields name a late layer, so that a model needs them all.
        shallow = _shallower(narrow, layers or 2)
        for small in [shallow, narrow] if count(narrow) < 8 * wish.most_parameters else [shallow]:
            whole = _within(small, count, wish.most_parameters)
            # transformers' own products for experts take only multiples of 4.
            for option in (_in_blocks(whole, wish.block), _in_blocks(whole, min(wish.block, 4)), whole):
                if str(option) not in made and 0 < count(option) <= wish.most_parameters:
                    made.add(str(option))
                    yield rebuilt(config, option)


def has_unusual_heads(config: Any) -> bool:
    """Whether it has many heads under an unusual name, so that only a miniature makes it small."""
    counts = {name: n for name, n in config.to_dict().items() if _kind(name) == "heads" and type(n) is int}
    return any(n >= 32 and not vocabulary.meaning(name, ()) for name, n in counts.items())


def small_image(config: Any) -> Fields:
    """An image of over a thousand patches is cut to 16 a side, or to one window in the last stage."""
    fields = getattr(config, "vision_config", config).to_dict()
    size, patch, window = (fields.get(name) or 0 for name in ("image_size", "patch_size", "window_size"))
    if {type(size), type(patch), type(window)} != {int} or not 0 < 32 * patch < size:
        return {}
    return {"image_size": min(size, patch * max(16, window * 2 ** (len(fields.get("depths") or [0]) - 1)))}


def rebuilt(config: Any, fields: Fields) -> Any:
    made = type(config).from_dict(_changed(fields, lambda _, value: value))
    made._attn_implementation = "eager"
    return made


def _kind(name: str) -> str:
    return next((kind for kind, pattern in _KINDS if re.search(pattern, name)), "kept")


def _records(fields: Fields) -> Iterator[Fields]:
    """A config's fields, and those of each config inside it."""
    yield fields
    for value in fields.values():
        yield from _records(value) if isinstance(value, dict) else ()


def _numbers(fields: Fields, kind: str) -> list[int]:
    chosen = [v for record in _records(fields) for name, v in record.items() if _kind(str(name)) == kind]
    return [n for v in chosen for n in (v if isinstance(v, list) else [v]) if type(n) is int and n > 0]


def _changed(fields: Fields, change: Callable[[str, Any], Any]) -> Fields:
    """A copy with every number changed, in lists and inner configs too."""

    def one(name: str, value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return [one(name, item) for item in value]
        if isinstance(value, dict):
            return _changed(value, change)
        return change(name, value) if type(value) is int and value > 0 else value

    return {name: one(str(name), value) for name, value in fields.items()}


def _factors(fields: Fields, wish: Wish) -> tuple[int, int]:
    """The powers of two by which the counts of heads are divided, and their widths."""
    heads, widths = [n for n in _numbers(fields, "heads") if n > 1], _numbers(fields, "head width")
    for record in _records(fields):
        sizes = {vocabulary.meaning(str(k), record): v for k, v in record.items() if type(v) is int}
        turned = (record.get("rope_parameters") or {}).get("partial_rotary_factor") or 1
        if "d_model" in sizes and record.get("model_type") is not None:
            # A model with no heads is taken to have a few.
            whole = sizes.get("head_dim") or sizes["d_model"] // (sizes.get("nhead") or 8)
            widths += [whole, int(whole * turned)]

    def factor(numbers: list[int], least: int) -> int:
        fitting = [2**n for n in range(9) if math.gcd(*numbers) % 2**n == 0 and min(numbers) >= least * 2**n]
        return max(fitting, default=1)

    of_heads = min(factor(heads, 2), factor([max(heads)], 4)) if heads and not wish.keeps_counts else 1
    widths = widths or [n for n in _numbers(fields, "width") if n >= _LEAST_WIDTH]  # a net of convolutions
    return of_heads, factor(widths, wish.head_width) if widths else 1


def _narrowed(fields: Fields, by_heads: int, by_width: int, wish: Wish) -> Fields:
    size = math.inf if wish.keeps_vocabulary else _VOCABULARY
    late = sorted({token for token in _numbers(fields, "token") if token >= size})

    def change(name: str, value: int) -> Any:
        kind, factor = _kind(name), by_heads * by_width
        if kind == "token" and value in late:
            return _VOCABULARY - len(late) + late.index(value)
        if name.startswith("original_max") and value == fields.get("max_position_embeddings"):
            return value  # a shorter one would say that the model was stretched
        if kind == "width" and value >= _LEAST_WIDTH:
            return value // factor if value % factor == 0 else 4 * math.ceil(value / factor / 4)
        most = {"vocabulary": size, "length": SHORT, "state": _STATE, **({} if wish.keeps_counts else _FEW)}
        divisor = {"heads": by_heads, "head width": by_width}.get(kind, 1)
        limit = 2 if name == "topk_group" and "chosen" in most else most.get(kind, value)
        return min(max(value // divisor, 1), limit)

    small = _changed(fields, change)
    for record in _records(small):  # such as LongRoPE's, which has one for each frequency
        record.update({k: v[::by_width] for k, v in record.items() if isinstance(v, list) and "_factor" in k})
    return small


def _has_own_head_width(fields: Fields) -> bool:
    return any(record.get("head_dim") for record in _records(fields))


def _in_blocks(fields: Fields, block: int) -> Fields:
    """Rounds each width that does not have to be the sum of its heads."""
    is_free = _has_own_head_width(fields)

    def change(name: str, value: int) -> int:
        if is_free and name == "hidden_size":
            return math.ceil(value / block) * block
        is_feedforward = re.search("intermediate_size|ffn.*(size|dim)$", name)
        return max(value // block, 1) * block if is_feedforward else value

    return _changed(fields, change)


def _shallower(fields: Fields, layers: int) -> Fields:
    counts = {n for name, n in fields.items() if _kind(str(name)) == "layers" and type(n) is int}

    def cut(name: str, value: Any) -> Any:
        if isinstance(value, dict):
            return _shallower(value, layers)
        if isinstance(value, list):
            return value[:layers] if len(value) in counts and _kind(name) != "token" else value
        return min(value, layers) if _kind(name) == "layers" and type(value) is int else value

    return {name: cut(str(name), value) for name, value in fields.items()}


def _within(fields: Fields, count: Callable[[Fields], int], most: int) -> Fields:
    """Past a budget, halves the feed-forward widths, or else the model's alone, or else its heads with it."""

    def halved(*meanings: str) -> Fields:
        def change(name: str, value: int) -> int:
            meaning = "d_model" if name == "hidden_size" else vocabulary.meaning(name, ())
            is_room = value % 2 == 0 and (value > _LEAST_WIDTH or _kind(name) == "heads")
            return value // 2 if meaning in meanings and is_room else value

        return _changed(fields, change)

    with_width = ("d_model",) if _has_own_head_width(fields) else ("d_model", "nhead", "num_kv_heads")
    while (now := count(fields)) > most:
        options = [halved("dim_feedforward"), halved(*with_width), halved("d_model", "nhead", "num_kv_heads")]
        smaller = next((option for option in options if 0 < count(option) < 0.8 * now), None)
        if smaller is None:
            break
        fields = smaller
    return fields


def _layers_needed(model: nn.Module, fields: Fields) -> int:
    """The shortest run that has every kind of layer, in each stack."""
    counts = _numbers(fields, "layers")
    stacks = [part for part in model.modules() if isinstance(part, nn.ModuleList) and len(part) in counts]
    return max([2, *(first_of_each_kind(list(stack), fields)[-1] + 1 for stack in stacks)])


def first_of_each_kind(layers: Sequence[nn.Module], fields: Mapping[str, Any]) -> list[int]:
    """Layers differ by their parts, those parts' plain attributes, and their entries in any list."""
    lists = {
        name: value
        for record in _records(dict(fields))
        for name, value in record.items()
        if isinstance(value, list) and len(value) >= len(layers) and _kind(str(name)) != "token"
    }
    facts = [
        {**dict(_facts(layer)), **{name: str(value[index]) for name, value in lists.items()}}
        for index, layer in enumerate(layers)
    ]
    # What differs in every layer that has it is its number, or follows from that.
    values = {key: [f[key] for f in facts if key in f] for key in {key for f in facts for key in f}}
    shared = [key for key, all in values.items() if len(all) < 3 or len(set(all)) < len(all)]
    kinds = [tuple(f.get(key) for key in shared) for f in facts]
    return sorted({kinds.index(kind) for kind in kinds})


def _facts(layer: nn.Module) -> Iterator[tuple[str, Hashable]]:
    for path, part in layer.named_modules():
        yield path, type(part).__name__
        for name, value in vars(part).items():
            if isinstance(value, (int, float, str, type(None))):
                yield f"{path}.{name}", value
