"""The Python package. The commands in docs/python.md also run it, from a wheel."""

import abc
import contextlib
import dataclasses
import enum
import functools
import importlib
import os
import random
import subprocess
import sys
import threading
import time
import typing
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import torchparity
from torchparity import _carrying, _precision, _review

ROOT = Path(__file__).parents[2]
GAIN = 3.0
T = typing.TypeVar("T")


def awkward_module():
    """Made of all that pickle cannot carry."""

    class Kind(enum.Enum):
        PLAIN = 1
        DOUBLE = 2

    class Pair(typing.NamedTuple):
        a: torch.Tensor
        b: float = 0.5

    @dataclasses.dataclass(frozen=True)
    class Config:
        width: int = 4
        kinds: list = dataclasses.field(default_factory=lambda: [Kind.DOUBLE])

    class Slotted:
        __slots__ = ("offset",)

    class Negate(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return -x

    class Base(nn.Module, abc.ABC, typing.Generic[T]):
        @abc.abstractmethod
        def shift(self): ...

        @property
        def gain(self):
            return GAIN

        def forward(self, x):
            return x + self.shift()

    @functools.lru_cache
    def power(n):
        return 2 * power(n - 1) if n else 1

    @torch.jit.script
    def square(x):
        return x * x

    class Awkward(Base[int]):
        def __init__(self, config):
            super().__init__()
            self.config, self.slotted = config, Slotted()
            self.slotted.offset = 0.25
            self.linear = nn.utils.parametrizations.weight_norm(nn.Linear(config.width, config.width))
            self.apply_linear = lambda x: self.linear(x)
            self.linear.register_forward_hook(lambda module, inputs, output: output + 1)

        @classmethod
        def shift(cls):
            return power(3)

        @functools.cached_property
        def half_of_it(self):
            return dataclasses.replace(self.config, width=2).width

        @torch.no_grad()
        def forward(self, x):
            a, b = Pair(square(self.apply_linear(Negate.apply(super().forward(x)))))
            doubled = 2 if self.config.kinds[0] is Kind.DOUBLE else 1
            return F.gelu(a) * self.gain * doubled + b + self.half_of_it + self.slotted.offset

    return Awkward(Config())


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_another_process_gets_the_code_that_is_live(tmp_path, monkeypatch):
    source = tmp_path / "edited_since.py"
    text = "from torch import nn\nSTEP = 1\nclass Add(nn.Module):\n def forward(self, x): return x + STEP\n"
    source.write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    edited = importlib.import_module("edited_since")
    source.write_text(text.replace("x + STEP", "x - STEP - 5"))
    edited.STEP = 7
    monkeypatch.setattr(nn.ReLU, "forward", lambda self, x: x.sin())
    monkeypatch.setattr(F, "silu", lambda x, inplace: x.cos())
    cells = [{"nn": nn}, {"nn": nn}]  # two notebooks' globals, which have the same names
    for cell in cells:
        exec(
            "inner = nn.Linear(4, 4); outer = nn.Sequential(inner); outer.forward = lambda x: -inner(x)", cell
        )
    modules = nn.ModuleList([awkward_module(), edited.Add(), nn.ReLU(), nn.SiLU()])
    modules.extend(cell["outer"] for cell in cells)
    x = torch.randn(2, 4)

    _carrying.save(modules, tmp_path / "modules.pt")
    torch.save((x, [module(x) for module in modules]), tmp_path / "expected.pt")
    check = f"""
import sys; sys.path[:] = {sys.path!r}
import torch; from torchparity._carrying import load
x, expected = torch.load("expected.pt")
first, second, third = (load("modules.pt") for _ in range(3))
for parameter in (*first.parameters(), *third.parameters()): parameter.data += 1
for module, output in zip(second, expected): torch.testing.assert_close(module(x), output)
assert type(first[0]) is type(second[0]) and {__name__!r} + ".py" not in repr(sys.modules)
"""
    subprocess.run([sys.executable, "-c", check], cwd=tmp_path, check=True)


def test_what_cannot_be_reviewed_is_a_type_error():
    with pytest.raises(TypeError, match="is the class Linear"):
        torchparity.review(nn.Linear)
    locked = nn.Linear(2, 2)
    locked.lock = threading.Lock()
    with pytest.raises(TypeError, match=r"Linear holds .*lock"):
        torchparity.review(locked)


@pytest.mark.parametrize(
    ("table", "dtype", "expected"),
    [
        ([0.0, -torch.inf, -1e9], torch.float32, [None]),
        ([0.0, 1.0], torch.bfloat16, [None, torch.bfloat16]),
        ([0.1], torch.float32, [torch.float32]),
        ([0.1], torch.float16, [torch.float16]),
    ],
)
def test_no_dtype_is_finer_than_a_table(table, dtype, expected):
    module = nn.Linear(2, 2)
    module.register_buffer("table", torch.tensor(table))
    assert [settings.get("dtype") for settings in _precision.settings([module.to(dtype)])] == expected


@pytest.fixture(scope="module")
def binary(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bin")
    subprocess.run(["go", "build", "-o", folder, "./tools/torchparity"], cwd=ROOT, check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_review, "BINARY", folder / _review.BINARY.name)
        yield _review.BINARY


class Fused(nn.Module):
    def __init__(self):
        super().__init__()
        self.both, self.back = nn.Linear(8, 16), nn.Linear(8, 8)

    def forward(self, x):
        bent, straight = self.both(x).chunk(2, -1)
        return self.back(F.silu(bent) * straight)


class Split(nn.Module):
    def __init__(self, original=None):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(8, 8) for _ in range(3))
        for name in ("weight", "bias") if original else ():
            parts = *getattr(original.both, name).chunk(2), getattr(original.back, name)
            for linear, part in zip((self.a, self.b, self.c), parts):
                getattr(linear, name).data = part.detach().clone()

    def forward(self, x):
        return self.c(F.silu(self.a(x)) * self.b(x))


def test_a_module_that_was_loaded_is_judged_as_loaded(binary):
    original, short = Fused(), {"seq": 5}
    port = Split(original)
    for module, note in ((port, "judged as loaded"), (Split(), "only its code")):
        report = torchparity.review(module, against=original, settings=short)
        assert report.verdict == "pass" and note in str(report), report
    port.c.weight.data = port.c.weight.data.T.contiguous()
    with pytest.raises(
        AssertionError, match=r"(?s)weight-differs.*c\.weight has the right values in another order"
    ):
        torchparity.assert_parity(port, against=original, settings=short)


CALLER = """
import os, pathlib, sys, time, torch, torchparity
torchparity._review.BINARY = pathlib.Path(sys.argv[1])
class Stalls(torch.nn.Module):
    path = sys.argv[2]
    def forward(self, x):
        pathlib.Path(self.path + ".new").write_text(str(os.getpid()))
        os.rename(self.path + ".new", self.path)
        time.sleep(600)
torchparity.review(Stalls())
"""


@pytest.mark.skipif(os.name == "nt", reason="it sends signals")
def test_a_caller_that_is_terminated_leaves_nothing_behind(binary, tmp_path):
    def wait_for(condition):
        deadline = time.monotonic() + 120
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.1)

    def has_ended(process):
        with contextlib.suppress(ProcessLookupError):
            return os.kill(process, 0)
        return True

    (temporary := tmp_path / "temporary").mkdir()
    started = tmp_path / "started"
    environment = {**os.environ, "TMPDIR": str(temporary), "PYTHONPATH": str(ROOT / "pyref" / "package")}
    with subprocess.Popen([sys.executable, "-c", CALLER, binary, started], env=environment) as caller:
        wait_for(lambda: started.exists() or caller.poll())
        caller.terminate()
    wait_for(lambda: has_ended(int(started.read_text())) and not list(temporary.glob("torchparity*")))


def test_a_patched_model_differs_from_its_original_and_nothing_changes(binary):
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 40, "vocab_size": 50}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=2)
    original, patched = (transformers.LlamaForCausalLM(config) for _ in range(2))
    mlp = patched.requires_grad_(False).model.layers[1].mlp
    mlp.forward = lambda x: mlp.down_proj(F.gelu(mlp.gate_proj(x)) * mlp.up_proj(x))

    def state():
        parts = [part for model in (original, patched) for part in model.modules()]
        return (
            [(part.training, sorted(vars(part))) for part in parts],
            [(p.tolist(), p.requires_grad, p.grad) for part in parts for p in part.parameters(recurse=False)],
            (config._attn_implementation, torch.get_rng_state().tolist(), random.getstate()),
            (torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled()),
        )

    with torch.no_grad():
        before = state()
        report = torchparity.review(patched, against=original)
        assert state() == before
    assert report.verdict == "fail", report
    [finding] = report.findings
    assert finding.id == finding["id"] == "activation-swapped"
    assert finding.stage.startswith("model.layers.1.mlp")
    assert finding.source.file == __file__ and "F.gelu" in finding.source.text
    assert finding.summary in str(report)
