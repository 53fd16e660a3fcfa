"""Loading a class runs what the class needs, and nothing that trains, saves or deletes."""

import sys
from pathlib import Path

import pytest

from pyref.base.errors import Refusal
from pyref.load import source

HEAD = """
import argparse, json, os, pathlib, shutil, subprocess, sys
import numpy as np
import torch
from safetensors.torch import save_file
from torch import nn, save as keep
"""
BLOCK = """
class Block(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, 2)
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Writes the files into a project that has a checkpoint, and loads the last of them."""
    monkeypatch.chdir(tmp_path)
    for name in ("path", "meta_path", "argv"):
        monkeypatch.setattr(sys, name, list(getattr(sys, name)))
    Path("pyproject.toml").touch()
    Path("runs").mkdir()
    Path("runs/model.npy").write_text("trained")

    def contents():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    def load(files, *wanted):
        for name, text in files.items():
            Path(name).parent.mkdir(exist_ok=True)
            Path(name).write_text(text)
        before = contents()
        try:
            return source.load(Path(name), [], ["Block", *wanted])
        finally:
            assert contents() == before

    yield load
    for name, module in list(sys.modules.items()):
        if str(tmp_path) in str(getattr(module, "__dict__", {}).get("__file__")):
            del sys.modules[name]


ACTS = [
    "torch.save(model.state_dict(), PATH)",
    "keep(model, 'new.pt')",
    "_ = save_file(model.state_dict(), PATH)",
    "np.save(PATH, np.zeros(WIDTH))",
    "with open(PATH, 'w') as f:\n    f.write(str(WIDTH))",
    "print(WIDTH, file=open('log', mode='a'))",
    "pathlib.Path(PATH).unlink()",
    "if os.path.exists('runs'):\n    WIDTH = 3\n    shutil.rmtree('runs')",
    "try:\n    import math\n    os.remove(PATH)\nexcept OSError:\n    pass",
    "os.replace(PATH, 'old')",
    "subprocess.run(['rm', PATH])",
    "def finish(cls):\n    torch.save(cls().state_dict(), 'new.pt')\nfinish(Block)",
    "class Job:\n    def go(self):\n        os.remove(PATH)\nresult = Job().go()",
    "while True:\n    model(torch.ones(WIDTH)).sum().backward()",
]


@pytest.mark.parametrize("act", ACTS)
@pytest.mark.parametrize("is_imported", [False, True])
def test_a_script_does_not_act(load, act, is_imported):
    script = f"{HEAD}WIDTH = 3\nPATH = 'runs/model.npy'{BLOCK}model = Block()\ntorch.load('absent')\n{act}\n"
    files = {"train.py": script, **({"block.py": "from train import Block"} if is_imported else {})}
    assert load(files).Block().in_features == 3


@pytest.mark.parametrize(
    "act",
    [
        "torch.save({}, 'runs/model.npy')",
        "save_file({}, 'runs/model.npy')",
        "np.save('runs/model.npy', [])",
        "open('runs/model.npy', 'w')",
        "shutil.rmtree('runs', ignore_errors=True)",
        "os.rename('runs', 'old')",
        "os.system('rm -r runs')",
        "torch.ones(1, requires_grad=True).backward()",
    ],
)
def test_a_needed_call_cannot_destroy_or_train(load, act):
    module = load({"train.py": f"{HEAD}def prepare():\n    {act}\n    return 3\nWIDTH = prepare(){BLOCK}"})
    assert "a review does not let the file" in source.skipped(vars(module))[0]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("WIDTH = 1", "WIDTH += 4"),
        ("", "WIDTH = len('hello')"),
        (
            "sizes = []\nfor i in range(5):\n    sizes.append(i)\nWIDTH = len(sizes)",
            "for i in iter(int, 1): pass",
        ),
        ("def setup():\n    global WIDTH\n    WIDTH = 5", "setup()"),
        ("WIDTH = 1\nexec('WIDTH = 5')", ""),
        ("WIDTH = 1", "Block.__init__ = lambda self: nn.Linear.__init__(self, 5, 2)"),
        (
            "WIDTH = 1\ndef fix(c):\n    c.__init__ = lambda self: nn.Linear.__init__(self, 5, 2)",
            "fix(Block)",
        ),
        (
            "WIDTH = 1\ndef fix(c):\n    c.__init__ = lambda self: nn.Linear.__init__(self, 5, 2)",
            "r = fix(Block)",
        ),
        ("WIDTH = 1", "B = Block\nB.__init__ = lambda self: nn.Linear.__init__(self, 5, 2)"),
        (
            "p = argparse.ArgumentParser()\ng = p.add_argument_group()\ng.add_argument('--w', default=5)\n"
            "WIDTH = p.parse_args().w",
            "",
        ),
        ("def options():\n    os.makedirs('runs', exist_ok=True)\n    return 5\nWIDTH = options()", ""),
        ("sys.path.append('lib')\nfrom sizes import WIDTH", ""),
        ("sys.path.append('lib')\nfrom sizes import *", ""),
        ("try:\n    from fused import WIDTH\nexcept ImportError:\n    WIDTH = 5", ""),
        ("try:\n    import fused\n    WIDTH = 1\nexcept ImportError:\n    WIDTH = 5", ""),
    ],
)
def test_what_shapes_the_class_is_run(load, before, after):
    files = {
        "lib/sizes.py": "import os\nWIDTH = os.makedirs('runs', exist_ok=True) or 5",
        "fused.py": "import no_such_kernels\nWIDTH = 1",
        "block.py": f"{HEAD}{before}{BLOCK}{after}\n",
    }
    assert load(files).Block().in_features == 5


def test_only_what_is_wanted_is_run(load):
    files = {"block.py": f"{HEAD}WIDTH = 3{BLOCK}table = torch.ones(2)\nmodel = Block()\n"}
    module = load(files, "block(x, table)")
    assert module.table.tolist() == [1, 1]
    assert "model" not in vars(module)
    assert "block.py, line 12" in source.skipped(vars(module))[0]


PACKAGE = {
    "pkg/tools.py": "import no_such_plots\ndef plot():\n    no_such_plots.show()\nWIDTH = 3",
    "pkg/__init__.py": "import no_such_tracker\nfrom .tools import plot, WIDTH\nno_such_tracker.init()\n",
}


@pytest.mark.parametrize("export", ["", "from .block import Block", "from .block import *"])
def test_a_package_may_import_what_is_not_installed(load, export):
    files = {**PACKAGE, "pkg/block.py": f"{HEAD}import no_such_tables\nfrom . import plot, WIDTH{BLOCK}"}
    files["pkg/__init__.py"] += export
    assert load(files).Block().in_features == 3


def test_a_star_import_takes_what_works(load):
    assert load({**PACKAGE, "pkg/block.py": f"{HEAD}from .tools import *{BLOCK}"}).Block().in_features == 3


def test_a_missing_module_that_the_class_uses_is_named(load):
    block = f"{HEAD}from .tools import plot{BLOCK}    def forward(self, x):\n        plot()"
    with pytest.raises(Refusal, match="needs the module no_such_plots"):
        load({**PACKAGE, "pkg/block.py": block})


@pytest.mark.parametrize(
    "use", ["launch(Block)", "hparams = launch(Block)", "for i in [1]:\n    Block.i = launch(i)"]
)
@pytest.mark.parametrize("act", ["torch.save({}, 'new.pt')", "open('runs/model.npy', 'a').write('more')"])
def test_what_only_might_shape_the_class_writes_nothing(load, use, act):
    files = {
        "trainer.py": f"{HEAD}def launch(cls):\n    {act}",
        "block.py": f"{HEAD}from trainer import launch\nWIDTH = 3{BLOCK}{use}",
    }
    assert load(files).Block().in_features == 3


def test_a_class_that_a_package_imports_on_demand_is_found():
    request = {"file": "transformers", "class": "LlamaModel", "new": "", "call": "", "stubs": []}
    found = source.namespace(request)
    assert found["LlamaModel"].config_class is found["LlamaConfig"]
