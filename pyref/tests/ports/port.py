"""Answers torchparity's cases with a public runtime: python port.py RUNTIME MODEL CASES."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import torch  # first, since it needs a newer C++ library than the runtimes would load
from safetensors.numpy import load_file, save_file


class Declined(Exception):
    pass


def mlx_lm(folder):
    import mlx.core as mx
    from mlx_lm.models.cache import make_prompt_cache
    from mlx_lm.utils import load_model

    model, _ = load_model(folder)
    steps = {}

    def watch(name, part):
        class Watched(type(part)):
            def __call__(self, *args, **kwargs):
                result = super().__call__(*args, **kwargs)
                if isinstance(result, mx.array) and result.dtype == mx.float32:
                    steps[f"{name} #{len(steps)}"] = result
                return result

        part.__class__ = Watched

    for name, part in model.named_modules():
        if name and callable(part):
            watch(name, part)

    def run(ids, chunks):
        steps.clear()
        if not chunks:
            output = model(mx.array(ids))
            return {**(steps if ids.size <= 128 else {}), "output": output}
        cache = make_prompt_cache(model)
        return {"output": np.hstack([model(mx.array(piece), cache=cache) for piece in pieces(ids, chunks)])}

    return run


def ctranslate2(folder):
    import ctranslate2

    generator = ctranslate2.Generator(str(folder / "ctranslate2"), compute_type="float32")

    def run(ids, chunks):
        if chunks:
            raise Declined("it gives no logits through its cache")
        return {"output": np.array(generator.forward_batch(ids.tolist()))}

    return run


def keras_hub(folder):
    os.environ["KERAS_BACKEND"] = "torch"
    import keras_hub

    model = keras_hub.models.CausalLM.from_preset(str(folder), preprocessor=None, dtype="float32")

    @torch.no_grad()
    def run(ids, chunks):
        if chunks:
            raise Declined("its cache is private")
        return {"output": model({"token_ids": ids, "padding_mask": np.ones_like(ids)})}

    return run


def llama_cpp(folder):
    """A review runs the file itself. This is only for the comparison by hand."""
    from llama_cpp import Llama

    model = Llama(str(folder / "model.gguf"), n_ctx=512, logits_all=True, verbose=False)

    def run(ids, chunks):
        model.reset()
        for piece in pieces(ids, chunks or [ids.size]):
            model.eval(piece[0].tolist())
        return {"output": model.scores[None, : ids.size]}

    return run


def pieces(ids, chunks):
    return np.split(ids, np.cumsum(chunks)[:-1], axis=1)


RUNTIMES = {"mlx-lm": mlx_lm, "ctranslate2": ctranslate2, "keras-hub": keras_hub, "llama.cpp": llama_cpp}


def answer(run, case):
    job, inputs = json.loads((case / "config.json").read_text()), load_file(case / "inputs.safetensors")
    ids = inputs.pop("input_ids")
    # Padding on the right needs no mask in a causal model.
    is_padded_before = (np.diff(inputs.pop("attention_mask", ids * 0)) > 0).any()
    if job["dtype"] != "float32" or is_padded_before or inputs:
        raise Declined("it takes only token ids, in float32")
    results = run(ids, job.get("chunks"))
    save_file({name: np.array(x, order="C") for name, x in results.items()}, case / "outputs.safetensors")


if __name__ == "__main__":
    runtime, model, cases = sys.argv[1:]
    run = RUNTIMES[runtime](Path(model))
    for config in sorted(Path(cases).glob("*/config.json")):
        try:
            answer(run, config.parent)
        except Declined as reason:
            (config.parent / "skip.txt").write_text(str(reason))
