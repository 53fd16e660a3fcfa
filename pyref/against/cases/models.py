"""Reads what transformers says of a module, and makes the text, image or audio that its models take."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import itertools
import json
import math
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from pyref.against.cases import inputs
from pyref.against.cases.inputs import LARGE, LONG, MEDIUM, Input, Sequences, generator, padded, special_ids
from pyref.against.cases.subject import Subject
from pyref.base import vocabulary
from pyref.base.errors import Refusal, attempt, guess, one_line
from pyref.record import borrowed
from pyref.subject.instance import Instance
from pyref.subject.signatures import is_transformers_module
from pyref.subject.tables import Tables

_MEDIA = ("pixel_values", "input_features", "input_values")
_FEATURES = ("input_feat_per_channel", "feature_projection_input_dim", "num_mel_bins")
_SECONDS_OF_SOUND, _SAMPLE_RATE = 1, 16_000


def is_model(module: nn.Module) -> bool:
    return any(base.__name__ == "PreTrainedModel" for base in type(module).__mro__)


def is_decoder(module: nn.Module) -> bool:
    """Whether a module's own model hides the future from it. Its attention says, or its family."""
    said = [vars(part)["is_causal"] for part in module.modules() if "is_causal" in vars(part)]
    if said or is_model(module) or not is_transformers_module(module):
        return any(is_causal is True for is_causal in said)
    heads = {name.rpartition("For")[2] for name in vars(sys.modules[type(module).__module__])}
    return "CausalLM" in heads and not heads & {"MaskedLM", "ConditionalGeneration"}


def config_of(module: nn.Module) -> Any:
    """The transformers config that a module or one of its parts keeps, or None."""
    kept = (vars(part).get("config") for part in module.modules())
    return next((config for config in kept if hasattr(config, "to_json_string")), None)


def fields(config: Any) -> dict[str, Any]:
    found: dict[str, Any] = json.loads(config.to_json_string(use_diff=False))
    return found


def _size(config: Any, setting: str, otherwise: int) -> int:
    sizes = {name: value for name, value in fields(config.get_text_config()).items() if type(value) is int}
    return next((n for name, n in sizes.items() if vocabulary.meaning(name, sizes) == setting), otherwise)


class Inputs:
    """Finds which arguments a model needs, by trying them."""

    def __init__(self, subject: Subject, pinned: Mapping[str, Any], seed: int) -> None:
        self._subject, self._seed = subject, seed
        self._model: Any = subject.module
        self._config = config = vars(subject.module)["config"]
        self._vision = getattr(config, "vision_config", config)
        self._takes = inspect.signature(self._model.forward).parameters
        text = config.get_text_config()
        every = {**fields(config), **fields(text)}
        special = {k: v for k, v in every.items() if k.endswith(("token_id", "token_index"))}
        size = getattr(text, "vocab_size", None) or 8  # an image model has none
        ids = torch.arange(size)
        ids = ids[~torch.isin(ids, torch.tensor([*(v for v in special.values() if type(v) is int), 0, 1]))]
        self._pad = getattr(text, "pad_token_id", None) or 0
        # A token that stands for a picture or a sound needs that beside it.
        of_media = tree_leaves([v for k, v in special.items() if re.search("image|video|audio|vision", k)])
        tokens = (v for v in tree_leaves(special) if type(v) is int)
        named = special_ids(size, tokens, self._pad % size, of_media)
        longest = getattr(config, "max_target_positions", 0) or _size(config, "context", 0)
        self._sequences = Sequences(0, ids, named, 0, (False,), (0, longest), pinned, seed)
        self.is_causal = False
        self._images = self._image_sizes()
        self.needed = self._find_needed()
        self.is_causal = self.needed == ("input_ids",) and self._hides_future()

    def _hides_future(self) -> bool:
        """It is tried, since a recurrent model has no attention that says so."""
        first = self._sequences.unpinned(1, 6, "")
        assert first.x is not None
        other = dataclasses.replace(first, x=torch.cat([first.x[:, :3], first.x[:, 3:].roll(1, 1)], 1))
        outputs = (self._subject.run(self._fill(input), torch.float32) for input in (first, other))
        before, after = (output.detach() for output in outputs)
        if before.shape[:2] != (1, 6):
            return is_decoder(self._model)
        moved = (after - before).abs().flatten(2).amax(2)[0] / before.abs().max()
        return bool(moved[:3].max() < 1e-5 < moved[3:].max())

    def _find_needed(self) -> tuple[str, ...]:
        main = self._model.main_input_name
        usual = "input_ids", *_MEDIA, "decoder_input_ids"
        others = [name for name in usual if name in self._takes and name != main]
        errors = []
        for count in range(len(others) + 1):
            for more in itertools.combinations(others, count):
                self.needed = main, *more
                output = attempt(
                    lambda: self._subject.run(self._fill(self._sequences.one("trial", 1, 5)), torch.float32)
                )
                if isinstance(output, Tensor):
                    self._output = output
                    return self.needed
                errors.append(output)
        raise Refusal(
            f"cannot tell what {type(self._model).__name__} takes: given {main}, it raised "
            f"{one_line(errors[0])}. Give its arguments with --inputs"
        ) from errors[0]

    def _image_sizes(self) -> list[tuple[int, ...]]:
        """The config's size, and that of its image processor if that is another."""
        size = getattr(self._vision, "image_size", None) or 224
        sizes = [(size, size) if isinstance(size, int) else tuple(size)]
        if "pixel_values" in self._takes and self._subject.is_checkpoint:
            sizes[:0] = filter(None, [guess(_crop_size, self._subject.name)])
        return list(dict.fromkeys(sizes))

    def _medium(self, name: str, image: int) -> tuple[int, ...]:
        """The shape of one example."""
        if name == "pixel_values":
            frames = [self._vision.num_frames] if getattr(self._vision, "num_frames", None) else []
            return *frames, getattr(self._vision, "num_channels", 3), *self._images[image]
        if name == "input_values":
            return (_SECONDS_OF_SOUND * _SAMPLE_RATE,)
        own = fields(self._config)
        if {"num_mel_bins", "max_source_positions"} <= own.keys():
            return own["num_mel_bins"], 2 * own["max_source_positions"]
        return 200, next(own[name] for name in _FEATURES if name in own)

    def _fill(self, input: Input, scale: float = 1.0, image: int = 0, has_types: bool = False) -> Input:
        """Turns an input of token ids into the model's arguments."""
        assert input.x is not None
        random, (batch, length) = generator(self._seed, f"{input.name} named"), input.x.shape
        hidden = torch.zeros_like(input.x, dtype=torch.bool) if input.padding is None else input.padding
        named: dict[str, Tensor] = {}
        for name in self.needed:
            if name in _MEDIA:
                named[name] = torch.randn(batch, *self._medium(name, image), generator=random) * scale
            elif name == "input_ids":
                named[name] = input.x.masked_fill(hidden, self._pad)
                named.update({"attention_mask": (~hidden).long()} if "attention_mask" in self._takes else {})
                kinds = getattr(self._config, "type_vocab_size", 0)
                if kinds and "token_type_ids" in self._takes:
                    drawn = kinds if has_types else 1
                    named["token_type_ids"] = torch.randint(drawn, (batch, length), generator=random)
            else:  # the decoder's ids are another length than the encoder's, which shows a mix-up
                shorter = "input_ids" in self.needed and length > 2 and "seq" not in self._sequences.pinned
                named[name] = input.x.roll(1, 1)[:, : length - 2 * shorter].contiguous()
        if self.needed == ("input_ids",):
            return dataclasses.replace(input, x=named["input_ids"], named=named, is_causal=self.is_causal)
        return dataclasses.replace(input, x=None, padding=None, named=named)

    def usual(self) -> Iterator[Input]:
        one = self._sequences.one
        if not set(self.needed) & set(_MEDIA):
            yield from map(self._fill, self._sequences.usual())
            if getattr(self._config, "type_vocab_size", 0) > 1:
                yield self._fill(one("token-types", 2, 9, trait="token types"), has_types=True)
            if not self._subject.is_checkpoint:
                yield from map(self._fill, self._sequences.with_other_weights())
            yield from map(self._fill, self._sequences.medium(min(MEDIUM, self._length() // 4 + 9)))
            return
        # A port may be written for either size of image, so each is a limit that it may have.
        is_limit = len(self._images) > 1
        has_text = any(name.endswith("input_ids") for name in self.needed)
        yield self._fill(one("plain", 1, 9, is_extreme=is_limit, is_basic=True))
        yield self._fill(one("two-examples", 2, 13, side="right" if has_text else None, is_extreme=is_limit))
        yield self._fill(one("small-values", 1, 9, is_extreme=is_limit), scale=1e-2)
        yield self._fill(one("large-values", 1, 9, is_extreme=True, trait=LARGE), scale=10.0)
        if has_text and not is_limit:
            yield from map(self._fill, self._sequences.tokens())
        if self.needed in (("input_features",), ("input_values",)) and "attention_mask" in self._takes:
            sounds = self._fill(one("padded-sounds", 3, 9))
            hidden = padded(3, sounds.data()[0].shape[1], is_left=False)[: sounds.sizes()[0]]
            named = {**sounds.named, "attention_mask": (~hidden).long()}
            yield dataclasses.replace(sounds, named=named, padding=hidden)
        if is_limit:
            yield self._fill(one("other-size", 1, 9, is_extreme=True), image=1)

    def each(self, name: str, batch: int, length: int, **fields: Any) -> list[Input]:
        return [self._fill(self._sequences.one(name, batch, length, **fields))]

    def sized(self, batch: int, length: int, side: str = "") -> Input:
        return self._fill(self._sequences.unpinned(batch, max(length, 1), side))

    def longest(self) -> Iterable[Input]:
        if not any(name.endswith("input_ids") for name in self.needed):
            return ()
        length = min(self._length(), self._subject.affordable_length(self.sized))
        return map(self._fill, self._sequences.longest(length, 4 if self._subject.is_checkpoint else 1))

    def for_matching(self) -> Input:
        return self._fill(self._sequences.one("matching", 1 if set(self.needed) & set(_MEDIA) else 4, 16))

    def _length(self) -> int:
        """Up to a budget of work, which is stretched to get past a window."""
        limit = min(
            inputs.MOST_PRODUCTS / sum(p.numel() for p in self._model.parameters()),
            math.sqrt(inputs.MOST_SCORES / _size(self._config, "nhead", 8)),
            inputs.MOST_OUTPUTS / (self._output.numel() / 5),
        )
        window = _size(self._config, "window", 0)
        longest = int(min(LONG, window + 37 if limit < window + 37 < 3 * limit else limit))
        context = self._sequences.lengths[1]
        # RoBERTa and its kin count their positions from 2.
        return min(longest, context - 2 * (context % 8 == 2)) if context else longest


def _crop_size(name: str) -> tuple[int, int]:
    found = borrowed.library("transformers.utils").cached_file(name, "preprocessor_config.json")
    crop = json.loads(Path(found).read_text(encoding="utf-8"))["crop_size"]
    return crop["height"], crop["width"]


def window_of(layer: nn.Module) -> int:
    """The window that a layer of transformers leaves to its model's mask, or 0."""
    config = config_of(layer)
    windows = [vars(part)["sliding_window"] for part in layer.modules() if "sliding_window" in vars(part)]
    return ((windows or [getattr(config, "sliding_window", 0)])[0] or 0) if config is not None else 0


def tables_of(layer: nn.Module) -> Tables | None:
    """RoPE's tables as the model of a layer of transformers would make them."""
    config, package = config_of(layer), type(layer).__module__
    kinds = [vars(part).get(name) for part in layer.modules() for name in ("layer_type", "attention_type")]
    for name, cls in vars(sys.modules[package]).items() if package.startswith("transformers.") else ():
        if not name.endswith("RotaryEmbedding") or config is None:
            continue
        # A vision tower has its own, which takes another config.
        if found := guess(_tables, functools.partial(cls, config), next(filter(None, kinds), None)):
            return found
    return None


def _tables(build: Callable[[], nn.Module], layer_type: str | None) -> Tables:
    """Reads the frequencies off the angles at position 1."""
    rotary = Instance(build, torch.float64)
    more = [layer_type] if "layer_type" in inspect.signature(rotary.module.forward).parameters else []
    with rotary.precision():
        made = rotary.module(torch.zeros(1, 1, 1), torch.ones(1, 1, dtype=torch.int64), *more)
    turns = (made if isinstance(made, Tensor) else torch.complex(*made)).flatten()
    angles = turns.angle().tolist()
    rates = tuple(dict.fromkeys(angles))
    spread = "once" if len(rates) == len(angles) else "neighbours" if angles[0] == angles[1] else "halves"
    packing = "complex" if isinstance(made, Tensor) else "pair"
    return Tables(packing, spread, "1TW", rates=rates, gain=float(turns.abs()[0]))
