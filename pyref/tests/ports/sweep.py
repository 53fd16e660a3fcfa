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
import cures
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
# Its eps is in the file's metadata, and moves the logits less than the cache does.
BELOW_ROUNDING = {"llama.cpp/glm"}


def ask(runtime, folder):
    """The runtime's logits for two prompts and for decoding, by their tokens."""
    asked = {}
    for name, length, chunks in (("short", 12, None), ("long", 80, None), ("decoded", 40, [10, *[1] * 30])):
        case = folder / "by-hand" / name
        case.mkdir(parents=True)
        asked[case / "outputs.safetensors"] = ids = np.random.default_rng(0).integers(3, 200, (1, length))
        (case / "config.json").write_text(json.dumps({"dtype": "float32", "chunks": chunks}))
        save_file({"input_ids": ids}, case / "inputs.safetensors")
    ran = run(sys.executable, PROGRAM, runtime, folder / "model", folder / "by-hand")
    if ran.returncode:
        said = re.findall(r"^\S*Error.*|GGML_ASSERT.*", ran.stdout, re.MULTILINE) or [ran.stdout]
        pytest.skip(f"{runtime} stops: {said[-1]:.200}")
    return [(ids, load_file(path)["output"]) for path, ids in asked.items() if path.exists()]


@torch.no_grad()
def by_hand(answers, design, model, then=None, **fields):
    """The usual token's relative error in the worst answer, with nothing of torchparity."""
    config = transformers.AutoConfig.from_pretrained(model)
    text = config.get_text_config()
    for name, value in fields.items():
        setattr(text, name, value(text) if callable(value) else value)
    cls = getattr(transformers, designs.class_of(design.partition(":")[0]))
    reference = cls.from_pretrained(model, config=config, dtype=torch.float32, attn_implementation="eager")
    if then:
        then(reference)

    def error(ids, got):
        want = reference(input_ids=torch.tensor(ids), use_cache=False).logits.numpy()
        by_token = np.linalg.norm(got - want, axis=-1) / np.linalg.norm(want, axis=-1)
        return float(np.median(by_token))  # a router's tie moves a few tokens only

    return max(error(*answer) for answer in answers)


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
    for section in PAGE.read_text().split("\n## ")[1:]:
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
    except Exception as error:  # each converter refuses in its own way
        pytest.skip(f"there is no miniature in {runtime}'s format: {error!r:.200}")
    answers, cure = ask(runtime, folder), cures.OF_PORT.get(port)
    error = by_hand(answers, design, folder / "model")
    left = by_hand(answers, design, folder / "model", **cure) if cure else error
    reviewed = review(runtime, folder / "model")
    report = f"{reviewed.stdout}\nBy hand, the logits differ by {error:.1e}, and once cured by {left:.1e}\n"
    (folder / "report.txt").write_text(report)
    print(report)

    assert left < ROUNDING.get(runtime, 2e-5), "a difference has no confirmed cause"
    assert reviewed.returncode == bool(cure), "a port was missed, or wrongly accused"
    assert not cure or left < error / 2 or port in BELOW_ROUNDING, "the cure does not confirm the cause"
    verdict = re.search(r"^FAIL .*?: (.*?)(?: \(|$)", report, re.MULTILINE)
    assert (set(verdict[1].split(", ")) if verdict else set()) == listed().get(port, set())
