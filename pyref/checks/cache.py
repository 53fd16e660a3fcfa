"""Feeds a sequence through a class's cache in pieces, and measures how far that is from its own full pass.

There are many customs for handing over a cache, positions and masks. Every one that the class responds to
is tried, and the closest result counts, so that a class is not blamed for a custom that it does not have.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from pyref.lift.inferring import Inference, Runnable
from pyref.subject import masks
from pyref.subject.calling import tensors_in
from pyref.subject.masking import Masker, Wanted, causal_mask
from pyref.subject.masks import Mask, Unsupported
from pyref.subject.trial import Trial

_PIECES = ((4, 1, 1, 1), (1, 1, 1, 1, 1), (3, 2, 1, 3), (130, 1, 1))

Caches = Sequence[Any]  # one for each argument that takes a cache


@dataclasses.dataclass(frozen=True)
class _Custom:
    make: Callable[[], Any]  # the cache for the first piece
    pick: (
        Callable[[list[Any]], Caches] | None
    )  # the next, from what was returned; None if it is filled in place
    counting: str  # how positions are given: "number", "tensor", "guessed" or "start only"
    cuts_tables: bool  # the class is given RoPE's tables from position 0, and takes its own rows


def measure(found: Inference | Runnable) -> list[dict[str, Any]]:
    """One comparison for each way of cutting the sequence that the class takes."""
    if not found.trial.call.named("cache", "cache_flag", "start") or found.lengths[0]:
        return []
    decoder = _Decoder(found)
    customs = [custom for custom in decoder.customs() if decoder.remembers(custom)]
    rounding, results = found.trial.rounding(), []
    for pieces in _PIECES if customs else ():
        compared = [rounding.compare(*pair) for custom in customs for pair in decoder.results(custom, pieces)]
        if compared:
            results.append({"pieces": pieces, **min(compared, key=lambda comparison: comparison["gap"])})
    return results


class _Decoder:
    def __init__(self, found: Inference | Runnable) -> None:
        self._found, self._call, self._masker = found, found.trial.call, Masker(found)
        self._holders = [argument.name for argument in self._call.named("cache")]
        self._layers = found.config.get("num_layers", 1)

    def customs(self) -> Iterator[_Custom]:
        picks: list[Callable[[list[Any]], Caches] | None] = [None]
        makes: list[Callable[[], Any]] = [lambda: None]
        if self._holders:
            picks += [lambda rest: rest[:1], lambda rest: rest[-1:], lambda rest: [tuple(rest)]]
            picks += [lambda rest: rest, lambda rest: rest[-1]] if self._holders[1:] else []
            makes += [list, dict, lambda: [None, None], *self._cache_classes()]
            makes += [functools.partial(_repeat, make, self._layers) for make in makes]
        countings = (
            ["number", "tensor", "start only"] if self._call.named("start", "positions") else ["number"]
        )
        countings += ["guessed"] if self._counters() else []
        cuts = [False, True] if self._found.trial.tables.packing else [False]
        return itertools.starmap(_Custom, itertools.product(makes, picks, countings, cuts))

    def _cache_classes(self) -> Iterator[Callable[[], Any]]:
        recipe = dataclasses.replace(self._found.recipe)
        if utils := sys.modules.get("transformers.cache_utils"):
            yield utils.DynamicCache
            yield lambda: utils.EncoderDecoderCache(utils.DynamicCache(), utils.DynamicCache())
        for name, cls in recipe.namespace.items():
            if (
                isinstance(cls, type)
                and "cache" in name.lower()
                and cls.__module__ == recipe.namespace["__name__"]
            ):
                yield functools.partial(recipe.construct, cls)

    def _counters(self) -> list[str]:
        """Arguments of unknown meaning that may be the start position."""
        return [a.name for a in self._call.named("unused") if type(a.default) is int and a.default == 0]

    def remembers(self, custom: _Custom) -> bool:
        """Whether one piece reaches the next, or the class at least hands out a cache for that."""
        trial = self._trial(4)
        x, memory = trial.inputs()
        other = torch.cat([x[:, :3].roll(1, 0), x[:, 3:]], 1)
        try:
            (first, cache), (second, _) = (
                self._decode(custom, (3, 1), "none", (t, memory)) for t in (x, other)
            )
        except Exception:
            return False
        is_handed_out = custom.pick and not isinstance(cache[0], Tensor) and len(list(tensors_in(cache))) > 1
        return bool(is_handed_out) or not torch.equal(first[:, 3:].nan_to_num(), second[:, 3:].nan_to_num())

    def results(self, custom: _Custom, pieces: Sequence[int]) -> Iterator[tuple[Tensor, Tensor]]:
        """The pieces' outputs and the full pass, for each custom of masking that runs."""
        trial = self._trial(sum(pieces))
        causal = self._causal(trial)
        # Without a causal mask, only the last piece of a single layer sees what it sees in a full pass.
        compared = slice(-pieces[-1] if causal is None else 0, None)
        full = trial.attempt(causal) if causal is not None or self._layers == 1 else None
        if full is None:
            return
        is_stepwise, is_causal = max(pieces[1:]) == 1, self._found.is_causal
        stages = [["none"], ["piece", "square"]]
        if causal is not None and not (is_causal and is_stepwise):
            stages = [["piece", "square", "flag", *(["none"] if is_causal or is_stepwise else [])]]
        for maskings in stages[: 1 if causal is None else None]:
            outputs = []
            for masking in maskings:
                with contextlib.suppress(Exception):
                    outputs.append(self._decode(custom, pieces, masking, trial.inputs())[0])
            yield from ((output[:, compared], full[:, compared]) for output in outputs)
            if outputs:
                return

    def _trial(self, length: int) -> Trial:
        return dataclasses.replace(self._found.trial, length=length)

    def _causal(self, trial: Trial) -> dict[str, Any] | None:
        try:
            return self._masker.ways(Wanted(True), trial.sizes(is_cross=True), torch.float32)[0]
        except Unsupported:
            return None

    def _decode(
        self, custom: _Custom, pieces: Sequence[int], masking: str, inputs: tuple[Tensor, Tensor | None]
    ) -> tuple[Tensor, Caches]:
        x, memory = inputs
        self._found.trial.restart()
        caches: Caches = [custom.make() for _ in self._holders]
        outputs, start = [], 0
        for size in pieces:
            trial = self._trial(size)
            places = range(0 if custom.cuts_tables else start, start + size)
            extra = {
                **trial.supplied(places, trial.batch, torch.float32),
                **{argument.name: True for argument in self._call.named("cache_flag")},
                **dict(zip(self._holders, caches)),
                **self._positions(custom.counting, start, size),
                **(self._masks(masking, start, size) if start else self._causal(trial) or {}),
            }
            output, result = trial.resume(extra, (x[:, start : start + size], memory))
            if output.shape[:2] != (len(x), size):
                raise Unsupported("the output is not one row for each position")
            caches = custom.pick(_beside_output(result)) if custom.pick else caches
            if len(caches) < len(self._holders[:1]):
                raise Unsupported("no cache was returned")
            outputs.append(output.detach())
            start += size
        return torch.cat(outputs, 1), caches

    def _positions(self, counting: str, start: int, size: int) -> dict[str, Any]:
        places = torch.arange(start, start + size)
        values: dict[str, Any] = {
            a.name: places if counting == "tensor" else start for a in self._call.named("start")
        }
        if counting != "start only":
            values.update(
                {a.name: places.expand(self._found.trial.batch, -1) for a in self._call.named("positions")}
            )
        return {**values, **dict.fromkeys(self._counters() if counting == "guessed" else [], start)}

    def _masks(self, masking: str, start: int, size: int) -> dict[str, Any]:
        """The masks of a piece that follows others. A class may want the piece's rows, or cut them itself."""
        own, end = [argument for argument in self._found.masks if not argument.is_cross], start + size
        rows = end if masking == "square" else size
        routed: Mapping[str, Mask] = {}
        if masking in ("piece", "square"):
            routed = masks.route(own, Mask(causal_mask(end).bias[:, :, -rows:], "T"), None)
        sizes = self._found.trial.batch, self._found.trial.heads, rows, end
        values: dict[str, Any] = {
            a.name: a.write(routed.get(a.name), sizes) for a in own if a.required or a.name in routed
        }
        if masking == "flag":
            if self._masker.flag is None or not self._masker.flag_acts_alone:
                raise Unsupported("the class has no causal flag")
            values[self._masker.flag] = True
        return values


def _repeat(make: Callable[[], Any], layers: int) -> list[Any]:
    return [make() for _ in range(layers)]


def _beside_output(result: Any) -> list[Any]:
    """What came back with the output, which is the first tensor of three axes. A loss is left out too."""
    fields = result if isinstance(result, (tuple, list, Mapping)) else vars(result)
    items = list(fields.values() if isinstance(fields, Mapping) else fields)
    items.pop(next(i for i, item in enumerate(items) if isinstance(item, Tensor) and item.dim() == 3))
    return [item for item in items if item is not None and not (isinstance(item, Tensor) and not item.dim())]
