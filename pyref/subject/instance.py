"""A built class in one dtype, with its parameters seen as one flat vector."""

from __future__ import annotations

import contextlib
import contextvars
import copy
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

# Above this many parameters, a call is worth all the threads that PyTorch starts with.
_HUGE, _THREADS = 30_000_000, torch.get_num_threads()
# A weight with more elements is held once.
_LARGE = 1_000_000

_MATRIX_PRODUCTS = ("matmul", "rmatmul", "mm", "bmm", "addmm", "baddbmm", "grouped_mm")
_CONVOLUTIONS = ("conv1d", "conv2d", "conv3d")
PRODUCTS = frozenset(("linear", "einsum", "tensordot", *_MATRIX_PRODUCTS, *_CONVOLUTIONS))
_HALVES = (torch.float16, torch.bfloat16)
# The dtype of the module that is being built, for a constructor that asks.
BUILT_FOR = contextvars.ContextVar("BUILT_FOR", default=torch.float32)


class _QuickProducts(TorchFunctionMode):
    """Sums a half-precision product in float32 and rounds it once, as PyTorch does.

    Its own loops for that are hundreds of times slower on a processor with no half-precision units.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        dtypes = {arg.dtype for arg in args if isinstance(arg, Tensor)}
        is_product = getattr(func, "__name__", "").strip("_") in PRODUCTS
        if not is_product or kwargs or len(dtypes) != 1 or not dtypes <= set(_HALVES):
            return func(*args, **(kwargs or {}))
        return func(*(arg.float() if isinstance(arg, Tensor) else arg for arg in args)).to(dtypes.pop())


class _PlainPath(TorchFunctionMode):
    """Changes nothing. Under any mode PyTorch's layers keep off their fused path, which has faults."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


class _Float64(TorchFunctionMode):
    """Computes in float64 even where the code asks for float32.

    In a model of float32 or less such a cast loses nothing, so it is no fault. Left in, it would hide
    behind its rounding whatever else float64 shows.
    """

    def __init__(self) -> None:
        super().__init__()
        self.lifted_data = False  # whether a cast was of something computed from the input or a parameter

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not Tensor.float and not any(v is torch.float32 for v in (*args, *kwargs.values())):
            return func(*args, **kwargs)
        if func in (torch.frombuffer, torch.asarray, Tensor.view) or _is_loading():
            return func(*args, **kwargs)  # the dtype says what stored bytes are
        self.lifted_data |= bool(args) and isinstance(args[0], Tensor) and args[0].requires_grad
        if func is Tensor.float:
            return args[0].double()
        return func(*map(_widen, args), **{key: _widen(value) for key, value in kwargs.items()})


@contextlib.contextmanager
def lifted(casts: _Float64 | None = None) -> Iterator[None]:
    """Makes float64 of whatever would be float32."""
    torch.set_default_dtype(torch.float64)
    try:
        with casts or _Float64(), patch.object(torch, "FloatTensor", torch.DoubleTensor):
            yield
    finally:
        torch.set_default_dtype(torch.float32)


def _is_loading() -> bool:
    """Whether a call comes from torch.load. Other modes may lie between."""
    frame = sys._getframe(2)
    while frame.f_back and frame.f_code.co_name == "__torch_function__":
        frame = frame.f_back
    return frame.f_globals.get("__name__") in ("torch._utils", "torch.serialization", "safetensors.torch")


def _widen(value: Any) -> Any:
    return torch.float64 if value is torch.float32 else value


def _cast(module: nn.Module, dtype: torch.dtype) -> nn.Module:
    """Casts a module as its users do."""
    if dtype in (torch.float32, torch.float64):
        return module.double() if dtype is torch.float64 else module.float()
    # from_pretrained leaves alone the buffers that no checkpoint holds, such as RoPE's frequencies.
    saved = module.state_dict() if hasattr(module, "from_pretrained") else dict(module.named_buffers())
    kept = {name: buffer for name, buffer in module.named_buffers() if name not in saved}
    module = module.half() if dtype is torch.float16 else module.bfloat16()
    for name, buffer in kept.items():
        owner, _, attribute = name.rpartition(".")
        setattr(module.get_submodule(owner), attribute, buffer)
    return module


class Instance:
    """The module in eval mode. Element 0 of its flat vector is spare, so that index 0 can mean "none"."""

    def __init__(self, build: Callable[[], nn.Module], dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.casts = _Float64()
        BUILT_FOR.set(dtype)
        with self.precision():
            self.module = build()
        self.unregistered = _adopt_listed_modules(self.module)
        self.module = _cast(self.module, dtype).eval()
        for module in self.module.modules():
            # Left at None, this eps would follow the dtype, and the two dtypes would be different blocks.
            if type(module).__name__ == "RMSNorm" and getattr(module, "eps", 0) is None:
                vars(module)["eps"] = torch.finfo(torch.float32).eps
            # The grouped products of transformers take no float64.
            if hasattr(vars(module).get("config"), "_experts_implementation"):
                vars(module)["config"]._experts_implementation = "eager"
        self._remember()
        self.take_threads()

    def take_threads(self) -> None:
        torch.set_num_threads(_THREADS if self.size() > _HUGE else 1)

    def precision(self) -> contextlib.AbstractContextManager[None]:
        return lifted(self.casts) if self.dtype is torch.float64 else contextlib.nullcontext()

    @contextlib.contextmanager
    def running(self, keeps_gradients: bool = False, is_inference: bool = False) -> Iterator[None]:
        """The state in which a case is answered."""
        with self.precision(), contextlib.ExitStack() as stack:
            if self.dtype in _HALVES:
                stack.enter_context(_QuickProducts())
            if is_inference:
                stack.enter_context(torch.no_grad())
                stack.enter_context(_PlainPath())
            elif not keeps_gradients and torch.__version__ >= "2.5":  # before it, such hooks forbid vmap
                # Switching gradients off would select the fused path, so only what they need is thrown away.
                hooks = torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: torch.zeros(0))
                stack.enter_context(hooks)
            yield

    def _remember(self) -> None:
        """Takes the module's present state as the one that reset returns to."""
        self.parameters = {name: p for name, p in self.module.named_parameters() if p.is_floating_point()}
        self._all_parameters = list(self.module.parameters())
        self._states = [(module, _copy_state(vars(module))) for module in self.module.modules()]
        # The largest are causal masks for long sequences, which nothing writes to.
        self._tensors = [(t, t._version, t.clone()) for t in self.held_tensors() if t.numel() < 1 << 24]

    def reset(self) -> None:
        """Forgets what earlier calls left behind, so that a class that leaks state cannot confuse a probe."""
        for module, state in self._states:
            vars(module).clear()
            vars(module).update(_copy_state(state))
        for held, version, original in self._tensors:
            if held._version != version:
                held.data = original.clone()

    def size(self) -> int:
        return sum(map(math.prod, self.shapes().values()))

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(p.shape) for name, p in self.parameters.items() if not nn.parameter.is_lazy(p)}

    def make_parameters(self, call: Callable[[], Tensor | None]) -> bool:
        """Makes a first call, in which a lazy module gets its parameters, and reports whether it ran."""
        was_lazy = any(map(nn.parameter.is_lazy, self.parameters.values()))
        if call() is None:
            return False
        if not was_lazy and len(list(self.module.parameters())) == len(self._all_parameters):
            self.reset()
        self.module.eval()
        self._remember()
        self._randomise()
        return True

    def held_tensors(self) -> list[Tensor]:
        """Buffers, and tensors kept as plain attributes."""
        plain = [v for m in self.module.modules() for v in vars(m).values() if isinstance(v, Tensor)]
        held = (*self.module.buffers(), *plain)
        return [t for t in held if not nn.parameter.is_lazy(t) and t.layout is torch.strided]

    def attributes(self) -> list[dict[str, Any]]:
        """Each module's attributes, as every call starts with them."""
        return [state for _, state in self._states]

    def held_numbers(self) -> list[float]:
        return [number for module in self.module.modules() for number in _numbers(vars(module), depth=4)]

    def flat(self) -> Tensor:
        return torch.cat([torch.zeros(1), *(p.detach().flatten() for p in self.parameters.values())])

    def flat_gradient(self) -> Tensor:
        parts = [torch.zeros_like(p) if p.grad is None else p.grad for p in self.parameters.values()]
        return torch.cat([torch.zeros(1), *(part.flatten() for part in parts)])

    def load(self, flat: Tensor) -> None:
        parameters = list(self.parameters.values())
        for parameter, values in zip(parameters, torch.split(flat[1:], [p.numel() for p in parameters])):
            self.write(parameter, values.view(parameter.shape).clone())

    def _randomise(self) -> None:
        """Gives every parameter a value that lets signals through: default zeros would hide whole paths."""
        generator = torch.Generator().manual_seed(0)
        with torch.no_grad():
            for parameter in self.parameters.values():
                noise = torch.randn(parameter.shape, generator=generator)
                is_matrix = sum(size > 1 for size in parameter.shape) > 1
                values = noise * max(parameter.shape) ** -0.5 if is_matrix else 0.7 + 0.2 * noise
                self.write(parameter, values)

    def write(self, weight: Tensor, values: Tensor) -> None:
        """A large weight shares the values' memory, unless the module keeps a view of it."""
        if weight.numel() > _LARGE and not self._is_viewed(weight):
            weight.data = values.to(weight.dtype)
        else:
            weight.data.copy_(values)

    def _is_viewed(self, weight: Tensor) -> bool:
        others = (t for t in (*self.held_tensors(), *self._all_parameters) if t is not weight)
        plain = (t for t in others if type(t) in (Tensor, nn.Parameter))
        return weight.untyped_storage().data_ptr() in (t.untyped_storage().data_ptr() for t in plain)


def _numbers(value: Any, depth: int) -> Iterator[float]:
    if type(value) in (int, float):
        yield float(value)
    elif depth and not isinstance(value, (nn.Module, Tensor)) and not callable(value):
        for item in (value if isinstance(value, dict) else getattr(value, "__dict__", {})).values():
            yield from _numbers(item, depth - 1)


def _copy_state(state: dict[str, Any]) -> dict[str, Any]:
    return {
        key: copy.copy(value) if isinstance(value, (list, dict)) and "hook" not in key else value
        for key, value in state.items()
    }


def _adopt_listed_modules(root: nn.Module) -> list[str]:
    """Registers modules in a plain list, where PyTorch does not see them, and returns their paths."""
    paths = []
    known = {id(parameter) for parameter in root.parameters()}
    for path, module in list(root.named_modules()):
        for name, value in list(vars(module).items()):
            is_listed = isinstance(value, (list, tuple)) and all(isinstance(m, nn.Module) for m in value)
            if is_listed and any(id(p) not in known for m in value for p in m.parameters()):
                delattr(module, name)
                module.add_module(name, nn.ModuleList(value))
                paths.append(f"{path}.{name}".lstrip("."))
    return paths
