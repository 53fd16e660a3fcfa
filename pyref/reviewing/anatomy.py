"""Reads from a Graph what kind of block a class is, its settings, and the role of each parameter."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any, Union

import torch
from torch import Tensor

from reviewing import CannotInfer
from reviewing.graph import Context, Embedding, Gate, Graph, Input, Norm, Normed, Parameter, Projection
from reviewing.wiring import Attention, FeedForward, Linear, Wiring

Sublayer = Union[Attention, FeedForward]


@dataclasses.dataclass
class Anatomy:
    config: dict[str, Any] = dataclasses.field(default_factory=dict)  # under the keys of config.json
    # For each of PyTorch's weights, the labels of the parameters that play its part, or 0.
    roles: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    offsets: dict[str, float] = dataclasses.field(
        default_factory=dict
    )  # what the class adds to a stored gain
    # Gains and shifts that have no role, with the value that makes them do nothing.
    spares: list[tuple[Tensor, float]] = dataclasses.field(default_factory=list)
    attentions: list[Attention] = dataclasses.field(default_factory=list)
    positions_first: bool = False  # whether a model adds its positions along the first axis of the ids
    head_biases: int = 0
    notes: list[str] = dataclasses.field(default_factory=list)


def dissect(graph: Graph, settings: Mapping[str, Any]) -> Anatomy:
    wiring = Wiring(graph)
    sublayers = _sublayers(graph, wiring)
    pattern = "".join("A" if isinstance(sublayer, Attention) else "F" for sublayer in sublayers)
    if not re.fullmatch("(AF)+|(AAF)+", pattern):
        raise CannotInfer(_describe_pattern(pattern))
    size = pattern.index("F") + 1
    embeddings = graph.of_kind(Embedding)
    norms = _norms(graph)
    norm_first = any(norm.output and norm.output.start < sublayers[0].start for norm in norms)
    placed, final = _place_norms(norms, sublayers, norm_first)
    is_stack = bool({"num_layers", "final_norm"} & settings.keys()) or "stack" in settings.get("layer", "")
    is_stack |= len(sublayers) > size or bool(embeddings) or (bool(final) and _is_listed(graph, sublayers))

    anatomy = Anatomy(attentions=[sublayer for sublayer in sublayers if isinstance(sublayer, Attention)])
    anatomy.config = {"layer": "encoder" if size == 2 else "decoder", "norm_first": norm_first}
    _add_sizes(anatomy, sublayers[0], sublayers[size - 1])
    for index, (sublayer, norm) in enumerate(zip(sublayers, placed)):
        prefix, place = f"layers.{index // size}." if is_stack else "", index % size + 1
        if isinstance(sublayer, Attention):
            _add_attention(anatomy, prefix + ("self_attn" if place == 1 else "multihead_attn"), sublayer)
        else:
            _add_feed_forward(anatomy, graph, prefix, sublayer)
        _add_norm(anatomy, f"{prefix}norm{place}", norm)
        _add_layer_scale(anatomy, graph, f"{prefix}scale{place}.weight", sublayer, norms)
    if is_stack:
        anatomy.config["layer"] += "_stack"
        anatomy.config.update(num_layers=len(sublayers) // size, final_norm=final is not None)
        if final and settings.get("final_norm", True):
            _add_norm(anatomy, "norm", final)
    if embeddings:
        _add_model(anatomy, graph, wiring, embeddings)

    anatomy.roles = {name: labels for name, labels in anatomy.roles.items() if labels.any()}
    anatomy.config["bias"] = any(name.endswith("bias") for name in anatomy.roles)
    if norms and not any(norm.centres for norm in norms):
        anatomy.config["norm"] = "rms"
    epsilons = collections.Counter(norm.eps for norm in norms if norm.eps)
    anatomy.config["layer_norm_eps"] = epsilons.most_common(1)[0][0] if epsilons else 0.0 if norms else 1e-5
    for norm in (node.norm for node in graph.of_kind(Normed)):
        spare = [(norm.gain, 1 - norm.gain_offset), (norm.shift, 0.0)]
        anatomy.spares += [(labels, value) for labels, value in spare if labels is not None]
    return anatomy


def _sublayers(graph: Graph, wiring: Wiring) -> list[Sublayer]:
    projections = graph.of_kind(Projection)
    sublayers: list[Sublayer] = []

    def group(node: Any) -> tuple[Any, ...]:
        values = graph.latest(node.right)
        return type(node), node.depth, isinstance(values, Projection) and _is_memory(values.source)

    downs = [node for node in projections if isinstance(node.source, (Projection, Gate))]
    steps = sorted([*graph.of_kind(Context), *downs], key=lambda node: node.start)
    for _, run in itertools.groupby(steps, group):
        nodes = list(run)
        if contexts := [node for node in nodes if isinstance(node, Context)]:
            sublayers.append(wiring.attention(contexts, [p for p in projections if p.source in contexts]))
        else:
            sublayers.append(wiring.feed_forward([node for node in nodes if isinstance(node, Projection)]))
    return sublayers


def _is_memory(node: Any) -> bool:
    return isinstance(node, Input) and node.is_memory


def _describe_pattern(pattern: str) -> str:
    if re.fullmatch("(AF)+(AAF)+", pattern):
        return "it holds both an encoder and a decoder, which are reviewed one at a time"
    steps = ", ".join({"A": "attention", "F": "feed-forward"}[step] for step in pattern[:8])
    return (
        f"one call runs: {steps or 'neither attention nor a feed-forward network'}. A block is one "
        "attention, or two in a decoder, and then a feed-forward network of two linear layers"
    )


def _is_listed(graph: Graph, sublayers: Sequence[Sublayer]) -> bool:
    """Whether the only layer is the first of a list, and so a stack of one."""
    first, last = sublayers[0], sublayers[-1]
    assert isinstance(first, Attention) and isinstance(last, FeedForward)
    owners = [graph.latest(labels) for labels in (first.q.weight, last.down.weight)]
    lists = {re.sub(r"(\.0\.).*", r"\1", owner.name) for owner in owners if isinstance(owner, Parameter)}
    return len(lists) == 1 and lists.pop().endswith(".0.")


def _norms(graph: Graph) -> list[Norm]:
    """The norms of the residual stream, in order. Those of the memory, or inside attention, have no role."""
    sources = {node.source for node in graph.of_kind(Projection)}
    inner = {
        owner
        for context in graph.of_kind(Context)
        for scores in graph.owners(context.left)
        for operand in (getattr(scores, "left", context.right), getattr(scores, "right", context.right))
        for owner in graph.owners(operand)
    }
    found: dict[Any, Norm] = {}
    for node in graph.of_kind(Normed):
        norm = node.norm
        if not _is_memory(norm.source) and (node in sources or node not in inner):
            # attn(norm(x), norm(x), norm(x)) is one norm.
            found.setdefault((norm.source, None if norm.gain is None else int(norm.gain[0])), norm)
    return list(found.values())


def _place_norms(
    norms: list[Norm], sublayers: Sequence[Sublayer], norm_first: bool
) -> tuple[Sequence[Norm | None], Norm | None]:
    """Each sublayer's norm, and the final one."""

    def between(start: float, end: float) -> list[Norm]:
        return [norm for norm in norms if norm.output and start < norm.output.start < end]

    trailing = between(sublayers[-1].end, torch.inf)
    starts = [*(sublayer.start for sublayer in sublayers), torch.inf]
    gaps = [between(end, start) for end, start in zip([0, *(sublayer.end for sublayer in sublayers)], starts)]
    placed: Sequence[Norm | None]
    if len(norms) - len(sublayers) in (0, bool(trailing)):
        placed = norms[: len(sublayers)]  # in order, which also suits a mixture of pre-norm and post-norm
    elif norm_first:
        placed = [gap[-1] if gap else None for gap in gaps[:-1]]
    else:
        placed = [gap[0] if gap else None for gap in gaps[1:]]
    return placed, trailing[-1] if trailing and trailing[-1] not in placed else None


def _add_sizes(anatomy: Anatomy, attention: Sublayer, network: Sublayer) -> None:
    assert isinstance(attention, Attention) and isinstance(network, FeedForward)
    (inner, width), head_dim = attention.q.weight.shape, attention.head_dim
    config = anatomy.config
    config.update(d_model=width, nhead=max(inner // head_dim, 1), dim_feedforward=len(network.up.weight))
    if inner != width:
        config["head_dim"] = head_dim
    if len(attention.k.weight) != inner:
        config["num_kv_heads"] = len(attention.k.weight) // head_dim
    if attention.rope:
        config["rope"] = attention.rope
    nearest = "relu" if "relu" in network.activation else "gelu"
    config["activation"] = "swiglu" if network.gate else nearest
    if network.activation != ("silu" if network.gate else nearest):
        anatomy.notes.append(f"The feed-forward activation is closest to: {network.activation}.")


def _add_linear(anatomy: Anatomy, name: str, linear: Linear | None) -> None:
    if linear:
        anatomy.roles.update({f"{name}.weight": linear.weight, f"{name}.bias": linear.bias})


def _add_attention(anatomy: Anatomy, name: str, attention: Attention) -> None:
    parts = attention.q, attention.k, attention.v
    if len({part.weight.shape[1] for part in parts}) > 1:
        raise CannotInfer("its queries, keys and values are projected from inputs of different widths")
    anatomy.roles[f"{name}.in_proj_weight"] = torch.cat([part.weight for part in parts])
    anatomy.roles[f"{name}.in_proj_bias"] = torch.cat([part.bias for part in parts])
    _add_linear(anatomy, f"{name}.out_proj", attention.out)
    if attention.out is None:
        anatomy.notes.append(f"{name} has no output projection.")


def _add_feed_forward(anatomy: Anatomy, graph: Graph, prefix: str, network: FeedForward) -> None:
    up, gate = network.up, network.gate
    owner = graph.latest(up.weight)
    if gate and isinstance(owner, Parameter) and re.search(r"\b(gate_proj|linear_gate)\b", owner.name):
        up, gate = gate, up  # these names are claims: checkpoints put the activated half there
    _add_linear(anatomy, f"{prefix}linear_gate", gate)
    _add_linear(anatomy, f"{prefix}linear1", up)
    _add_linear(anatomy, f"{prefix}linear2", network.down)


def _add_norm(anatomy: Anatomy, name: str, norm: Norm | None) -> None:
    if norm is None:
        anatomy.notes.append(f"No norm runs where PyTorch has {name}.")
        return
    for key, labels in (("weight", norm.gain), ("bias", norm.shift)):
        if labels is not None and len(labels) == anatomy.config["d_model"]:
            anatomy.roles[f"{name}.{key}"] = labels
        elif labels is not None:
            anatomy.notes.append(f"{name}.{key} has {len(labels)} value(s), and not one for each feature.")
    anatomy.offsets[f"{name}.weight"] = norm.gain_offset


def _add_layer_scale(
    anatomy: Anatomy, graph: Graph, name: str, sublayer: Sublayer, norms: list[Norm]
) -> None:
    for node, labels in graph.gains:
        is_of_norm = any(norm.gain is not None and torch.equal(norm.gain, labels) for norm in norms)
        if node.start == sublayer.end and not is_of_norm:
            anatomy.roles[name] = labels
            anatomy.config["layer_scale"] = "scalar" if len(labels) == 1 else "channel"


def _add_model(anatomy: Anatomy, graph: Graph, wiring: Wiring, embeddings: list[Embedding]) -> None:
    embedding, head = embeddings[0], graph.output
    (vocabulary, width), config = embedding.table.shape, anatomy.config
    is_headed = isinstance(head, Projection) and head.shape[-1] == vocabulary
    if not isinstance(head, Projection) or not is_headed or config["layer"] != "encoder_stack":
        raise CannotInfer("it takes token ids and is no decoder-only model with logits, so review its layers")
    _, linear = wiring.consume([head])
    tied = torch.equal(linear.weight, embedding.table)
    config.update(layer="gpt", vocab_size=vocabulary, tie_weights=tied)
    anatomy.roles["embed_tokens.weight"] = embedding.table
    if not tied:
        anatomy.roles["head.weight"] = linear.weight
    if linear.bias.any():
        anatomy.spares.append((linear.bias, 0.0))
        anatomy.head_biases = vocabulary
        anatomy.notes.append(
            "The head has a bias, which the reference lacks. It was set to 0 and not counted."
        )
    added = embedding.positions
    anatomy.positions_first = added is None or not torch.equal(added[0], added[-1])
    if added is not None and not embedding.adds_constant and (table := graph.latest(added)):
        anatomy.roles["embed_positions.weight"] = table.labels().view(-1, width)
        config["context"] = table.labels().numel() // width
    else:
        config["positions"] = "none" if added is None else "sinusoidal"
    if embedding.scale != 1:
        config["scale_embeddings"] = True
