"""The miniatures that public ports are tried on: each family's defaults, and designs that are published."""

import json
import tempfile

import spellings
import tokenizers
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.auto import modeling_auto as auto

from pyref.against import shrinking

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8192}
LLAMA3 = {**YARN, "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1 + i / 48 for i in range(48)],
    "long_factor": [1.0 + i for i in range(48)],
}

# What follows a colon is a variant of the family before it.
FIELDS = {
    # transformers cannot build these from their defaults, or a port cannot load that.
    "afmoe": {"mup_enabled": True},
    "dbrx": {
        "attn_config": {"rope_theta": 500000.0, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 2048, "moe_num_experts": 16, "moe_top_k": 4},
    },
    "deepseek_v2": {
        **{"num_experts_per_tok": 6, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1},
        "rope_scaling": {**YARN, "factor": 40.0, "mscale": 0.707, "mscale_all_dim": 0.707},
    },
    "dots1": {"n_shared_experts": 2, "n_routed_experts": 128, "num_experts_per_tok": 6},
    "glm4_moe": {"head_dim": 128},
    "gpt_neox": {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16},
    "granitemoehybrid": {
        "num_hidden_layers": 2,
        "layer_types": ["mamba", "attention"],
        "position_embedding_type": "nope",
    },
    "hunyuan_v1_dense": {"head_dim": 128},
    "lfm2": {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]},
    "lfm2_moe": {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]},
    "minicpm3": {
        "rope_scaling": {
            **{"rope_type": "longrope", "original_max_position_embeddings": 32768},
            **{f"{kind}_factor": [1.0 + i for i in range(16)] for kind in ("short", "long")},
        }
    },
    "mistral3": {"tie_word_embeddings": False},
    "nemotron": {"num_key_value_heads": 8},
    "phimoe": {"attention_bias": True, "lm_head_bias": True},
    "recurrent_gemma": {"num_key_value_heads": 1},
    # These are as some published checkpoints are.
    "gemma3_text:scaled": {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "deepseek_v3:yarn": {"rope_scaling": {**YARN, "factor": 40.0, "mscale": 1.0, "mscale_all_dim": 1.0}},
    "mistral:no-window": {"sliding_window": None},
    "starcoder2:window": {"sliding_window": 4096},
    "deepseek_v3:resaved": {},
    "llama:resaved": {"rope_theta": 500000.0, "num_key_value_heads": 8},
    "llama:llama3": {"rope_theta": 500000.0, "rope_scaling": LLAMA3, "tie_word_embeddings": True},
    "llama:linear": {"rope_scaling": {"rope_type": "linear", "factor": 4.0}},
    "qwen2:yarn": {"rope_theta": 1e6, "rope_scaling": YARN},
    "qwen3:yarn": {"rope_theta": 1e6, "rope_scaling": YARN, "num_key_value_heads": 8},
    "phi3:longrope": {"rope_scaling": LONGROPE, "max_position_embeddings": 131072},
    "phi3:window": {"sliding_window": 2047},
    "gpt_neox:sequential": {"use_parallel_residual": False},
    "gpt2:by-layer": {"scale_attn_by_inverse_layer_idx": True},
}
# These have only the keys that transformers 5 saves. The others have the published ones too.
ONLY_NEW_KEYS = {"llama:resaved", "deepseek_v3:resaved"}

_TASKS = (
    auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)


def class_of(family):
    """A class for text alone does not take the config of a model that also sees."""
    names = (task[family] for task in _TASKS if family in task)
    return next((n for n in names if getattr(transformers, n).config_class.model_type == family), None)


def of(families):
    """The designs of those families that are causal language models."""
    others = {
        *auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
        *auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
        "whisper",
    }
    chosen = {family for family in families if family not in others and class_of(family)}
    return sorted(chosen | {design for design in FIELDS if design.partition(":")[0] in chosen})


def write(design, folder):
    family = design.partition(":")[0]
    fields = {**FIELDS.get(family, {}), **FIELDS.get(design, {})}
    config = transformers.AutoConfig.for_model(family, architectures=[class_of(family)], **fields)
    with tempfile.TemporaryDirectory() as whole:
        config.save_pretrained(whole)
        shrinking.shrink({"name": whole, "out": folder})
    config = transformers.AutoConfig.from_pretrained(folder)
    _write_tokenizer(folder, config.get_text_config().vocab_size)
    saved = json.loads((folder / "config.json").read_text())
    text = saved.get("text_config", saved)
    if design not in ONLY_NEW_KEYS:
        text.update(spellings.older_keys(config.get_text_config(), text))
        saved.update({key: text[key] for key in ("vocab_size", "tie_word_embeddings") if key in text})
    (folder / "config.json").write_text(json.dumps(saved, indent=2))
    if family == "gpt2":  # the published one has no head, and so no prefix
        weights = load_file(folder / "model.safetensors")
        weights = {name.removeprefix("transformer."): value for name, value in weights.items()}
        save_file(weights, folder / "model.safetensors", {"format": "pt"})


def _write_tokenizer(folder, size):
    """A converter wants one. Token n is the word "n"."""
    words = tokenizers.models.WordLevel({str(n): n for n in range(size)}, unk_token="0")
    special = {"unk_token": "0", "bos_token": "1", "eos_token": "2", "pad_token": "0"}
    made = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words), **special)
    made.save_pretrained(folder)
