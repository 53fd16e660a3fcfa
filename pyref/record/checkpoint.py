"""Records the torch.nn Transformer layers in a user's checkpoint: each layer alone, then each whole stack."""

import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import load_file

from pyref.base.errors import Refusal

from . import Config, Tensors, cast, execute, under
from .layer_cases import CAUSAL, case
from .measure import Random, Record, measure
from .modules import build
from .plan import Plan, draw_inputs
from .store import Dump

_MARKER = "self_attn.in_proj_weight"
_ASSUMED: Config = {"activation": "relu", "norm_first": False, "layer_norm_eps": 1e-5}
_STACK_KEYS = ("num_layers", "num_decoder_layers", "final_norm")


def record(path: Path, seed: int, known: Config) -> Dump:
    sizes = {"batch": known.pop("batch", 2), "length": known.pop("seq", 12)}
    sizes["memory"] = sizes["length"] + 3
    tensors = load_file(str(path))  # Go converts any other format, so that Python unpickles nothing
    dump = Dump(path.name)
    used: set[str] = set()
    for name, layer, sources in _find_models(tensors):
        weights = {canonical: tensors[source] for canonical, source in sources.items()}
        config = _describe(name, layer, weights, known, dump.notes)
        dump.weights.update((f"{name}.{key}", value) for key, value in weights.items())
        for plan in _plans(name, layer, config, sizes):
            dump.records.extend(_record_model(plan, name, weights, Random(seed, plan.name)))
        used.update(sources.values())
    if not used:
        raise Refusal(
            f"{path.name} holds no torch.nn Transformer layer: no tensor is named {_MARKER}. "
            "Use --hf for a Hugging Face model, and `torchparity review FILE.py:Class` for your own class"
        )
    if rest := sorted(tensors.keys() - used):
        shown = ", ".join(rest[:5]) + (", ..." if len(rest) > 5 else "")
        dump.notes.append(f"Left out {len(rest)} tensors that belong to no Transformer layer: {shown}")
    dump.records.sort(key=lambda record: record.group != "layers")
    return dump


def _find_models(tensors: Tensors) -> Iterator[tuple[str, str, dict[str, str]]]:
    """Yields a name, a layer kind, and the checkpoint's name for each of PyTorch's, for every model found."""

    def rename(source: str, target: str) -> dict[str, str]:
        return {target + name[len(source) :]: name for name in tensors if name.startswith(source)}

    def kind(names: dict[str, str]) -> str:
        return "decoder" if any("multihead_attn." in name for name in names) else "encoder"

    found: dict[str, tuple[str, dict[str, str]]] = {}
    layers = sorted(name.removesuffix(_MARKER) for name in tensors if f".{name}".endswith(f".{_MARKER}"))
    for prefix in layers:
        if numbered := re.fullmatch(r"(.*\.|)\d+\.", prefix):
            parent = numbered[1]
            siblings = [p for p in layers if re.fullmatch(re.escape(parent) + r"\d+\.", p)]
            names = {}
            for index, sibling in enumerate(sorted(siblings, key=lambda p: (len(p), p))):
                names.update(rename(sibling, f"layers.{index}."))
            if f".{parent}".endswith(".layers."):
                parent = parent.removesuffix("layers.")
                names.update(rename(parent + "norm.", "norm."))
            found[parent] = (kind(names) + "_stack", names)
        else:
            parts = r"(self_attn|multihead_attn|linear[12]|norm[123])\."
            names = {key: name for key, name in rename(prefix, "").items() if re.match(parts, key)}
            found[prefix] = (kind(names), names)

    for prefix in [p.removesuffix("encoder.") for p in found if f".{p}".endswith(".encoder.")]:
        halves = {half: found.get(f"{prefix}{half}.", ("", {})) for half in ("encoder", "decoder")}
        same_norms = len({"norm.weight" in names for _, names in halves.values()}) == 1
        if same_norms and all(layer == f"{half}_stack" for half, (layer, _) in halves.items()):
            names = {f"{half}.{k}": v for half in halves for k, v in found.pop(f"{prefix}{half}.")[1].items()}
            found[prefix] = ("transformer", names)

    taken: set[str] = set()
    for prefix, (layer, names) in found.items():
        name = re.sub(r"[^A-Za-z0-9_]+", "-", prefix).strip("-")[-80:].lstrip("-") or layer.replace("_", "-")
        while name in taken:
            name += "_"
        taken.add(name)
        yield name, layer, names


def _describe(name: str, layer: str, weights: Tensors, known: Config, notes: list[str]) -> Config:
    """Reads the settings that shapes tell, and notes what had to be assumed."""
    first = next((value for key, value in weights.items() if key.endswith("linear1.weight")), None)
    if first is None or first.dim() != 2 or not all(value.is_floating_point() for value in weights.values()):
        raise Refusal(f"{name} is not a torch.nn Transformer layer with floating-point weights")
    hidden, width = first.shape
    assumed = {"nhead": max(heads for heads in range(1, 9) if width % heads == 0), **_ASSUMED}
    bias = any(key.endswith("linear1.bias") for key in weights)
    config = {**assumed, **known, "d_model": width, "dim_feedforward": hidden, "bias": bias}
    config.pop("num_layers", None)
    if not config["nhead"] or width % config["nhead"]:
        raise Refusal(f"{name}: d_model {width} is not divisible by nhead {config['nhead']}")
    if guesses := [f"{key}={str(value).lower()}" for key, value in assumed.items() if key not in known]:
        notes.append(f"{name}: weights do not tell these, so they were assumed: --set {','.join(guesses)}")

    def depth(prefix: str) -> int:
        return sum(key.startswith(prefix) and key.endswith(_MARKER) for key in weights)

    if layer == "transformer":
        config.update(num_layers=depth("encoder."), final_norm="encoder.norm.weight" in weights)
        if depth("decoder.") != depth("encoder."):
            config["num_decoder_layers"] = depth("decoder.")
    elif layer.endswith("_stack"):
        config.update(num_layers=depth(""), final_norm="norm.weight" in weights)
    for key, value in known.items():
        if config.get(key, 1) != value:
            raise Refusal(f"{name}: --set has {key}={value}, and the weights say {config.get(key, 1)}")
    return config


def _plans(name: str, layer: str, config: Config, sizes: dict[str, int]) -> Iterator[Plan]:
    """The usual call, which is also recorded layer by layer, and then calls with other masks."""
    padding = ("self:padding", "memory:padding", *(("src:padding",) if layer == "transformer" else ()))
    calls: dict[str, tuple[str, ...]] = {"": CAUSAL, "-padding": (*CAUSAL, *padding)}
    if layer.startswith("encoder"):
        calls = {"": (), "-causal": CAUSAL, "-padding": padding}
    for suffix, masks in calls.items():
        plan = case("model", name, layer, config, masks, stages=not suffix, **sizes)
        yield dataclasses.replace(plan, name=name + suffix)


def _record_model(plan: Plan, prefix: str, weights: Tensors, random: Random) -> Iterator[Record]:
    is_wide = any(value.dtype == torch.float64 for value in weights.values())
    dtype = torch.float64 if is_wide else torch.float32
    inputs = cast(draw_inputs(plan, random), dtype)
    whole = _record(plan.name, plan.group, plan.config, prefix, weights, inputs)
    if plan.stages:
        seen = cast(whole.measurement.float64, dtype)
        for path, config, layer_inputs in _layers(plan.config, inputs, seen):
            name = f"{plan.name}-{path.replace('.', '-')}"
            yield _record(name, "layers", config, f"{prefix}.{path}", under(weights, path), layer_inputs)
    yield whole


def _layers(config: Config, inputs: Tensors, seen: Tensors) -> Iterator[tuple[str, Config, Tensors]]:
    """Yields each layer of a stack, with the input that PyTorch gave it."""
    flowing = dict(inputs)
    for path in filter(re.compile(r"(\w+\.)?layers\.\d+").fullmatch, seen):
        crossing = path.startswith("decoder.") or config["layer"] == "decoder_stack"
        own = "tgt" if crossing else "src"
        arguments = {name: value for name, value in flowing.items() if name.startswith(own)}
        if crossing:
            arguments["memory"] = seen["encoder"] if "encoder" in seen else inputs["memory"]
        single = {key: value for key, value in config.items() if key not in _STACK_KEYS}
        single.update(layer="decoder" if crossing else "encoder", causal=f"{own}_mask" in arguments)
        yield path, single, arguments
        flowing[own] = seen[path]


def _record(name: str, group: str, config: Config, prefix: str, weights: Tensors, inputs: Tensors) -> Record:
    try:
        narrow, wide = (build({**config, "dtype": dtype}, weights) for dtype in ("float32", "float64"))
    except (RuntimeError, TypeError) as error:
        raise Refusal(f"{name} does not fit torch.nn's layers: {error}") from error

    def run(module: torch.nn.Module, arguments: Tensors) -> Tensors:
        results = execute.answer(module, config, arguments, with_stages=True)
        # The insides of a stack's layers have cases of their own.
        return {key: value for key, value in results.items() if not re.search(r"layers\.\d+\.", key)}

    return Record(name, group, config, prefix, inputs, measure(narrow, wide, run, inputs))
