"""Finds the place of each norm in a Graph."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import torch

from pyref.flow.graph import Context, Embedding, Graph, Input, Node, Norm, Normed, Projection, Sum
from pyref.lift.wiring import Sublayer


@dataclasses.dataclass
class Placement:
    main: Sequence[Norm | None]  # one for each sublayer: before it, or after its sum
    after: Sequence[Norm]  # one for each sublayer's result, or none at all
    final: Norm | None
    norm_first: bool
    stray: list[Norm]


def of_the_stream(graph: Graph) -> list[Norm]:
    """The norms in order, without those inside attention."""
    sources = {node.source for node in graph.of_kind(Projection)}
    inner = {
        owner
        for context in graph.of_kind(Context)
        for scores in graph.owners(context.left)
        for operand in (getattr(scores, "left", context.right), getattr(scores, "right", context.right))
        for owner in graph.owners(operand)
    }
    found: dict[tuple[Node, int | None], Norm] = {}
    for node in graph.of_kind(Normed):
        if node in sources or node not in inner:
            # attn(norm(x), norm(x), norm(x)) is one norm.
            found.setdefault((node.norm.source, identity(node.norm)), node.norm)
    return list(found.values())


def identity(norm: Norm) -> int | None:
    return None if norm.gain is None else int(norm.gain[0])


def is_memory(node: Node | None) -> bool:
    return isinstance(node, Input) and node.is_memory


def is_summed(graph: Graph, node: Node | None) -> bool:
    return any(node in total.terms for total in graph.of_kind(Sum))


def of_embeddings(graph: Graph, norms: Sequence[Norm], first: Sublayer, has_head: bool) -> Norm | None:
    """A first norm that is not the first layer's. Under a head, one alone that feeds the skip is a slip."""
    leading = [norm for norm in norms if norm.output and norm.output.start < first.start]
    if not leading or not isinstance(leading[0].source, Embedding):
        return None
    return leading[0] if is_summed(graph, leading[0].output) and (leading[1:] or not has_head) else None


def place(graph: Graph, norms: list[Norm], sublayers: Sequence[Sublayer], is_parallel: bool) -> Placement:
    results = {norm.source.start: norm for norm in norms if is_summed(graph, norm.output)}
    after = [results[sublayer.end] for sublayer in sublayers if sublayer.end in results]
    after = after if len(after) == len(sublayers) else []
    norms = [norm for norm in norms if norm not in after]

    def between(start: float, end: float) -> list[Norm]:
        return [norm for norm in norms if norm.output and start < norm.output.start < end]

    ends = [0, *(sublayer.end for sublayer in sublayers)]
    gaps = [between(end, start) for end, start in zip(ends, [*(s.start for s in sublayers), torch.inf])]
    trailing, norm_first = between(max(ends), torch.inf), bool(gaps[0] or after)
    main: Sequence[Norm | None]
    if is_parallel or after:
        main = [s.entry.norm if isinstance(s.entry, Normed) else None for s in sublayers]
    elif len(norms) - len(sublayers) in (0, bool(trailing)):
        main = norms[: len(sublayers)]  # in order, which also suits a mixture of pre-norm and post-norm
    elif norm_first:
        main = [gap[-1] if gap else None for gap in gaps[:-1]]
    else:
        main = [gap[0] if gap else None for gap in gaps[1:]]
    final = trailing[-1] if trailing and trailing[-1] not in main else None
    return Placement(main, after, final, norm_first, [n for n in norms if n not in main and n is not final])
