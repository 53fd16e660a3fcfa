"""Reads from a Graph what kind of block a class is, its settings, and the role of each parameter."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from pyref.base.errors import Refusal
from pyref.base.lines import Origin, at
from pyref.base.vocabulary import GATED
from pyref.flow.graph import Context, Embedding, Gate, Graph, Norm, Normed, Parameter, Projection, Sum
from pyref.lift import designs, norms, positions
from pyref.lift.wiring import Attention, FeedForward, Linear, Sublayer, Wiring

# The words of the key "biases", and how the names of their weights end.
_BIASED = {"qkv": "in_proj_", "out": "out_proj.", "up": "linear(1|_gate).", "down": "linear2."}
_BIASED.update(norm=r"norm\d?.", head="head.")


@dataclasses.dataclass
class Anatomy:
    graph: Graph
    config: dict[str, Any] = dataclasses.field(default_factory=dict)  # under the keys of config.json
    is_another_design: bool = False
    # For each of PyTorch's weights, the labels of the parameters that play its part, or 0.
    roles: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    origins: dict[str, Origin | None] = dataclasses.field(default_factory=dict)  # by the reference's paths
    # The gains to which the class adds 1, and the reference does not.
    offsets: list[str] = dataclasses.field(default_factory=list)
    # Gains and shifts that have no role, with the value that makes them do nothing.
    spares: list[tuple[Tensor, float]] = dataclasses.field(default_factory=list)
    beside: list[str] = dataclasses.field(default_factory=list)  # parameters of other outputs, as a pooler's
    attentions: list[Attention] = dataclasses.field(default_factory=list)
    norms: dict[str, Norm] = dataclasses.field(default_factory=dict)
    positions_first: bool = False  # whether a model adds its positions along the first axis of the ids
    head_biases: int = 0
    notes: list[str] = dataclasses.field(default_factory=list)
    lacks_a_norm: bool = False


def dissect(graph: Graph, settings: Mapping[str, Any], is_another_design: bool | None = None) -> Anatomy:
    """Another build of a class that is already known is told whether that is another design."""
    wiring, anatomy = Wiring(graph), Anatomy(graph)
    sublayers = _sublayers(graph, wiring)
    pattern = "".join("A" if isinstance(sublayer, Attention) else "F" for sublayer in sublayers)
    if not re.fullmatch("A|(AF)+|(AF)*(AAF)+", pattern):
        raise Refusal(_describe_pattern(pattern, sublayers))
    anatomy.attentions = [sublayer for sublayer in sublayers if isinstance(sublayer, Attention)]
    _add_attention_settings(anatomy, anatomy.attentions[0])
    stream, stray = norms.of_the_stream(graph), []
    if pattern == "A":
        _add_attention_alone(anatomy, stream)
    elif (encoded := pattern.find("AA")) > 0:
        stray = _add_halves(anatomy, sublayers, encoded, stream)
    else:
        stream = [norm for norm in stream if not norms.is_memory(norm.source)]
        stray = _add_layers(anatomy, sublayers, stream, settings, "")
    if embeddings := graph.of_kind(Embedding):
        _add_model(anatomy, wiring, embeddings[0])
    _add_norm_settings(anatomy)

    config = anatomy.config
    anatomy.is_another_design = designs.is_another(config) if is_another_design is None else is_another_design
    if anatomy.is_another_design and stray:
        raise Refusal(f"the norm{at(stray[0].output)} has no place in any design that is known here")
    _add_norms(anatomy, {**(config if anatomy.is_another_design else designs.plain(config)), **settings})
    anatomy.roles = {name: labels for name, labels in anatomy.roles.items() if labels.any()}
    _add_biases(anatomy)
    for norm in (node.norm for node in graph.of_kind(Normed)):
        spare = [(norm.gain, 1 - norm.gain_offset), (norm.shift, 0.0)]
        anatomy.spares += [(labels, value) for labels, value in spare if labels is not None]
    return anatomy


def _sublayers(graph: Graph, wiring: Wiring) -> list[Sublayer]:
    projections = graph.of_kind(Projection)
    sublayers: list[Sublayer] = []

    def group(node: Any) -> tuple[Any, ...]:
        values = graph.latest(node.right)
        return type(node), node.depth, isinstance(values, Projection) and norms.is_memory(values.source)

    downs = [node for node in projections if isinstance(node.source, (Projection, Gate))]
    steps = sorted([*graph.of_kind(Context), *downs], key=lambda node: node.start)
    for _, run in itertools.groupby(steps, group):
        nodes = list(run)
        if contexts := [node for node in nodes if isinstance(node, Context)]:
            sublayers.append(wiring.attention(contexts, [p for p in projections if p.source in contexts]))
        else:
            sublayers.append(wiring.feed_forward([node for node in nodes if isinstance(node, Projection)]))
    # Branches that read the same input may be computed in either order.
    for i, (first, second) in enumerate(zip(sublayers, sublayers[1:])):
        if isinstance(first, FeedForward) and first.entry.depth == second.entry.depth:
            sublayers[i : i + 2] = second, first
    return sublayers


def _describe_pattern(pattern: str, sublayers: Sequence[Sublayer]) -> str:
    names = {"A": "attention", "F": "feed-forward"}
    steps = ", ".join(names[step] + at(sublayer.last) for step, sublayer in zip(pattern[:8], sublayers))
    return (
        f"one call runs: {steps or 'neither attention nor a feed-forward network'}. A block is one "
        "attention, or two in a decoder, and then a feed-forward network of two linear layers"
    )


def _add_attention_alone(anatomy: Anatomy, stream: Sequence[Norm]) -> None:
    (attention,), config = anatomy.attentions, anatomy.config
    skips = [total for total in anatomy.graph.of_kind(Sum) if attention.entry in total.terms]
    if stream or skips:
        what = f"the norm{at(stream[0].output)}" if stream else f"the skip{at(skips[0])}"
        raise Refusal(f"it has {what}, but no feed-forward network of two linear layers was found")
    if attention.out is None:
        raise Refusal(f"no output projection follows its attention{at(attention.last)}")
    config.update(layer="attention", norm_first=False, activation="relu", dim_feedforward=config["d_model"])
    _add_attention(anatomy, "self_attn", attention)


def _add_halves(anatomy: Anatomy, sublayers: list[Sublayer], encoded: int, stream: list[Norm]) -> list[Norm]:
    """An encoder, and a decoder that attends to it. Returns the norms that have no place."""
    config, encoder, decoder = anatomy.config, sublayers[:encoded], sublayers[encoded:]
    # Between the two lie the encoder's last norm, and the decoder's first, which nothing comes before.
    ends = {norm: decoder[0].start if norm.source.depth else encoder[-1].end for norm in stream}
    early = [norm for norm in stream if norm.output and norm.output.start < ends[norm]]
    stray = _add_layers(anatomy, encoder, early, {}, "encoder.")
    depth = config["num_layers"]
    stray += _add_layers(anatomy, decoder, [n for n in stream if n not in early], {}, "decoder.")
    config.update({} if config["num_layers"] == depth else {"num_decoder_layers": config["num_layers"]})
    config.update(layer="transformer", num_layers=depth)
    anatomy.attentions.sort(key=lambda attention: attention.start < decoder[0].start)
    return stray


def _add_layers(
    anatomy: Anatomy, sublayers: list[Sublayer], stream: list[Norm], settings: Mapping[str, Any], scope: str
) -> list[Norm]:
    """Returns the norms that have no place."""
    config, graph = anatomy.config, anatomy.graph
    size, network = next((i + 1, s) for i, s in enumerate(sublayers) if isinstance(s, FeedForward))
    has_head = isinstance(graph.output, Projection)
    if first := norms.of_embeddings(graph, stream, sublayers[0], has_head):
        anatomy.norms["embed_norm"], stream = first, stream[1:]
    entries = [sublayer.entry for sublayer in sublayers[:size]]
    is_parallel = size == 2 and entries[0].depth == entries[1].depth
    is_parallel &= all(isinstance(entry, Normed) for entry in entries)
    placed = norms.place(graph, stream, sublayers, is_parallel)
    config.update(layer="encoder" if size == 2 else "decoder", norm_first=placed.norm_first)
    if is_parallel:
        is_shared = len({norms.identity(norm) for norm in placed.main[:size] if norm}) == 1
        config["parallel"] = "shared" if is_shared else "separate"
    if placed.after:
        config["branch_norm"] = "sandwich" if any(placed.main) else "after"
    _add_network_settings(anatomy, network)

    is_stack = bool({"num_layers", "final_norm"} & settings.keys()) or "stack" in settings.get("layer", "")
    is_stack |= len(sublayers) > size or bool(graph.of_kind(Embedding) or scope)
    is_stack |= bool(placed.final) and _is_listed(graph, sublayers)
    for index, (sublayer, norm) in enumerate(zip(sublayers, placed.main)):
        prefix, place = f"{scope}layers.{index // size}." if is_stack else "", index % size + 1
        if isinstance(sublayer, Attention):
            _add_attention(anatomy, prefix + ("self_attn" if place == 1 else "multihead_attn"), sublayer)
        elif isinstance(sublayer, FeedForward):
            _add_network(anatomy, prefix, sublayer)
        if placed.after:
            anatomy.norms[f"{prefix}post_norm{place}"] = placed.after[index]
        if norm and not (place == 2 and config.get("parallel") == "shared"):
            anatomy.norms[f"{prefix}norm{place}"] = norm
        elif not norm and config.get("branch_norm") != "after":
            anatomy.lacks_a_norm = True
            anatomy.notes.append(f"No norm runs where PyTorch has {prefix}norm{place}.")
        _add_branch_factor(anatomy, f"{prefix}scale{place}.weight", sublayer, stream)
    if is_stack:
        config["layer"] += "_stack"
        config.update(num_layers=len(sublayers) // size, final_norm=placed.final is not None)
        if placed.final and settings.get("final_norm", True):
            anatomy.norms[f"{scope}norm"] = placed.final
    return placed.stray + ([placed.final] if placed.final and not is_stack else [])


def _is_listed(graph: Graph, sublayers: Sequence[Sublayer]) -> bool:
    """Whether the only layer is the first of a list, and so a stack of one."""
    first, last = sublayers[0], sublayers[-1]
    assert isinstance(first, Attention) and isinstance(last, FeedForward)
    owners = [graph.latest(labels) for labels in (first.q.weight, last.down.weight)]
    lists = {re.sub(r"(\.0\.).*", r"\1", owner.name) for owner in owners if isinstance(owner, Parameter)}
    return len(lists) == 1 and lists.pop().endswith(".0.")


def _add_attention_settings(anatomy: Anatomy, attention: Attention) -> None:
    (inner, width), head_dim, config = attention.q.weight.shape, attention.head_dim, anatomy.config
    config.update(d_model=width, nhead=max(inner // head_dim, 1))
    config.update(positions.rotary(anatomy.graph, attention))
    if inner != width:
        config["head_dim"] = head_dim
    if len(attention.k.weight) != inner:
        config["num_kv_heads"] = len(attention.k.weight) // head_dim
    if norm := attention.q_norm or attention.k_norm:
        config["qk_norm"] = "head" if norm.width == head_dim else "whole"
    bias, table = positions.score_bias(anatomy.graph, attention)
    config.update(bias)
    if table:
        anatomy.roles["relative_bias.weight"] = table.labels()
        if math.isclose(attention.scale, 1):
            config["attention_scale"] = 1.0


def _add_network_settings(anatomy: Anatomy, network: FeedForward) -> None:
    config, function = anatomy.config, network.activation
    # Any other function is compared with the nearest of the commonest, and so found to differ.
    nearest = "relu" if "relu" in function else "silu" if network.gate and function != "gelu" else "gelu"
    is_known = function in GATED or (function == "relu_squared" and not network.gate)
    if not (is_known and network.is_exact):
        anatomy.notes.append(f"The feed-forward activation is closest to: {function}.")
        function = nearest
    config["dim_feedforward"] = len(network.up.weight)
    config["activation"] = GATED[function] if network.gate else function
    if mixture := network.mixture:
        config.update(num_experts=len(mixture.experts), experts_per_token=mixture.per_token)
        config.update({} if mixture.renormalises else {"routing": "plain"})


def _add_norm_settings(anatomy: Anatomy) -> None:
    config = anatomy.config
    inner = [norm for name, norm in anatomy.norms.items() if name.endswith(("q_norm", "k_norm"))]
    outer = [norm for norm in anatomy.norms.values() if norm not in inner] or inner
    if outer and not any(norm.centres for norm in outer):
        config["norm"] = "rms"
    epsilons = collections.Counter(norm.eps for norm in outer if norm.eps)
    config["layer_norm_eps"] = epsilons.most_common(1)[0][0] if epsilons else 0.0 if outer else 1e-5
    if outer and all(norm.gain is None for norm in outer):
        config["norm_gain"] = "none"
    elif outer and all(norm.gain_offset for norm in outer):
        config["norm_gain"] = "offset"
    if not inner:
        return
    if inner[0].centres == ("norm" in config):
        config["qk_norm_kind"] = "layer" if inner[0].centres else "rms"
    if inner[0].eps and inner[0].eps != config["layer_norm_eps"]:
        config["qk_norm_eps"] = inner[0].eps
    if all(norm.gain is None for norm in inner) != (config.get("norm_gain") == "none"):
        config["qk_norm_gain"] = "none" if inner[0].gain is None else "weight"


def _add_norms(anatomy: Anatomy, reference: Mapping[str, Any]) -> None:
    for name, norm in anatomy.norms.items():
        if anatomy.config.get("branch_norm") == "after" and not reference.get("branch_norm"):
            name = name.replace("post_", "")
        anatomy.origins[name] = norm.output.origin if norm.output else None
        is_inner = name.endswith(("q_norm", "k_norm"))
        for key, labels in (("weight", norm.gain), ("bias", norm.shift)):
            if labels is not None and len(labels) == (norm.width if is_inner else anatomy.config["d_model"]):
                anatomy.roles[f"{name}.{key}"] = labels
            elif labels is not None and is_inner:
                raise Refusal(f"the norm{at(norm.output)} has weights of its own for each head")
            elif labels is not None:
                note = f"{name}.{key} has {len(labels)} value(s), and not one for each feature."
                anatomy.notes.append(note)
        if norm.gain_offset and reference.get("norm_gain") is None:
            anatomy.offsets.append(f"{name}.weight")


def _add_biases(anatomy: Anatomy) -> None:
    def having(ending: str) -> list[str]:
        patterns = {part: re.compile(rf"(.*[._])?{stem}{ending}") for part, stem in _BIASED.items()}
        return [part for part, pattern in patterns.items() if any(map(pattern.fullmatch, anatomy.roles))]

    config, biased = anatomy.config, having("bias")
    usual = [part for part in having("weight") if part != "head"]
    if not any(norm.centres for norm in anatomy.norms.values()):
        biased, usual = ([part for part in parts if part != "norm"] for parts in (biased, usual))
    config["bias"] = bool(set(biased) - {"head"})
    if biased and biased != usual:
        config["biases"] = "+".join(biased)
    if "head.bias" in anatomy.roles and not anatomy.is_another_design:
        labels = anatomy.roles.pop("head.bias")
        anatomy.spares.append((labels, 0.0))
        anatomy.head_biases = len(labels)
        note = "The head has a bias, which the reference lacks. It was set to 0 and not counted."
        anatomy.notes.append(note)


def _add_linear(anatomy: Anatomy, name: str, linear: Linear | None) -> None:
    if linear:
        anatomy.roles.update({f"{name}.weight": linear.weight, f"{name}.bias": linear.bias})
        anatomy.origins[name] = linear.origin


def _add_attention(anatomy: Anatomy, name: str, attention: Attention) -> None:
    parts = attention.q, attention.k, attention.v
    if len({part.weight.shape[1] for part in parts}) > 1:
        raise Refusal("its queries, keys and values are projected from inputs of different widths")
    if attention.rope and len(attention.v.weight) != len(attention.k.weight):
        raise Refusal(f"its attention{at(attention.last)} has keys and values of different widths")
    anatomy.roles[f"{name}.in_proj_weight"] = torch.cat([part.weight for part in parts])
    anatomy.roles[f"{name}.in_proj_bias"] = torch.cat([part.bias for part in parts])
    for part, origin in attention.origins.items():
        anatomy.origins[f"{name}.{part}".rstrip(".")] = origin
    _add_linear(anatomy, f"{name}.out_proj", attention.out)
    for part, norm in (("q_norm", attention.q_norm), ("k_norm", attention.k_norm)):
        anatomy.norms.update({f"{name}.{part}": norm} if norm else {})
    if attention.out is None:
        anatomy.notes.append(f"{name} has no output projection.")


def _add_network(anatomy: Anatomy, prefix: str, network: FeedForward) -> None:
    if network.mixture:
        anatomy.roles[f"{prefix}router.weight"] = network.mixture.router.weight
        anatomy.origins[f"{prefix}router"] = network.mixture.router.origin
        for number, expert in enumerate(network.mixture.experts):
            _add_network(anatomy, f"{prefix}experts.{number}.", expert)
        return
    up, gate = network.up, network.gate
    owner = anatomy.graph.latest(up.weight)
    if gate and isinstance(owner, Parameter) and re.search(r"\b(gate_proj|linear_gate)\b", owner.name):
        up, gate = gate, up  # these names are claims: checkpoints put the activated half there
    _add_linear(anatomy, f"{prefix}linear_gate", gate)
    _add_linear(anatomy, f"{prefix}linear1", up)
    _add_linear(anatomy, f"{prefix}linear2", network.down)
    anatomy.origins[f"{prefix}activation"] = network.activated_at


def _add_branch_factor(anatomy: Anatomy, name: str, sublayer: Sublayer, stream: list[Norm]) -> None:
    for node, labels in anatomy.graph.gains:
        is_of_norm = any(norm.gain is not None and torch.equal(norm.gain, labels) for norm in stream)
        source = node.norm.source if isinstance(node, Normed) else node
        if source.start == sublayer.end and not is_of_norm:
            anatomy.roles[name] = labels
            anatomy.config["layer_scale"] = "scalar" if len(labels) == 1 else "channel"


def _add_model(anatomy: Anatomy, wiring: Wiring, embedding: Embedding) -> None:
    config, graph = anatomy.config, anatomy.graph
    (vocabulary, width), head = embedding.table.shape, graph.output
    is_headed = isinstance(head, Projection) and head.shape[-1] == vocabulary
    is_bert = not isinstance(head, Projection) and "embed_norm" in anatomy.norms
    if not (is_headed or is_bert) or config["layer"] != "encoder_stack":
        raise Refusal(
            f"it takes token ids{at(embedding)}, and is neither a decoder-only model with logits nor an "
            "encoder with normed embeddings, so review its layers"
        )
    config.update(layer="bert" if is_bert else "gpt", vocab_size=vocabulary)
    anatomy.roles["embed_tokens.weight"], anatomy.origins["embed"] = embedding.table, embedding.origin
    if isinstance(head, Projection):
        _, linear = wiring.consume([head])
        config["tie_weights"] = torch.equal(linear.weight, embedding.table)
        config.update({"embed_norm": True} if "embed_norm" in anatomy.norms else {})
        _add_linear(anatomy, "head", linear)
        if config["tie_weights"]:
            del anatomy.roles["head.weight"]
    elif head:
        later = [node for node in graph.of_kind(Projection) if node.start > head.start]
        owners = [o for node in later for part in (node.right, node.biases) for o in graph.owners(part)]
        anatomy.beside = [owner.name for owner in owners if isinstance(owner, Parameter)]
    if is_bert and embedding.types is not None and (table := graph.latest(embedding.types)):
        anatomy.roles["embed_types.weight"], config["type_vocab_size"] = table.labels(), table.shape[0]

    added = embedding.positions
    anatomy.positions_first = added is None or not torch.equal(added[0], added[-1])
    if added is not None and not embedding.adds_constant and (table := graph.latest(added)):
        anatomy.roles["embed_positions.weight"] = table.labels().view(-1, width)
        config["context"] = table.labels().numel() // width
        # Models that start at a later row, as OPT and RoBERTa do, start at 2. Starting at 1 is a common slip.
        if (offset := (int(added.min()) - table.start) // width) > 1:
            config.update(position_offset=offset, context=config["context"] - offset)
            config.update({"skip_padding": True} if is_bert and offset - 1 in graph.special_ids else {})
    else:
        config["positions"] = "none" if added is None else "sinusoidal"
    if embedding.scale != 1:
        config["scale_embeddings"] = True
