"""A module under comparison: its builds in each dtype, its weights, and how it is called on an input."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from pyref.against.cases import gradients, stored
from pyref.against.cases.inputs import LONG, MEDIUM, MOST_SCORES, Input, generator
from pyref.against.trace.tape import Keeper, Tape, weights_of
from pyref.against.trace.watching import CONSTRUCTOR, Alterations, Site, Watcher
from pyref.base import progress
from pyref.base.errors import attempt, guess
from pyref.base.lines import traced
from pyref.subject import masks
from pyref.subject.building import Recipe
from pyref.subject.calling import UNNAMED, Call, output_of, role_of, tensors_in
from pyref.subject.instance import Instance
from pyref.subject.masking import Wanted, causal_mask
from pyref.subject.masks import Mask, Unsupported
from pyref.subject.runnable import Runnable
from pyref.subject.signatures import is_transformers_module

Weights = Mapping[str, Tensor]
Results = dict[str, Tensor]

# A class with more parameters is not built again to see how it makes its tables.
_SMALL = 2_000_000
# The gradients of this many weights are judged.
FEW = 5_000_000
_MOST_LOGITS = 1 << 20


@dataclasses.dataclass(eq=False)
class Subject:
    name: str
    build: Callable[[torch.dtype], nn.Module]
    first: Instance  # in float32
    call: Call
    # Set for a class that takes a sequence and masks in a form of its own.
    runnable: Runnable | None = None
    # For a candidate, the reference. It is given that one's arguments unless it has its own form.
    original: Subject | None = None
    # The window that the class leaves to its mask, or 0.
    window: int = 0
    is_checkpoint: bool = False
    main: str = ""  # the name or the place of the output to judge, if that is not the usual one
    fills_finitely: bool = False  # a float mask hides with the lowest float, as in transformers, and not -inf
    recipe: Recipe | None = None  # for a class

    def __post_init__(self) -> None:
        self._instances = {torch.float32: self.first}
        self._weights: Weights = {}
        self.frozen = {name for name, weight in weights_of(self.module).items() if not weight.requires_grad}
        tables = {f"{path}.weight" for path, m in self.module.named_modules() if isinstance(m, nn.Embedding)}
        is_trained = any(parameter.requires_grad for parameter in self.module.parameters())
        # Those that it computes and freezes, such as sinusoids. A port need not store them.
        self.fixed_tables = tables & self.frozen if is_trained else set()
        self._loaded: dict[torch.dtype, Weights] = {}

    @property
    def module(self) -> nn.Module:
        return self.first.module

    @property
    def batch_first(self) -> bool:
        """The layout of the output, which for a candidate is the reference's."""
        if self.original:
            return self.original.batch_first
        return not self.runnable or self.runnable.trial.batch_first

    def load(self, weights: Weights) -> None:
        self._weights = weights

    def instance(self, dtype: torch.dtype) -> Instance:
        if dtype not in self._instances:
            self._instances[dtype] = made = Instance(lambda: self._built(dtype), dtype)
            if self.runnable and made.shapes() != self.first.shapes():  # it is lazy
                made.make_parameters(dataclasses.replace(self.runnable.trial, instance=made).attempt)
        instance = self._instances[dtype]
        if self._loaded.get(dtype) is not self._weights:
            for name, weight in weights_of(instance.module, once=True).items():
                if name in self._weights and (self.is_checkpoint or isinstance(weight, stored.Stored)):
                    stored.assign(weight, self._weights[name])
                elif name in self._weights and (name not in self.fixed_tables or self.original):
                    instance.write(weight, stored.widened(self._weights[name]))
            self._loaded[dtype] = self._weights
            instance.module.requires_grad_()  # frozen parameters would select PyTorch's fused path
        return instance

    def _built(self, dtype: torch.dtype) -> nn.Module:
        """In float64, a reference's largest matrices are those of float32, widened as they are read."""
        module = self.build(dtype)
        held = collections.Counter(map(id, module.state_dict(keep_vars=True).values()))
        for part in module.modules() if dtype is torch.float64 and not self.original else ():
            if type(part) is nn.Linear and held[id(part.weight)] == 1 and part.weight.numel() > FEW:
                part.weight = nn.Parameter(stored.Stored(stored.as_stored(part.weight.detach()), dtype))
        return module

    def forget(self) -> None:
        """Frees the builds that can be made again."""
        self._instances, self._loaded = {torch.float32: self.first}, {}

    def run(self, input: Input, dtype: torch.dtype, watcher: Watcher | None = None) -> Tensor:
        """The one result that the input shows."""
        self._ready(dtype).reset()
        return self._resume(input, dtype, watcher)[input.shown]

    def answer(self, input: Input, dtype: torch.dtype, alterations: Alterations | None = None) -> Results:
        """Every output and gradient, after the calls that the input follows."""
        instance = self._ready(dtype)
        instance.reset()
        for earlier in input.after:
            attempt(self._resume, earlier, dtype)  # each is a case of its own, where any error is reported
        watcher = None if alterations is None else Watcher(instance.module, alterations)
        if not input.has_gradients:
            return {name: value.detach() for name, value in self._resume(input, dtype, watcher).items()}
        input, leaves = gradients.with_leaves(input, (self.original or self).call, dtype)
        large = {name for name, w in weights_of((self.original or self).module).items() if w.numel() > FEW}
        trained = {name: w for name, w in weights_of(instance.module, once=True).items() if name not in large}
        with gradients.wanted(trained):
            outputs = self._resume(input, dtype, watcher)
            incoming = self.incoming(input, outputs["output"])
            sources = {**dict(reversed(trained.items())), **leaves}
            with instance.running(keeps_gradients=True):
                found = gradients.of(outputs["output"], incoming, sources)
        for name in leaves if not self.batch_first and input.x is not None else ():
            found[f"grad.{name}"] = found[f"grad.{name}"].transpose(0, 1)
        return {**{name: value.detach() for name, value in outputs.items()}, **found}

    def real(self, input: Input, output: Tensor) -> Tensor:
        """Which elements of an output are not at padded positions."""
        hidden = input.padding
        if hidden is not None and not self.batch_first:
            hidden = hidden.T
        if hidden is not None and input.x is None and output.dim() == 3 and len(output) == len(hidden):
            # A sound has fewer outputs than frames. One that any padded frame falls on is padded.
            hidden = torch.nn.functional.adaptive_max_pool1d(hidden.float(), output.shape[1]) > 0
        if hidden is None or output.dim() < 3 or output.shape[:2] != hidden.shape:
            return torch.ones((), dtype=torch.bool).expand(output.shape)
        return ~hidden.view(*hidden.shape, *[1] * (output.dim() - 2)).expand(output.shape)

    def incoming(self, input: Input, output: Tensor) -> Tensor:
        """The gradient of the output. With padding it is not contiguous, as is common in a real model."""
        noise = torch.randn(output.shape, generator=generator(0, input.name)).to(output.dtype)
        noise = noise.masked_fill(~self.real(input, output), 0)
        return noise if input.padding is None or noise.dim() < 2 else noise.mT.contiguous().mT

    def _ready(self, dtype: torch.dtype) -> Instance:
        if self.runnable:
            _ = self.runnable.masker
        return self.instance(dtype)

    def _resume(self, input: Input, dtype: torch.dtype, watcher: Watcher | None = None) -> Results:
        instance = self.instance(dtype)
        torch.manual_seed(0)
        progress.report()

        def forward() -> Results:
            if watcher and watcher.sees_constructor:
                self._remake_tables(instance, watcher)
            return self._outputs(self.call.invoke(instance.module, self.arguments(input, dtype)), input)

        watching = watcher.on() if watcher else contextlib.nullcontext()
        keeps_gradients = input.has_gradients or bool(watcher and watcher.needs_gradients)
        with instance.running(keeps_gradients, input.is_inference and not keeps_gradients), watching:
            return traced(forward)

    def altered(self, input: Input, dtype: torch.dtype, alterations: Alterations) -> Tensor:
        return self.run(input, dtype, Watcher(self.instance(dtype).module, alterations)).detach()

    def tape(
        self,
        input: Input,
        dtype: torch.dtype,
        alterations: Alterations | None = None,
        gradients: bool = False,
        lines: bool = False,
        is_whole: bool = False,
    ) -> Tape:
        tape = Tape(self._ready(dtype).module, input.data(), alterations or Alterations())
        tape.needs_gradients, tape.is_whole = gradients, is_whole
        with tape.noting_lines() if lines else contextlib.nullcontext():
            tape.finish(self.run(input, dtype, tape))
        return tape

    def survey(self, input: Input) -> Tape:
        """A tape with gradients on which every weight is used."""
        tape = Tape(self._ready(torch.float32).module, input.data(), Alterations())
        tape.needs_gradients = tape.visits_every_expert = True
        tape.finish(self.run(input, torch.float32, tape))
        return tape

    def values(self, input: Input, dtype: torch.dtype, alterations: Alterations) -> list[Tensor]:
        """Only the values that a run computes, which takes a fraction of the time."""
        keeper = Keeper(self.instance(dtype).module, alterations)
        self.run(input, dtype, keeper)
        return keeper.values

    def affordable_length(self, sized: Callable[[int, int], Input]) -> int:
        """The length up to which no value that a run computes is too large, going by two shorter runs."""
        runs = [_Sizes(self.module, Alterations()) for _ in range(2)]
        for watcher, length in zip(runs, (MEDIUM // 2, MEDIUM)) if not self.is_checkpoint else ():
            guess(lambda: self.run(sized(1, length), torch.float32, watcher))  # noqa: B023 (it is called at once)
        shorter, longer = (run.sizes for run in runs)
        grown = [(shorter[site], size) for site, size in longer.items() if shorter.get(site)]
        limits = [MEDIUM * (MOST_SCORES / b) ** (1 / math.log2(b / a)) for a, b in grown if b > 1.5 * a]
        return int(min([LONG, *limits]))

    def _remake_tables(self, instance: Instance, watcher: Watcher) -> None:
        """Runs the constructor again in the watcher's sight, and takes the tables and masks that it makes."""
        with watcher.paused():
            weights = {id(weight) for weight in weights_of(instance.module).values()}
            holds_tables = any(id(held) not in weights for held in instance.held_tensors())
        is_library = is_transformers_module(instance.module)  # it turns angles in forward
        if self.is_checkpoint or is_library or not holds_tables or instance.size() > _SMALL:
            return
        with watcher.inside(CONSTRUCTOR):
            fresh = dict(self.build(instance.dtype).named_modules())
            for path, module in instance.module.named_modules():
                other = fresh.get(path, module)
                for held, made in ((vars(module), vars(other)), (module._buffers, other._buffers)):
                    for name, old in held.items():
                        if isinstance(old, Tensor) and id(old) not in weights and made.get(name) is not None:
                            held[name] = made[name].to(old.dtype)

    def _outputs(self, result: Any, input: Input) -> Results:
        """The output, and then the others by their names or places. A cache is none of them."""
        listed = enumerate(result) if isinstance(result, (tuple, list)) else ()
        fields = dict(result if isinstance(result, Mapping) else listed)
        floats = [tensor for tensor in tensors_in(result) if tensor.is_floating_point()]
        if not floats:
            raise TypeError(f"the call returned a {type(result).__name__} with no tensor in it")
        is_turned = False
        if self.main:
            output = {str(key): value for key, value in fields.items()}[self.main]
        elif self.runnable and input.x is not None:
            is_time_first = not self.runnable.trial.batch_first
            is_turned = is_time_first == self.batch_first
            output = output_of(result, input.x.transpose(0, 1) if is_time_first else input.x)
        else:
            named = [fields.get(key) for key in ("logits", "last_hidden_state")]
            output = next((t for t in (*named, *floats) if isinstance(t, Tensor) and t.dim()), floats[0])
        may_be_cache = not isinstance(result, Mapping) and self.call.named("cache", "cache_flag")
        outputs = {"output": _thinned(output) if input.is_extreme else output}
        for key, value in fields.items() if not may_be_cache else ():
            if any(value is tensor for tensor in floats) and value is not output and value.numel():
                outputs[f"output.{key}"] = value
        leading = output.shape[:2]
        turned = {k: v.transpose(0, 1) for k, v in outputs.items() if is_turned and v.shape[:2] == leading}
        return {**outputs, **turned}

    def arguments(self, input: Input, dtype: torch.dtype) -> dict[str, Any]:
        """The arguments by their own names. Raises Unsupported if the module cannot take the input."""
        if self.runnable and input.x is not None:
            given = self._translated(self.runnable, input, input.x, dtype)
        elif self.runnable and self.original and len(input.named) > 1:
            raise Unsupported("the class has its own form of the reference's other arguments")
        elif self.original:
            given = self._renamed(self.original.arguments(dataclasses.replace(input, options={}), dtype))
        else:
            given = tree_map_only(Tensor, lambda tensor: _copy(tensor, dtype), dict(input.named))
        for name, value in input.options.items():
            is_sequence = input.x is not None and value.shape == input.x.shape and value.dim() == 3
            is_turned = is_sequence and self.runnable and not self.runnable.trial.batch_first
            given[self._own_name(name)] = _copy(value.transpose(0, 1) if is_turned else value, dtype)
        return given

    def parameters(self) -> dict[str, inspect.Parameter]:
        """The named arguments of forward that a call can give. One that is spelled out gives no others."""
        found = inspect.signature(self.module.forward).parameters if self.call.expression is None else {}
        return {name: p for name, p in found.items() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}

    def _own_name(self, name: str) -> str:
        """What this module calls one of the reference's optional arguments."""
        own, role = self.parameters(), role_of(name)
        alike = [other for other in own if role and role_of(other) == role]
        if name not in own and len(alike) != 1:
            raise Unsupported(f"the class takes no {name}")
        return name if name in own else alike[0]

    def _translated(self, found: Runnable, input: Input, x: Tensor, dtype: torch.dtype) -> dict[str, Any]:
        trial, (batch, length) = found.trial, x.shape[:2]
        if not self.original and length > (found.lengths[1] or length):
            raise Unsupported(f"the class takes sequences up to length {found.lengths[1]}")
        places, types = range(0, length * input.stride, input.stride), input.named.get("token_type_ids")
        extra = {**found.beside_masks(batch, places, types, dtype), **self._masks(found, input, dtype)}

        def laid_out(tensor: Tensor) -> Tensor:
            return _copy(tensor if trial.batch_first else tensor.transpose(0, 1), dtype)

        memory = None if input.memory is None else laid_out(input.memory)
        return trial.call.values(self.module, laid_out(x), memory, extra)

    def _masks(self, found: Runnable, input: Input, dtype: torch.dtype) -> dict[str, Any]:
        """An input's masks, in the way that it asks for or else in the class's last."""
        assert input.x is not None
        batch, length = input.x.shape[:2]
        padding, memory_padding = (
            None if hidden is None else Mask.from_pytorch(hidden, batch, is_padding=True)
            for hidden in (input.padding, input.memory_padding)
        )
        attention = None if input.mask is None else Mask.from_pytorch(input.mask, batch, is_padding=False)
        is_layer = input.x.is_floating_point()
        is_causal = found.is_causal or (input.is_causal and self.leaves_future_to_mask(is_layer))
        if input.is_causal and input.is_by_mask and not is_causal:
            raise Unsupported("the class does not take an attention mask")
        if is_causal and (attention or 0 < self.window < length):
            attention = causal_mask(length) + attention if attention else causal_mask(length)
            if self.window:
                attention += Mask(torch.full((1, 1, length, length), -torch.inf).tril_(-self.window), "T")
        sizes = batch, found.trial.heads, length, length if input.memory is None else input.memory.shape[1]
        if attention and found.is_causal:
            routed = masks.route([a for a in found.masks if not a.is_cross], attention, padding)
            way = masks.write(found.masks, routed, sizes, dtype)
        else:
            wanted = Wanted(is_causal, attention, padding, None, memory_padding)
            way = found.masker.ways(wanted, sizes, dtype, input.way + 1)[-1]
        is_finite = self.fills_finitely or is_transformers_module(self.module)
        return {name: _finite(value) if is_finite else value for name, value in way.items()}

    def leaves_future_to_mask(self, is_layer: bool) -> bool:
        """Whether to give the class a causal mask. Where it should make its own, that covers a fault."""
        assert self.runnable
        own = [a for a in self.runnable.masks if not a.is_cross and not a.is_padding]
        takers = [a for a in own if a.form_for(causal_mask(2))]
        if is_layer:
            return bool(takers or self.runnable.trial.call.named("causal_flag"))
        is_built_in = bool(self.original and (not self.original.runnable or self.original.runnable.is_causal))
        return any(a.required or not is_built_in for a in takers)

    def _renamed(self, given: dict[str, Any]) -> dict[str, Any]:
        """The reference's arguments, by name where this module has the name, and otherwise in order."""
        if self.call.expression is not None:
            return {"x": next(iter(given.values())), **given}
        parameters = inspect.signature(self.module.forward).parameters
        taken = {name: given.pop(name) for name in list(given) if name in parameters}
        untaken = {name: p for name, p in self.parameters().items() if name not in taken}
        wanting = [name for name, p in untaken.items() if p.default is p.empty]
        if not taken and not wanting and any(p.kind is p.VAR_POSITIONAL for p in parameters.values()):
            wanting = [UNNAMED]
        for name in sorted(given, key=lambda name: "mask" in name or "type" in name):
            value = given[name]
            is_idle = value is None or (isinstance(value, Tensor) and _says_nothing(name, value))
            if wanting:
                taken[wanting.pop(0)] = value
            elif any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
                taken[name] = value
            elif not is_idle:
                raise Unsupported(f"the class takes no {name}")
        return taken


class _Sizes(Watcher):
    """Notes the size of the largest result at each site."""

    def __init__(self, root: nn.Module, alterations: Alterations) -> None:
        super().__init__(root, alterations)
        self.sizes: dict[Site, int] = {}

    def wants(self, name: str) -> bool:
        return name in ("mul", "matmul", "einsum", "exp", "bmm")

    def see(self, call: Any) -> Any:
        if isinstance(result := super().see(call), Tensor):
            self.sizes[call.site] = max(self.sizes.get(call.site, 0), result.numel())
        return result


def _thinned(logits: Tensor) -> Tensor:
    """Of a long case's logits, evenly spaced rows of a large vocabulary. The short cases have them all."""
    step = min(logits.numel() // _MOST_LOGITS, logits.shape[-1] // 1024) if logits.dim() == 3 else 0
    return logits[..., ::step].contiguous() if step > 1 and logits.shape[-1] > 16_384 else logits


def _says_nothing(name: str, value: Tensor) -> bool:
    return bool(value.all() if name.endswith("attention_mask") else "type" in name and not value.any())


def _copy(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy, since a module may write into its input."""
    dtype = dtype if tensor.is_floating_point() else tensor.dtype
    return tensor.to(dtype, memory_format=torch.contiguous_format, copy=True)


def _finite(value: Any) -> Any:
    if not isinstance(value, Tensor) or not value.is_floating_point():
        return value
    return value.clamp(min=torch.finfo(torch.float32 if value.dtype is torch.float64 else value.dtype).min)
