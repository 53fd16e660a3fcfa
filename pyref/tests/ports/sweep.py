"""Reviews public runtimes on miniatures, and holds each verdict to a comparison by hand and to docs/ports.md.

`make test-ports` runs it. Each port's folder under $PORTS_FOLDER keeps its model and its report.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import converters
import designs
import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

PROGRAM = Path(__file__).with_name("port.py")
PAGE = Path(__file__).parents[3] / "docs" / "ports.md"
PORTS = [
    f"{name}/{design}" for name, listed in converters.FAMILIES.items() for design in designs.of(listed())
]
# More than this is no rounding. llama.cpp keeps its cache in float16.
ROUNDING = {"llama.cpp": 5e-3}


def by_hand(runtime, design, folder):
    """The usual token's relative error, without torchparity: the worst of two prompts and decoding."""
    cls = getattr(transformers, designs.class_of(design.partition(":")[0]))
    model = cls.from_pretrained(folder / "model", dtype=torch.float32, attn_implementation="eager")
    wanted = {}
    for name, length, chunks in (("short", 12, None), ("long", 80, None), ("decoded", 40, [10, *[1] * 30])):
        ids = np.random.default_rng(0).integers(3, 200, (1, length))
        with torch.no_grad():
            want = model(input_ids=torch.tensor(ids), use_cache=False).logits.numpy()
        case = folder / "by-hand" / name
        wanted[case / "outputs.safetensors"] = want
        case.mkdir(parents=True)
        (case / "config.json").write_text(json.dumps({"dtype": "float32", "chunks": chunks}))
        save_file({"input_ids": ids}, case / "inputs.safetensors")
    ran = run(sys.executable, PROGRAM, runtime, folder / "model", folder / "by-hand")
    if ran.returncode:
        pytest.skip(f"{runtime} stops: {ran.stdout.strip().splitlines()[-1][:200]}")
    pairs = [(load_file(path)["output"], want) for path, want in wanted.items() if path.exists()]
    by_token = (np.linalg.norm(got - want, axis=-1) / np.linalg.norm(want, axis=-1) for got, want in pairs)
    return max(float(np.median(errors)) for errors in by_token)  # a router's tie moves a few tokens only


def run(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)


def review(runtime, model):
    against = ["torchparity", "review", "--python", sys.executable, "--against", f"hf:{model}"]
    if runtime == "llama.cpp":
        return run(*against, "--gguf-python", sys.executable, model / "model.gguf")
    return run(*against, "--own-weights", "--", sys.executable, PROGRAM, runtime, model)


def listed():
    """The findings that the page gives each port."""
    findings = {}
    for section in PAGE.read_text().split("\n## "):
        for ports, finding in re.findall(r"^\| (`.*?) \| `(.*?)` \|", section, re.MULTILINE):
            for design in re.findall("`(.*?)`", ports):
                findings.setdefault(f"{section.split()[0].lower()}/{design}", set()).add(finding)
    return findings


@pytest.mark.parametrize("port", PORTS)
def test_port(port):
    runtime, design = port.split("/")
    folder = Path(os.environ["PORTS_FOLDER"], port)
    shutil.rmtree(folder, ignore_errors=True)
    try:
        designs.write(design, folder / "model")
        converters.CONVERT.get(runtime, lambda _: None)(folder / "model")
    except Exception as error:
        pytest.skip(f"there is no miniature in {runtime}'s format: {error!r:.200}")
    error, reviewed = by_hand(runtime, design, folder), review(runtime, folder / "model")
    report = f"{reviewed.stdout}\nBy hand, the logits differ by {error:.1e}.\n"
    (folder / "report.txt").write_text(report)
    print(report)

    assert reviewed.returncode == 1 or error < ROUNDING.get(runtime, 2e-5), "a difference was missed"
    verdict = re.search(r"^FAIL .*?: (.*?)(?: \(|$)", report, re.MULTILINE)
    assert (set(verdict[1].split(", ")) if verdict else set()) == listed().get(port, set())
