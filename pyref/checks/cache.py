"""Feeds a sequence through a class's cache in pieces, and measures how far that is from its own full pass.

There are many customs for handing over a cache, positions and masks. Every one that the class responds to
is tried, and the closest result counts, so that a class is not blamed for a custom that it does not have.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import operator
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from pyref.base.errors import attempt, guess
from pyref.subject import failing, masks
from pyref.subject.calling import tensors_in
from pyref.subject.masking import Wanted, causal_mask
from pyref.subject.masks import Mask, Unsupported
from pyref.subject.runnable import Runnable
from pyref.subject.trial import Trial

# The sizes of the pieces, and where some examples are padded. The first is the plainest.
_PIECES = (
    *(
        ((4, 1, 1, 1), ""),
        ((1, 1, 1, 1, 1), ""),
        ((3, 2, 1, 3), ""),
        ((130, 1, 1), ""),
        ((40, 1, 60, 31), ""),
    ),
    *(((4, 1, 1, 1), "left"), ((4, 1, 1, 1), "right"), ((3, 2, 1, 3), "left"), ((130, 1, 1), "left")),
)

Caches = Sequence[Any]  # one for each argument that takes a cache
Pick = Callable[[list[Any]], Caches]  # finds them in what was returned

_gap = operator.itemgetter("gap")


@dataclasses.dataclass(frozen=True)
class _Custom:
    make: Callable[[], Any]  # the cache for the first piece
    pick: Pick | None  # the cache for the next piece; None if it is filled in place
    counting: str  # how positions are given: "number", "tensor", "guessed" or "start only"
    cuts_tables: bool  # the class is given RoPE's tables from position 0, and takes its own rows


@dataclasses.dataclass(frozen=True)
class _Feeding:
    pieces: Sequence[int]
    # What a later piece is given: its rows of the causal mask ("piece"), all of them ("square"), the causal
    # "flag", or "none". Each comes with the padding of all the keys, but for "own padding".
    masking: str
    x: Tensor
    memory: Tensor | None
    hidden: Tensor | None = None  # the padded tokens


def measure(builds: list[Runnable]) -> dict[str, Any]:
    """One comparison, or one error, for each way of cutting the sequence."""
    found = builds[0]
    if not found.trial.call.named("cache", "cache_flag", "start") or found.lengths[0]:
        return {}
    pieces = [result for build in builds for result in _Decoder(build).measure()]
    known = {argument.name for argument in found.masks}
    unfilled = [a.name for a in found.trial.call.named("maybe_mask") if a.name not in known]
    idle = "" if pieces or unfilled else _Decoder(found).idle()
    return {"pieces": pieces, "unfilled": unfilled, "idle_cache": idle}


class _Decoder:
    def __init__(self, found: Runnable) -> None:
        self._found, self._call, self._masker = found, found.trial.call, found.masker
        self._holders = [argument.name for argument in self._call.named("cache")]
        self._flags = {argument.name: True for argument in self._call.named("cache_flag")}
        self._layers = found.config.get("num_layers", 1)
        # What the last pieces raised, each with the call that does so again.
        self._errors: list[tuple[Exception, Callable[[], object]]] = []

    def measure(self) -> Iterator[dict[str, Any]]:
        customs: list[_Custom] = []
        rounding, exact = self._found.trial.rounding(), None
        for custom in self.customs():
            # Once one way to hand over the cache is exact, the others are not worth their time.
            if (exact is None or (custom.make, custom.pick) == exact) and self.remembers(custom):
                customs.append(custom)
                pairs = self.results(custom, *_PIECES[0])
                if any(_gap(rounding.compare(*pair)) <= 10 * rounding.size for pair in pairs):
                    exact = custom.make, custom.pick
        for pieces, side in _PIECES if customs else [((3, 1), "")]:
            self._errors = [] if customs else self._errors
            compared = {
                c: [rounding.compare(*pair) for pair in self.results(c, pieces, side)] for c in customs
            }
            gaps = {c: min(results, key=_gap) for c, results in compared.items() if results}
            if gaps:
                closest = min(gaps.values(), key=_gap)
                yield {"pieces": pieces, "padding": side, **closest}
                if (pieces, side) == _PIECES[0]:  # the rest need only one good way to hand over the cache
                    near = [c for c in gaps if _gap(gaps[c]) <= 10 * max(_gap(closest), rounding.size)]
                    customs = list({(c.counting, c.cuts_tables): c for c in reversed(near)}.values())
            elif self._errors:
                # PyTorch's own error says more than what comes of a custom that the class does not have.
                error, again = min(self._errors, key=lambda raised: type(raised[0]) is not RuntimeError)
                raised = failing.described(error, failing.stated(error, again))
                yield {"pieces": pieces, "padding": side, "raised": raised}

    def idle(self) -> str:
        """The name of an argument for a cache, if the class runs with a useless object there."""
        has_own_kind = any(isinstance(make, functools.partial) for make in self._cache_classes())
        given = {**self._flags, **dict.fromkeys(self._holders, object())}
        is_idle = self._holders and not has_own_kind and self._found.trial.attempt(given) is not None
        return self._holders[0] if is_idle else ""

    def customs(self) -> Iterator[_Custom]:
        picks: list[Pick | None] = [None]
        makes: list[Callable[[], Any]] = [lambda: None]
        if self._holders:
            picks += [lambda rest: rest[:1], lambda rest: rest[-1:], lambda rest: [tuple(rest)]]
            picks += [lambda rest: rest, lambda rest: rest[-1]] if self._holders[1:] else []
            makes += [list, dict, lambda: [None, None], *self._cache_classes()]
            makes += [functools.partial(_repeat, make, self._layers) for make in makes]
        countings = ["number"]
        countings += ["tensor", "start only"] if self._call.named("start", "positions") else []
        countings += ["guessed"] if self._counters() else []
        cuts = [False, True] if self._found.trial.tables.packing else [False]
        return itertools.starmap(_Custom, itertools.product(makes, picks, countings, cuts))

    def _cache_classes(self) -> Iterator[Callable[[], Any]]:
        recipe = dataclasses.replace(self._found.recipe)
        if utils := sys.modules.get("transformers.cache_utils"):
            yield utils.DynamicCache
            yield lambda: utils.EncoderDecoderCache(utils.DynamicCache(), utils.DynamicCache())
        for name, cls in recipe.namespace.items():
            is_cache = isinstance(cls, type) and "cache" in name.lower()
            if is_cache and cls.__module__ == recipe.namespace["__name__"]:
                yield functools.partial(recipe.construct, cls)

    def _counters(self) -> list[str]:
        """Arguments of unknown meaning that may be the start position."""
        return [a.name for a in self._call.named("unused") if type(a.default) is int and a.default == 0]

    def remembers(self, custom: _Custom) -> bool:
        """Whether one piece reaches the next, or the class at least hands out a cache for that."""
        x, memory = self._trial(4).inputs()
        opened = guess(self._decode, custom, _Feeding((3,), "none", x, memory))
        if opened is None:
            return False
        # Attention weights come back too, and have a row and a column for each token.
        is_kept = not self._holders or any(t.shape[-2:] != (3, 3) and t.any() for t in _held(opened[1]))
        for masking in ("none", "piece")[: 1 + is_kept]:
            feeding = _Feeding((3, 1), masking, x, memory)
            if first := self._decoded(custom, feeding, is_kept):
                other = dataclasses.replace(feeding, x=torch.cat([x[:, :3].roll(1, 0), x[:, 3:]], 1))
                (output, cache), (moved, _) = first, guess(self._decode, custom, other) or first
                holds_several = custom.pick and len(list(tensors_in(cache))) > 1
                is_handed_out = bool(holds_several) and not isinstance(cache[0], Tensor)
                return is_handed_out or not torch.equal(output[:, 3:].nan_to_num(), moved[:, 3:].nan_to_num())
        return False

    def _decoded(
        self, custom: _Custom, feeding: _Feeding, is_owed: bool = True
    ) -> tuple[Tensor, Caches] | None:
        """As _decode. An error is kept if the class was given back a cache that it had filled."""
        decode = functools.partial(self._decode, custom, feeding)
        result = attempt(decode)
        if isinstance(result, Exception) and is_owed and not isinstance(result, Unsupported):
            self._errors.append((result, decode))
        return None if isinstance(result, Exception) else result

    def results(self, custom: _Custom, pieces: Sequence[int], side: str) -> Iterator[tuple[Tensor, Tensor]]:
        """The pieces' outputs and the full pass at the real tokens, for each custom of masking that runs."""
        trial = self._trial(sum(pieces))
        hidden = torch.zeros(trial.batch, trial.length, dtype=torch.bool)
        for example in range(1, trial.batch) if side else ():  # the first piece's rows have unequal lengths
            count = min(example, 2)
            hidden[example, slice(count) if side == "left" else slice(pieces[0] - count, pieces[0])] = True
        causal = self._causal(trial, hidden)
        full = trial.attempt(causal) if causal is not None or (self._layers == 1 and not side) else None
        if full is None:
            return
        # Without a causal mask, only the last piece of a single layer sees what it sees in a full pass.
        compared = ~hidden & (torch.arange(trial.length) >= (trial.length - pieces[-1]) * (causal is None))
        is_stepwise, is_causal = max(pieces[1:]) == 1, self._found.is_causal
        unmasked = ["none", *(["own padding"] if side else [])]
        stages = [unmasked, ["piece", "square"]]
        if causal is not None and not (is_causal and is_stepwise):
            stages = [["piece", "square", "flag", *(unmasked if is_causal or is_stepwise else [])]]
        for maskings in stages[: 1 if causal is None else None]:
            feedings = (_Feeding(pieces, way, *trial.inputs(), hidden) for way in maskings)
            outputs = [decoded[0] for feeding in feedings if (decoded := self._decoded(custom, feeding))]
            yield from ((output[compared], full[compared]) for output in outputs)
            if outputs:
                return

    def _trial(self, length: int) -> Trial:
        return dataclasses.replace(self._found.trial, length=length)

    def _causal(self, trial: Trial, hidden: Tensor | None) -> dict[str, Any] | None:
        """The masks of a first piece, or of a full pass."""
        wanted = Wanted(True, padding=_padding(hidden, slice(trial.length)))
        try:
            return self._masker.ways(wanted, trial.sizes(is_cross=True), torch.float32)[0]
        except Unsupported:
            return None

    def _decode(self, custom: _Custom, feeding: _Feeding) -> tuple[Tensor, Caches]:
        x, memory = feeding.x, feeding.memory
        self._found.trial.restart()
        caches: Caches = [custom.make() for _ in self._holders]
        outputs, start = [], 0
        for size in feeding.pieces:
            trial = self._trial(size)
            places = range(0 if custom.cuts_tables else start, start + size)
            extra = {
                **trial.supplied(places, trial.batch, torch.float32),
                **self._flags,
                **dict(zip(self._holders, caches)),
                **self._positions(custom.counting, start, size),
                **(self._masks(feeding, start, size) if start else self._causal(trial, feeding.hidden) or {}),
            }
            with trial.instance.running(is_inference=True):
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
        starts = [a.name for a in self._call.named("start")]
        positions = [a.name for a in self._call.named("positions") if counting != "start only"]
        return {
            **dict.fromkeys(starts, places if counting == "tensor" else start),
            **dict.fromkeys(positions, places.expand(self._found.trial.batch, -1)),
            **dict.fromkeys(self._counters() if counting == "guessed" else [], start),
        }

    def _masks(self, feeding: _Feeding, start: int, size: int) -> dict[str, Any]:
        """The masks of a piece that follows others. A class may want the piece's rows, or cut them itself."""
        own, end = [argument for argument in self._found.masks if not argument.is_cross], start + size
        masking = feeding.masking
        rows, keys = end if masking == "square" else size, size if masking == "own padding" else end
        attention = Mask(causal_mask(end).bias[:, :, -rows:], "T") if masking in ("piece", "square") else None
        routed = masks.route(own, attention, _padding(feeding.hidden, slice(end - keys, end)))
        sizes = self._found.trial.batch, self._found.trial.heads, rows, keys
        written = (a for a in own if a.required or a.name in routed)
        values: dict[str, Any] = {a.name: a.write(routed.get(a.name), sizes) for a in written}
        if masking == "flag":
            if self._masker.flag is None or not self._masker.flag_acts_alone:
                raise Unsupported("the class has no causal flag")
            values[self._masker.flag] = True
        return values


def _padding(hidden: Tensor | None, keys: slice) -> Mask | None:
    if hidden is None or not hidden.any():
        return None
    return Mask.from_pytorch(hidden[:, keys], len(hidden), is_padding=True)


def _held(value: Any, depth: int = 5) -> Iterator[Tensor]:
    """The tensors inside a cache of any kind."""
    if isinstance(value, Tensor):
        yield value
    elif depth:
        fields = value if isinstance(value, (tuple, list, Mapping)) else getattr(value, "__dict__", ())
        for item in fields.values() if isinstance(fields, Mapping) else fields:
            yield from _held(item, depth - 1)


def _repeat(make: Callable[[], Any], layers: int) -> list[Any]:
    return [make() for _ in range(layers)]


def _beside_output(result: Any) -> list[Any]:
    """What came back with the output, which is the first tensor of three axes. A loss is left out too."""
    fields = result if isinstance(result, (tuple, list, Mapping)) else vars(result)
    items = list(fields.values() if isinstance(fields, Mapping) else fields)
    items.pop(next(i for i, item in enumerate(items) if isinstance(item, Tensor) and item.dim() == 3))
    return [item for item in items if item is not None and not (isinstance(item, Tensor) and not item.dim())]
