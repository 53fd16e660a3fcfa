"""Works out a call of the class's forward method from the names of its arguments."""

from __future__ import annotations

import ast
import dataclasses
import inspect
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from pyref.base.errors import Refusal
from pyref.base.vocabulary import squeeze

# Matched in order against the whole name, in lower case and without underscores.
_ROLES = [
    ("start", r"(start|input|cur|current|cache)(pos|position|idx|index)|(pos|position|cache)?offset"),
    ("start", r"(past|cache)(kv|keyvalues?)?(len|length)|start|step"),
    ("cache_flag", r"(use|return|with|update)(kv)?(cache|past|kv|present)"),
    ("cache", r"(?!cos|sin|rope|freqs).*(cache|past).*|(incremental|layer)?state|prev(kv)?"),
    ("boundaries", r"cu(seq)?lens"),
    ("unused", r".*(head|position|maskedout)mask|.*maskedpos|(output|need|return).*|(cu|max).*len(gth)?s?"),
    ("rotation", r".*(freqs|rope|rotary).*|(cos|sin|cis)+(emb|table)?|positionembeddings(global|local)?"),
    ("alibi", r"alibi(bias)?"),
    ("types", r"(token)?typeids|seg(ment)?(s|ids|info)?"),
    ("lengths", r".*len(gth)?s?"),
    ("causal_flag", r"(tgt|src|use|is)?(is)?causal|(use|apply)causalmask"),
    ("mask", r".*mask.*|(attn|attention)bias|.*pad(ding|ded|s)?"),
    ("attended", r"[kv]|keys?|values?"),
    ("query", r"q|query|queries"),
    ("memory", r"mem(ory)?|(enc|encoder|encoded|cross|context|ctx|cond|source|src)(?!.*(lens?|pos)).*|kv|xa"),
    ("training", r"(is)?train(ing)?"),
    ("positions", r"pos(ition)?(s|ids)"),
    ("targets", r"targets?|labels"),
]

_DECODED = r"x|y|(tgt|trg|target|dec|decoder)(in|inputs?|seq|states?|hidden|emb)?|query"

# Stands for the name of an input that forward takes in *args.
UNNAMED = "*"

# The names that --call may use. Masks under PyTorch's names arrive with PyTorch's meaning.
_MODULE_NAMES = ("block", "module", "model", "layer", "m", "self")
_INPUT_NAMES = ("x", "src", "tgt", "input_ids")


@dataclasses.dataclass(frozen=True)
class Argument:
    name: str
    # "input", one of _ROLES, "maybe_mask" for an optional argument with an unusual name, or "echo" for one
    # that is given the same as the argument that `default` names.
    role: str
    required: bool
    positional: bool = False
    default: Any = None


@dataclasses.dataclass(frozen=True)
class Call:
    """One way to call the class."""

    arguments: tuple[Argument, ...]
    expression: Any = None  # the compiled --call
    namespace: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    is_by_example: bool = False  # it takes one sequence, with no axis for the batch

    def named(self, *roles: str) -> list[Argument]:
        return [argument for argument in self.arguments if argument.role in roles]

    def __call__(
        self, module: nn.Module, x: Tensor, memory: Tensor | None, extra: Mapping[str, Any]
    ) -> Tensor:
        return output_of(self.invoke(module, self.values(module, x, memory, extra)), x)

    def values(
        self, module: nn.Module, x: Tensor, memory: Tensor | None, extra: Mapping[str, Any]
    ) -> dict[str, Any]:
        """The arguments by name. `extra` holds masks and flags under the class's own names."""
        values = {}
        for argument in self.arguments:
            if argument.role == "echo":
                values[argument.name] = extra.get(argument.default)
            elif argument.name in extra:
                values[argument.name] = extra[argument.name]
            elif argument.required or argument.positional or argument.role in ("memory", "training"):
                values[argument.name] = _value(argument.role, module, x, memory)
        return values

    def invoke(self, module: nn.Module, given: Mapping[str, Any]) -> Any:
        values = dict(given)
        if any(a.required for a in self.named("boundaries")):
            return self._packed(module, values.pop(self.arguments[0].name), values)
        if self.is_by_example:
            ((_, x),) = values.items()
            return torch.stack([next(tensors_in(module(example))) for example in x])
        if self.expression is None:
            args = [values.pop(argument.name) for argument in self.arguments if argument.positional]
            return module(*args, *([values.pop(UNNAMED)] if UNNAMED in values else []), **values)
        scope = {**dict.fromkeys(_MODULE_NAMES, module), "x": next(iter(values.values()), None), **values}
        return eval(self.expression, {**self.namespace, **scope})

    def _packed(self, module: nn.Module, x: Tensor, values: dict[str, Any]) -> Tensor:
        """Calls a class that takes its examples end to end, and the places at which they start."""
        batch, length, _ = x.shape
        for argument in self.named("boundaries"):
            values[argument.name] = torch.arange(batch + 1, dtype=torch.int32) * length
        for name in values.keys() & {argument.name for argument in self.named("rotation")}:
            values[name] = tree_map_only(Tensor, lambda table: torch.cat([table] * batch), values[name])
        return next(tensors_in(module(x.flatten(0, 1), **values))).view(batch, length, -1)

    def with_encoder(self) -> Call:
        """The call of a class that encodes its own memory. Padding is hidden from both attentions over it."""
        masks = self.named("mask")
        crossing = {"pad" in a.name: a.name for a in masks if re.search("mem|cross", a.name)}
        own = [a for a in (*masks, *self.named("causal_flag")) if re.match("src|source|enc", a.name)]
        padding = next((a for a in own if "pad" in a.name), next((a for a in own if a in masks), None))

        def recast(argument: Argument) -> Argument:
            if argument is not padding:
                return dataclasses.replace(argument, role="unused") if argument in own else argument
            echo = crossing.get("pad" in argument.name)
            return dataclasses.replace(argument, role="echo", default=echo) if echo else argument

        return dataclasses.replace(self, arguments=tuple(map(recast, self.arguments)))

    def unknown(self) -> list[str]:
        """The required arguments that nothing here knows how to fill."""
        return [a.name for a in self.named("maybe_mask", "unused") if a.required]


def _value(role: str, module: nn.Module, x: Tensor, memory: Tensor | None) -> Any:
    if role == "positions":
        return torch.arange(x.shape[1]).expand(x.shape[:2])
    if role == "types":
        return torch.zeros_like(x)
    return {"input": x, "targets": x, "memory": memory, "training": module.training, "start": 0}.get(role)


def tensors_in(result: Any) -> Iterator[Tensor]:
    if isinstance(result, Tensor):
        yield result
    elif isinstance(result, (tuple, list, Mapping)):
        for item in result.values() if isinstance(result, Mapping) else result:
            yield from tensors_in(item)
    elif hasattr(result, "__dict__"):
        yield from (value for value in vars(result).values() if isinstance(value, Tensor))


def output_of(result: Any, x: Tensor) -> Tensor:
    """Picks the block's output from whatever came back with it, such as attention weights or a loss."""
    tensors = [tensor for tensor in tensors_in(result) if tensor.is_floating_point()]
    if not tensors:
        raise TypeError(f"the call returned a {type(result).__name__} with no tensor in it")
    # Models often flatten their logits for the loss, and experts their tokens.
    tokens = x.shape[:2]
    tensors = [t.reshape(*tokens, -1) if t.dim() == 2 and len(t) == tokens.numel() else t for t in tensors]
    return next((t for t in tensors if t.dim() == 3 and t.shape[: x.dim()] == x.shape), tensors[0])


def calls(module: nn.Module, expression: str | None, namespace: Mapping[str, Any]) -> list[Call]:
    """Readings of the signature, the likeliest first."""
    if expression is not None:
        return [_from_expression(expression, namespace)]
    parameters = [p for p in inspect.signature(module.forward).parameters.values() if p.kind != p.VAR_KEYWORD]
    if not parameters:
        raise Refusal("forward takes no input. Say how to call the class, as in --call 'block.run(x)'")
    # Keyword-only arguments may come in any order.
    first = parameters[0]
    if first.kind == first.KEYWORD_ONLY:
        first = next((p for p in parameters if role_of(p.name) is None or p.name in _INPUT_NAMES), first)
    arguments = [Argument(first.name, "input", required=True, positional=first.kind != first.KEYWORD_ONLY)]
    for p in parameters:
        if p is not first and p.kind != p.VAR_POSITIONAL:
            required, positional = p.default is p.empty, p.kind == p.POSITIONAL_ONLY
            arguments.append(Argument(p.name, _role(p, first.name), required, positional, p.default))

    decoded = [a for a in arguments[1:] if a.required and re.fullmatch(_DECODED, squeeze(a.name))]
    if decoded and role_of(first.name) == "memory":  # as in forward(memory, tgt)
        arguments = _recast(_recast(arguments, arguments[:1], "memory"), decoded[:1], "input")

    readings = [arguments]
    if unknown := [a for a in arguments if a.role == "unknown"]:
        has_memory = any(a.role == "memory" for a in arguments)
        as_masks = _recast(arguments, unknown, "maybe_mask")
        readings = [as_masks] if has_memory else [_recast(as_masks, unknown[:1], "memory"), as_masks]
    elif not any(a.role == "memory" for a in arguments):
        # An optional second input under an unusual name, for a class that has parameters left over.
        readings += [_recast(arguments, [a], "memory") for a in arguments[1:2] if a.role == "maybe_mask"]
    for reading in list(readings):
        if optional := [a for a in reading if a.role == "memory" and not a.required]:
            readings.append(_recast(reading, optional, "unused"))
        if targets := [a for a in reading if a.role == "targets"]:
            # Some models give the logits of every position only when they are given targets.
            readings.append([dataclasses.replace(a, required=True) if a in targets else a for a in reading])
    # Layers that only their own model calls often need what their signature leaves optional.
    for roles in (("positions",), ("positions", "mask")):
        if any(a.role == roles[-1] and not a.required for a in arguments):
            base = readings[-1] if "memory" in (a.role for a in arguments if not a.required) else arguments
            readings.append([dataclasses.replace(a, required=a.required or a.role in roles) for a in base])
    by_example = [Call(tuple(arguments), is_by_example=True)] if len(arguments) == 1 else []
    return [*(Call(tuple(reading)) for reading in readings), *by_example]


def _recast(arguments: list[Argument], chosen: list[Argument], role: str) -> list[Argument]:
    names = {argument.name for argument in chosen}
    return [dataclasses.replace(a, role=role) if a.name in names else a for a in arguments]


def role_of(name: str) -> str | None:
    return next((role for role, pattern in _ROLES if re.fullmatch(pattern, squeeze(name))), None)


def _role(parameter: inspect.Parameter, first: str) -> str:
    role = role_of(parameter.name)
    required = parameter.default is parameter.empty
    if role in ("attended", "query"):
        # forward(value, key, query) attends to itself; forward(x, value, key) attends to a memory.
        attends_to_itself = role == "query" or role_of(first) in ("attended", "query")
        return ("input" if required else "unused") if attends_to_itself else "memory"
    if role == "cache" and isinstance(parameter.default, bool):
        return "cache_flag"
    has_own_value = not required and parameter.default is not None
    if has_own_value and role in ("mask", "memory", "lengths", "rotation", "alibi"):
        return "causal_flag" if role == "mask" and parameter.default is False else "unused"
    if role == "causal_flag" and parameter.default is True:
        return "unused"
    if role is None:
        return "unknown" if required else "maybe_mask" if parameter.default is None else "unused"
    return role


def _from_expression(expression: str, namespace: Mapping[str, Any]) -> Call:
    try:
        tree = ast.parse(expression.strip(), "--call", "eval")
    except SyntaxError as error:
        raise Refusal(f"--call is not a Python expression: {error.msg}") from error
    if isinstance(tree.body, ast.Lambda):  # its parameters are block, x, and then what their names say
        names = ["block", "x", *(argument.arg for argument in tree.body.args.args[2:])]
        return _from_expression(f"({expression})({', '.join(names)})", namespace)
    arguments = []
    for name in dict.fromkeys(node.id for node in ast.walk(tree) if isinstance(node, ast.Name)):
        if name in _INPUT_NAMES:
            arguments.append(Argument(name, "input", required=True))
        elif name == "memory":
            arguments.append(Argument(name, "memory", required=True))
        elif re.fullmatch(r"(\w+_)?mask\d?", name) and not callable(namespace.get(name)):
            arguments.append(Argument(name, "mask", required=True))
    if not any(argument.role == "input" for argument in arguments):
        raise Refusal("--call must use the input, x, as in --call 'block(x, mask)'")
    return Call(tuple(arguments), compile(tree, "--call", "eval"), namespace)
