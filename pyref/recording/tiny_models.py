"""Tiny random GPT-2, BERT, Llama and Mixtral models: as cases, and as folders for testing a direct loader."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

from safetensors.torch import save

from . import CannotRecord, borrowed, hub
from .measure import Random
from .plan import MAX_DRAWS, random_parameter
from .store import Dump

GROUP = "transformers"
_GREEDY_TOKENS = 8

_SIZES = {"vocab_size": 29, "hidden_size": 12, "num_hidden_layers": 2, "max_position_embeddings": 16}
_LLAMA = {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 4, "intermediate_size": 20}
SETTINGS: dict[str, dict[str, Any]] = {
    "gpt2": {"num_attention_heads": 3, "bos_token_id": 1, "eos_token_id": 2},
    "bert": {"num_attention_heads": 3, "intermediate_size": 20},
    "llama": {**_LLAMA, "rope_theta": 500.0},
    "mixtral": {**_LLAMA, "intermediate_size": 9, "num_local_experts": 4, "num_experts_per_tok": 2},
}


def save_random(family: str, seed: int, folder: Path, **settings: Any) -> None:
    """Writes a model with every parameter random, as save_pretrained does."""
    transformers = borrowed.library()
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.for_model(family, **{**_SIZES, **SETTINGS[family], **settings})
    model = (transformers.AutoModel if family == "bert" else transformers.AutoModelForCausalLM).from_config(
        config
    )
    for name, parameter in model.named_parameters():
        parameter.data.copy_(random_parameter(Random(seed, family + name), name, tuple(parameter.shape)))
    model.save_pretrained(folder)


def record(dump: Dump, family: str, seed: int) -> None:
    """Adds the family's cases and its checkpoint folder to dump."""
    with tempfile.TemporaryDirectory() as folder:
        save_random(family, seed, Path(folder))
        files = {name: (Path(folder) / name).read_bytes() for name in ("config.json", "model.safetensors")}
        model = hub.Model(hub.load(folder))

    random = Random(seed, family)
    for _ in range(MAX_DRAWS):
        inputs = model.draw_inputs(random, batch=2, length=5, padded=False)
        greedy = None if family == "bert" else model.decode_clearly(inputs["input_ids"], _GREEDY_TOKENS)
        if family == "bert" or greedy is not None:
            break
    else:
        raise CannotRecord("every prompt drawn leads to a tie between two tokens")

    name = f"{GROUP}-{family}"
    whole = model.record_whole(name, GROUP, family, inputs)
    dump.records += [next(model.record_layers(f"{name}-layer", GROUP, family, inputs)), whole]
    recorded = {**inputs, "output.float32": whole.measurement.float32["output"]}
    recorded["output.float64"] = whole.measurement.float64["output"]
    if greedy is not None:
        recorded["greedy"] = greedy
        dump.records.append(model.record_greedy(f"{name}-greedy", GROUP, family, random))
    files["recorded.safetensors"] = save(recorded)
    dump.weights.update((f"{family}.{key}", value) for key, value in model.weights.items())
    dump.extra_files.update((f"checkpoints/{family}/{file}", content) for file, content in files.items())
