"""Chooses the cases of a build, from its reference alone."""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from pyref.against.cases import sides, structure
from pyref.against.cases.builds import Build
from pyref.against.cases.inputs import ALONE, DECODED, OWN, Input, generator
from pyref.against.cases.subject import Subject
from pyref.against.trace.parts import is_norm
from pyref.against.weights.pairing import QUIET
from pyref.base.errors import Refusal, guess
from pyref.subject.calling import role_of

# The builds that are there for their size alone. The others are sent enough tokens to cross a window.
_OF_SIZE = ("many-heads", "wide")
# llama.cpp takes other kernels from 32 tokens on.
_SHORT_PROMPT, _LONG_PROMPT = 11, 37
# A prompt is stretched past a window only within these tokens, multiplications and logits.
_MOST_PROMPT, _PROMPT_PRODUCTS, _PROMPT_LOGITS = 600, 1e10, 7e6
_HOLDS_INTEGERS = re.compile(r"(idx|ids|index|indices|label|class|step|time)s?$")


def inputs(build: Build, is_longest: bool) -> list[Input]:
    """One build of a review has the longest inputs."""
    if build.request.is_trace:
        return [_own(build, build.inputs.each("own-inputs", 2, 9)[-1])]
    if build.request.is_gguf:
        return _prompts(build)
    chosen = list(_of_usual(build)) if build.name == "usual" else []
    if build.name in _OF_SIZE:
        chosen = build.inputs.each(build.name, 2, 9, is_extreme=True)
    elif build.name not in ("usual", "long"):
        whole = build.inputs.each(build.name, 2, 70, is_extreme=True)
        padded = build.inputs.each(f"{build.name}-left-padding", 3, 70, side="left", is_extreme=True)
        chosen = [*whole, *(input for input in padded if input.padding is not None)]
        chosen += [_in_pieces(input) for input in chosen if input.is_causal and not build.is_for_class]
    return [*chosen, *(build.inputs.longest() if is_longest else ())]


def _prompts(build: Build) -> list[Input]:
    """A few single sequences, since every step of each is followed."""
    reference, (short,) = build.reference, build.inputs.each("short", 1, _SHORT_PROMPT)
    if not short.is_causal:
        raise Refusal(f"a GGUF file is compared with a causal language model, and {reference.name} is none")
    vocabulary = sides.stated(reference).get("vocab_size", 1)
    affordable = min(_PROMPT_PRODUCTS / reference.first.size(), _PROMPT_LOGITS / vocabulary, _MOST_PROMPT)
    lengths = [length + _SHORT_PROMPT for length in structure.lengths(reference).values()]
    crossing = max((length for length in lengths if length <= affordable), default=0)
    (long,) = build.inputs.each("long", 1, max(crossing, _LONG_PROMPT))
    # The first piece of the short one is a prompt too.
    chosen = [long, _then_decoded(short), *([_then_decoded(long)] if crossing else [])]
    chosen += [_own(build, dataclasses.replace(short, name="own-inputs"))] if build.request.given else []
    if any(input.sizes()[1] <= DECODED for input in chosen):
        raise Refusal(f"the steps of a GGUF file can be told apart only with more than {DECODED} tokens")
    return chosen


def _then_decoded(input: Input) -> Input:
    return _variant(input, "cached", chunks=(input.sizes()[1] - DECODED, 1, 1, DECODED - 2))


def _of_usual(build: Build) -> Iterator[Input]:
    request, usual = build.request, list(build.inputs.usual())
    basics = [input for input in usual if input.is_basic]
    likes = build.inputs.each("own-inputs", 2, 9)
    own = {input.name: input for input in (_own(build, like) for like in likes if request.given)}
    yield from (*usual, *own.values(), *_repeats(build, basics))
    build.load("usual")
    yield from guess(list, _exercised(build.reference, basics)) or ()
    if request.settings.get("gradients", build.is_for_class and request.dtype is torch.float32):
        # Every other one has no padding, or has it on the right.
        yield from (_variant(input, "gradients", has_gradients=True) for input in basics[::2])
    # Float32 shows an eps of the usual size in other cases.
    eps = sides.stated(build.reference).get("layer_norm_eps") or 1
    is_half = request.dtype is not torch.float32
    if (is_half or eps < 1e-8) and not build.reference.is_checkpoint:
        yield from _near_eps(build, QUIET if is_half else eps**0.5)
    for input in (build.inputs.for_matching(), *own.values()) if build.loaded else ():
        yield _variant(input, "as-loaded", weights="loaded")
    yield from _of_a_class(basics) if build.is_for_class else _decoded(build, usual)


def _variant(input: Input, suffix: str, **fields: object) -> Input:
    return dataclasses.replace(input, name=f"{input.name}-{suffix}", is_basic=False, **fields)  # type: ignore[arg-type]


def _repeats(build: Build, basics: list[Input]) -> Iterator[Input]:
    """The first inputs again, each after the others on one instance, and one example of the first."""
    firsts = basics[: 4 if build.is_for_class else 1]
    for index, first in enumerate(firsts):
        # What leaks is often kept by shape, so the last calls have this one's, with and without a mask.
        alike = (build.inputs.sized(*first.sizes(), side) for side in ("left", ""))
        earlier = *firsts[index + 1 :], *firsts[:index], *alike
        yield _variant(first, "again", repeats=first.name, after=earlier)
    batch, _ = basics[0].sizes()
    if batch > 1 and "batch" not in build.request.settings:
        yield _variant(basics[0].example(batch - 1), "alone", repeats=basics[0].name, trait=ALONE)


def _of_a_class(basics: list[Input]) -> Iterator[Input]:
    """The same again as inference runs it, and with the masks given in each other way."""
    yield from (_variant(input, "no-grad", repeats=input.name, is_inference=True) for input in basics)
    for input, way in itertools.product(basics[::2], (1, 2)):
        if input.has_masks():
            yield _variant(input, f"way-{way + 1}", way=way, is_extreme=True)


def _decoded(build: Build, usual: list[Input]) -> Iterator[Input]:
    """Pieces for a program's cache, the simplest first. The truth is the full pass."""
    causal = [input for input in usual if input.is_causal and input.sizes()[1] > DECODED]
    if not causal:
        return
    prefilled = build.inputs.each("padded-prefill", 3, 13, side="prefill")[-1]
    left = [input for input in causal if "padding on the left" in input.traits()]
    long = [input for input in causal if input.is_extreme and input.padding is None and input.sizes()[0] == 1]
    yield dataclasses.replace(_in_pieces(causal[0]), name="cached", is_extreme=False)
    yield from map(_in_pieces, [*left[:1], prefilled, *long[:1], *left[1:2]])


def _in_pieces(input: Input) -> Input:
    """A long one also has a later piece of several windows."""
    _, length = input.sizes()
    pieces = (length // 2, 1, 1, length - length // 2 - 2) if length > 64 else (length - DECODED, 1, 1, 3)
    return _variant(input, "cached", chunks=pieces, is_extreme=True)


def _near_eps(build: Build, scale: float) -> Iterator[Input]:
    """For each norm, an input at which its eps counts: all before it is tiny, and nothing after."""
    tape = guess(build.reference.tape, build.inputs.sized(2, 9), torch.float32)
    steps = tape.steps if tape else []
    norms = [step for step in steps if is_norm(step)]
    for number, norm in enumerate(dict.fromkeys([*norms[:5], *norms[-1:]])):
        first = next(step for step in steps if step.site.module.startswith(norm.site.module))
        kind = f"quiet{number + 1}"
        build.quiet[kind] = {name: scale for step in steps[: steps.index(first)] for name in step.used}
        yield build.inputs.each(f"near-eps-{number + 1}", 2, 9, scale=scale, weights=kind)[0]


def _own(build: Build, like: Input) -> Input:
    """The user's inputs, as a sequence where they are one, so that each side takes them its own way."""
    given, found = build.request.given, build.reference.runnable
    like = dataclasses.replace(like, trait=OWN)
    if found and list(given) == [found.trial.call.arguments[0].name] and like.memory is None:
        (x,) = given.values()
        return dataclasses.replace(like, x=x if found.trial.batch_first else x.transpose(0, 1))
    if not found and like.x is not None and "input_ids" in given and given.keys() <= like.named.keys():
        x, kept = given["input_ids"], given.get("attention_mask")
        padding = None if kept is None or kept.all() else kept == 0
        # A program is sent the same arguments in every case.
        plain = {name: torch.full_like(x, name == "attention_mask") for name in like.named}
        return dataclasses.replace(like, x=x, named={**plain, **given}, padding=padding)
    return Input("own-inputs", named=given, trait=OWN)


def _optional(reference: Subject, example: Input) -> list[str]:
    """The arguments that are None unless they are given, and that no other case is about."""
    filled = reference.arguments(example, torch.float32).keys()
    masks = {mask.name for mask in reference.runnable.masks} if reference.runnable else set()
    unset = [name for name, p in reference.parameters().items() if p.default is None]
    free = [name for name in unset if name not in {*filled, *masks} and not name.endswith("embeds")]
    roles = [None, "boundaries", "targets", *([] if reference.runnable else ["positions"])]
    return [name for name in free if role_of(name) in roles]


def _exercised(reference: Subject, basics: Sequence[Input]) -> Iterator[Input]:
    """For each kind of value that an optional argument responds to, a basic input with such a value."""
    for name in _optional(reference, basics[0]):
        for number, kind in enumerate(_kinds(name, basics)):
            if input := next((input for input in kind if _responds(reference, input)), None):
                label = re.sub(r"[^A-Za-z0-9_]", "-", f"with-{name}-{number + 1}")
                repeated = dataclasses.replace(input, name=label, repeats=input.name)
                yield dataclasses.replace(repeated, is_basic=False, is_extreme=True)


def _responds(reference: Subject, input: Input) -> bool:
    given = guess(reference.answer, input, torch.float32)
    plain = given and reference.answer(dataclasses.replace(input, options={}), torch.float32)
    if not given or not plain or given["output"].shape != plain["output"].shape:
        return False
    has_more = given.keys() > plain.keys()
    return has_more or not torch.allclose(given["output"], plain["output"], atol=1e-4, equal_nan=True)


def _kinds(name: str, basics: Sequence[Input]) -> Iterator[Iterator[Input]]:
    """Each kind is a series of guesses, of which the first that has an effect is kept."""
    first, role, random = basics[0], role_of(name), generator(0, name)
    data = first.data()[0]
    (batch, length), width = first.sizes(), data.shape[-1]
    single = next((input for input in basics if input.sizes()[0] == 1), None)
    # A model of transformers takes a gap in the positions for a new document, unless it is given a mask.
    padded = next((input for input in basics if input.padding is not None), None)

    def given(input: Input | None, *values: Tensor) -> Iterator[Input]:
        return (dataclasses.replace(input, options={name: value}) for value in values) if input else iter(())

    if role == "boundaries" or name.endswith("seq_idx"):
        end = single.sizes()[1] if single else 0
        starts = torch.tensor(sorted({0, end // 4, end // 4 + 1, end}), dtype=torch.int32)
        documents = torch.bucketize(torch.arange(end), starts[1:], right=True).int()[None]
        yield given(single, starts if role else documents)
    elif role == "positions":
        rows, columns = padded.sizes() if padded else (0, 0)
        yield given(padded, torch.arange(columns) * 3 + torch.arange(rows)[:, None])
        yield given(first, torch.randint(30, (3, batch, length), generator=random))  # time, row and column
    elif role == "targets":
        labels = torch.randint(2, 6, (batch, length), generator=random)
        labels[0, length // 2 :] = -100  # so that the rows have unequal numbers of targets
        yield given(first, labels, torch.arange(batch) % 2)
    else:
        shapes = [data.shape, (batch, width), (batch, 1, width), (width,), (batch,)]
        floats = [torch.randn(shape, generator=random).bfloat16().float() for shape in shapes]
        integers = [torch.randint(2, (batch, length), generator=random), torch.arange(batch)]
        yield given(first, *(integers + floats if _HOLDS_INTEGERS.search(name) else floats + integers))
