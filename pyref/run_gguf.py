"""Works on a GGUF file with llama.cpp.

run_gguf.py describe FILE               prints which build loads it, and its vocabulary's size or else 0
run_gguf.py answer FILE FOLDER          answers a folder of cases
run_gguf.py measure CHECKPOINT FILE...  prints how far each tensor is from the checkpoint's
"""

import contextlib
import importlib
import json
import sys
from pathlib import Path

import numpy as np

from pyref.base.errors import Refusal, attempt
from pyref.llama import arrays, ggml
from pyref.llama.running import Model


def answer(model: Model, case: Path) -> None:
    inputs = arrays.load(case / "inputs.safetensors")
    ids, mask = inputs.pop("input_ids"), inputs.pop("attention_mask", np.ones(1))
    if len(ids) > 1 or inputs or not mask.all():
        (case / "skip.txt").write_text("llama.cpp is given only one sequence of tokens, with no padding")
        return
    chunks = json.loads((case / "config.json").read_bytes()).get("chunks") or [ids.size]
    # A callback keeps nodes from being fused, so the output is that of a run with none.
    plain, watched = (model.run(ids[0].tolist(), chunks, is_watched) for is_watched in (False, True))
    arrays.save(case / "outputs.safetensors", {**watched, "watched output": watched["output"], **plain})


def main(command: str, path: str, *more: str) -> None:
    np.seterr(all="ignore")
    if command == "measure":
        tensors = importlib.import_module("pyref.llama.tensors")  # only that needs the gguf package
        print(json.dumps(list(tensors.measure(more, Path(path)))))
    elif command == "describe":
        vocabulary = 0
        with contextlib.suppress(Refusal):  # llama.cpp's log says why
            vocabulary = Model(path).vocabulary
        print(json.dumps({"build": ggml.build(), "vocabulary": vocabulary}))
    else:
        model = Model(path)
        for case in sorted(Path(more[0]).iterdir()):
            if error := attempt(answer, model, case):
                (case / "error.txt").write_text(str(error), encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
