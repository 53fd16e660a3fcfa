"""Saves tiny random models in ways that the stored checkpoints lack, each with what transformers computes."""

import copy
import json
import sys
from pathlib import Path

import torch
import transformers as hf
from safetensors.torch import save_file

from pyref.record.borrowed import precision

SIZES = {
    "vocab_size": 31,
    "hidden_size": 16,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
    "max_position_embeddings": 12,
    "attn_implementation": "eager",
}
LLAMA = {**SIZES, "intermediate_size": 10, "num_key_value_heads": 2}
MISTRAL = {**LLAMA, "sliding_window": None}


def sharded(model, folder):
    model.save_pretrained(folder, max_shard_size="4KB")


def pickled(model, folder):
    model.config.save_pretrained(folder)
    torch.save(model.state_dict(), folder / "pytorch_model.bin")


def in_bfloat16(model, folder):
    copy.deepcopy(model).bfloat16().save_pretrained(folder)


def with_config(**keys):
    """Adds keys to config.json, as a person or another tool would."""

    def save(model, folder):
        model.save_pretrained(folder)
        config = folder / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | keys))

    return save


def beside_other_weights(model, folder):
    with_config(transformers_weights="chosen.safetensors")(model, folder)
    (folder / "model.safetensors").rename(folder / "chosen.safetensors")
    save_file({k: torch.ones_like(v) for k, v in model.state_dict().items()}, folder / "model.safetensors")


UNREAD = {"max_window_layers": 1, "attn_logit_softcapping": 2.0, "num_local_experts": 8}
EXPERTS = {
    "num_experts": 3,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 6,
    "experts_implementation": "eager",
}
WINDOW = {"use_sliding_window": True, "sliding_window": 4}
YARN = {
    "type": "yarn",
    "factor": 3.0,
    "beta_fast": 1.5,
    "beta_slow": 0.1,
    "mscale": 2.0,
    "mscale_all_dim": 0.5,
}
MODELS = {
    "llama-bare": (hf.LlamaModel, {**LLAMA, "pad_token_id": 3}, sharded),
    "mistral-classifier": (hf.MistralForSequenceClassification, MISTRAL, sharded),
    "llama-unread-keys": (
        hf.LlamaForCausalLM,
        LLAMA,
        with_config(**UNREAD, sliding_window=64, pad_token_id=-1),
    ),
    "mistral-unread-keys": (hf.MistralForCausalLM, MISTRAL, with_config(**UNREAD, attention_bias=True)),
    "llama-two-ropes": (
        hf.LlamaForCausalLM,
        {**LLAMA, "rope_theta": 50.0},
        with_config(rope_scaling={"rope_type": "default"}),
    ),
    "llama-chosen-weights": (hf.LlamaForCausalLM, LLAMA, beside_other_weights),
    "llama-ends": (
        hf.LlamaForCausalLM,
        {**LLAMA, "eos_token_id": list(range(8, 20))},
        with_config(eos_token_id=1),
    ),
    "gpt2-ends": (
        hf.GPT2LMHeadModel,
        {**SIZES, "eos_token_id": list(range(5, 30)), "pad_token_id": 30},
        pickled,
    ),
    "gpt2-untied": (hf.GPT2LMHeadModel, {**SIZES, "tie_word_embeddings": False, "n_inner": 16}, sharded),
    "gpt2-relu": (hf.GPT2LMHeadModel, {**SIZES, "activation_function": "relu"}, pickled),
    "bert-masked": (hf.BertForPreTraining, {**SIZES, "intermediate_size": 10}, pickled),
    "llama-attention-bias": (hf.LlamaForCausalLM, {**LLAMA, "attention_bias": True}, sharded),
    "llama-mlp-bias": (hf.LlamaForCausalLM, {**LLAMA, "mlp_bias": True}, pickled),
    "llama-tied": (hf.LlamaForCausalLM, {**LLAMA, "tie_word_embeddings": True}, in_bfloat16),
    "mistral": (hf.MistralForCausalLM, {**LLAMA, "sliding_window": 12, "head_dim": 6}, sharded),
    "mixtral-stacked": (hf.MixtralForCausalLM, {**LLAMA, "experts_implementation": "eager"}, pickled),
    "qwen3-moe-stacked": (
        hf.Qwen3MoeForCausalLM,
        {**LLAMA, **EXPERTS, **WINDOW, "norm_topk_prob": True},
        pickled,
    ),
    "qwen3-by-layer": (
        hf.Qwen3ForCausalLM,
        {
            **LLAMA,
            **WINDOW,
            "head_dim": 6,
            "attention_bias": True,
            "layer_types": ["sliding_attention", "full_attention"],
        },
        sharded,
    ),
    "llama-yarn": (hf.LlamaForCausalLM, {**LLAMA, "head_dim": 16}, with_config(rope_scaling=YARN)),
    "neox-in-sequence": (
        hf.GPTNeoXForCausalLM,
        {
            **SIZES,
            "intermediate_size": 10,
            "use_parallel_residual": False,
            "attention_bias": False,
            "rotary_pct": 0.5,
        },
        sharded,
    ),
    "phi-tied": (hf.PhiForCausalLM, {**LLAMA, "tie_word_embeddings": True}, sharded),
    "roberta-masked": (
        hf.RobertaForMaskedLM,
        {**LLAMA, "max_position_embeddings": 16, "pad_token_id": 3},
        pickled,
    ),
    "distilbert-classifier": (hf.DistilBertForSequenceClassification, {**SIZES, "hidden_dim": 10}, sharded),
}

for model_type in sys.argv[2:]:
    folder = Path(sys.argv[1], "defaults", model_type)
    folder.mkdir(parents=True)
    hf.AutoConfig.for_model(model_type).to_json_file(folder / "config.json", use_diff=False)

torch.manual_seed(0)
torch.set_num_threads(1)
torch.set_grad_enabled(False)
for name, (kind, settings, save) in MODELS.items():
    model = kind(kind.config_class(**settings)).eval()
    for parameter in model.parameters():
        parameter.copy_((0.4 * torch.randn_like(parameter)).bfloat16())
    folder = Path(sys.argv[1], name)
    save(model, folder)
    options = {key: value for key, value in settings.items() if key.endswith("implementation")}
    model = kind.from_pretrained(folder, dtype=torch.float32, **options)

    recorded = {"input_ids": torch.randint(31, (2, 12))}
    recorded["input_ids"][0, 3:6] = torch.tensor([0, 3, 30])  # each padding token
    for dtype in ("float32", "float64"):
        with precision(getattr(torch, dtype)):
            model.to(getattr(torch, dtype))
            if hasattr(model.base_model, "rotary_emb"):  # its frequencies were rounded to float32
                model.base_model.rotary_emb = type(model.base_model.rotary_emb)(model.config)
            run = model.base_model if "bert" in name or name.endswith("classifier") else model
            recorded[f"output.{dtype}"] = run(recorded["input_ids"])[0].contiguous()
    with torch.enable_grad(), precision(torch.float64):
        run(recorded["input_ids"])[0].sum().backward()
    recorded["gradient"] = model.get_input_embeddings().weight.grad
    if name.endswith("ends"):
        batch = torch.randint(30, (8, 2))
        for index, prompts in enumerate([batch, *batch.split(1)]):
            ended = model.generate(prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=10)
            recorded |= {f"prompts.{index}": prompts.clone(), f"ended.{index}": ended[:, 2:].contiguous()}
        assert any(recorded[f"ended.{index}"].shape[1] < 10 for index in range(9)), "no sequence ended"
    save_file(recorded, Path(sys.argv[1], f"{name}.safetensors"))
