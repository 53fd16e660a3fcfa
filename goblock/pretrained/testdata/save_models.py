"""Saves tiny random models in ways that the stored checkpoints lack, each with what transformers computes."""

import copy
import sys
from pathlib import Path

import torch
import transformers as hf
from safetensors.torch import save_file

from recording.borrowed import precision

SIZES = {
    "vocab_size": 31,
    "hidden_size": 16,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
    "max_position_embeddings": 12,
    "attn_implementation": "eager",
}
LLAMA = {**SIZES, "intermediate_size": 10, "num_key_value_heads": 2}


def sharded(model, folder):
    model.save_pretrained(folder, max_shard_size="4KB")


def pickled(model, folder):
    model.config.save_pretrained(folder)
    torch.save(model.state_dict(), folder / "pytorch_model.bin")


def in_bfloat16(model, folder):
    copy.deepcopy(model).bfloat16().save_pretrained(folder)


MODELS = {
    "gpt2-untied": (hf.GPT2LMHeadModel, {**SIZES, "tie_word_embeddings": False, "n_inner": 16}, sharded),
    "gpt2-relu": (hf.GPT2LMHeadModel, {**SIZES, "activation_function": "relu"}, pickled),
    "bert-masked": (hf.BertForPreTraining, {**SIZES, "intermediate_size": 10}, pickled),
    "llama-attention-bias": (hf.LlamaForCausalLM, {**LLAMA, "attention_bias": True}, sharded),
    "llama-mlp-bias": (hf.LlamaForCausalLM, {**LLAMA, "mlp_bias": True}, pickled),
    "llama-tied": (hf.LlamaForCausalLM, {**LLAMA, "tie_word_embeddings": True}, in_bfloat16),
    "mistral": (hf.MistralForCausalLM, {**LLAMA, "sliding_window": 12, "head_dim": 6}, sharded),
    "mixtral-stacked": (hf.MixtralForCausalLM, {**LLAMA, "experts_implementation": "eager"}, pickled),
}

torch.manual_seed(0)
torch.set_num_threads(1)
torch.set_grad_enabled(False)
for name, (kind, settings, save) in MODELS.items():
    model = kind(kind.config_class(**settings)).eval()
    for parameter in model.parameters():
        parameter.copy_((0.4 * torch.randn_like(parameter)).bfloat16())
    save(model, Path(sys.argv[1], name))

    recorded = {"input_ids": torch.randint(31, (2, 12))}
    for dtype in ("float32", "float64"):
        with precision(getattr(torch, dtype)):
            model.to(getattr(torch, dtype))
            if hasattr(model.base_model, "rotary_emb"):  # its frequencies were rounded to float32
                model.base_model.rotary_emb = type(model.base_model.rotary_emb)(model.config)
            run = model.base_model if name.startswith("bert") else model
            recorded[f"output.{dtype}"] = run(recorded["input_ids"])[0].contiguous()
    save_file(recorded, Path(sys.argv[1], f"{name}.safetensors"))
