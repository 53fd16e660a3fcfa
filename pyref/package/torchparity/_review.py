"""Hands live modules to the binary, which reviews copies of them in a process of its own."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from torchparity import _keeper
from torchparity._report import Report

if TYPE_CHECKING:
    from torch import Tensor, nn

BINARY = Path(__file__).with_name("bin") / ("torchparity.exe" if os.name == "nt" else "torchparity")

# What the review imports in place of a user's file. pyref/subject/live.py knows __live__.
_LOADER = """\
import sys
sys.path[:] = {path!r}
from torchparity._carrying import load
__live__ = lambda: load({file!r})
globals()[{name!r}] = type(__live__())
"""


def review(
    module: nn.Module,
    *,
    against: nn.Module | None = None,
    allow: Iterable[str] = (),
    settings: Mapping[str, object] | None = None,
    call: str | None = None,
    against_call: str | None = None,
    inputs: Mapping[str, Tensor] | None = None,
    html: str | os.PathLike[str] | None = None,
    timeout: float = 600,
) -> Report:
    """Compares a module with PyTorch's block, or with `against`, at its own sizes. Neither is changed.

    The review fills copies with weights of its own. A module that holds the weights of `against` is also
    judged with those.

    Args:
        module: The module to check.
        against: The reference, such as a layer or a whole model of transformers.
        allow: The ids of findings that are there by design, as in ["gelu-tanh"].
        settings: What the module is meant to be, as in {"causal": True}. These are the keys of --set.
        call: How to call it, where that cannot be inferred, as in "block(x, pad=mask)".
        against_call: The same for the reference.
        inputs: Further inputs, by the names of the reference's arguments.
        html: A file to write the report to, as one page.
        timeout: The seconds that any one step may take.
    """
    import torch  # here, since the command must work without it

    from torchparity import _precision

    modules = {"module": module} if against is None else {"module": module, "against": against}
    for argument, given in modules.items():
        if not isinstance(given, torch.nn.Module):
            what = f"the class {given.__name__}" if isinstance(given, type) else f"a {type(given).__name__}"
            raise TypeError(f"{argument} must be an instance of nn.Module, and is {what}")
    if against is None and (against_call is not None or inputs is not None):
        raise TypeError("against_call and inputs need against")

    with _keeper.folder() as (folder, watch):
        subject = _hand_over(module, folder, "live_module")
        flags = {
            "against": None if against is None else _hand_over(against, folder, "live_reference"),
            "allow": allow if isinstance(allow, str) else ",".join(allow),
            "call": call,
            "against-call": against_call,
            "html": None if html is None else os.fspath(html),
            "timeout": f"{timeout:f}s",
        }
        if inputs is not None:
            flags["inputs"] = str(folder / "inputs.pt")
            torch.save({name: tensor.detach().cpu() for name, tensor in inputs.items()}, folder / "inputs.pt")
        settings = settings or {}
        for precision in [{}] if "dtype" in settings else _precision.settings(list(modules.values())):
            pairs = (f"{key}={_spell(value)}" for key, value in {**settings, **precision}.items())
            report = _run(subject, {**flags, "set": ",".join(pairs)}, folder, watch)
            if report.verdict != "pass":
                break
        return report


def assert_parity(
    module: nn.Module,
    *,
    against: nn.Module | None = None,
    allow: Iterable[str] = (),
    settings: Mapping[str, object] | None = None,
    call: str | None = None,
    against_call: str | None = None,
    inputs: Mapping[str, Tensor] | None = None,
    html: str | os.PathLike[str] | None = None,
    timeout: float = 600,
) -> None:
    """Raises AssertionError with the report if the module differs, and RuntimeError if it was not checked.

    The arguments are those of `review`.
    """
    arguments = dict(locals())  # first, while they are the only locals
    __tracebackhide__ = True  # pytest then shows the test's line, and not this one
    report = review(**arguments)
    if report.verdict == "fail":
        raise AssertionError(str(report))
    if report.verdict != "pass":
        raise RuntimeError(f"torchparity could not check {type(module).__name__}: {report.error}")


def _hand_over(module: nn.Module, folder: Path, loader: str) -> str:
    """Saves a module beside a Python file that loads it, and returns what the command calls it."""
    from torchparity import _carrying

    module = getattr(module, "_orig_mod", module)  # torch.compile wraps what it is given
    file, name = folder / f"{loader}.pt", type(module).__name__
    _carrying.save(module, file)
    path = [*(str(Path(entry).resolve()) for entry in sys.path), str(folder)]
    source = _LOADER.format(path=path, file=str(file), name=name)
    file.with_suffix(".py").write_text(source, encoding="utf-8")
    return f"{loader}:{name}"


def _spell(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value).removeprefix("torch.")


def _run(subject: str, flags: Mapping[str, str | None], folder: Path, watch: Callable[[int], None]) -> Report:
    text = folder / "report.txt"
    command = [str(BINARY), "review", subject, "--json", f"--python={sys.executable}", f"--text={text}"]
    command += [f"--{flag}={value}" for flag, value in flags.items() if value]
    # Without this process's own path, the interpreter might not find PyTorch.
    path = [str(folder), *(entry for entry in sys.path if Path(entry, "torch").is_dir())]
    path += filter(None, [os.environ.get("PYTHONPATH")])
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(path)}
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdout=pipe, stderr=pipe, env=environment, encoding="utf-8") as process:
        try:
            watch(process.pid)
            printed, log = process.communicate()
        finally:
            process.terminate()  # and not kill, so that it ends the interpreters that it started
            watch(0)
    if not printed:
        raise RuntimeError(f"torchparity ended with status {process.returncode}: {log}")
    return Report(printed, text.read_text(encoding="utf-8") if text.exists() else log)
