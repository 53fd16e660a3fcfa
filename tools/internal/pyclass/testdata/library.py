"""Tiny models of the transformers library, whose configs are made where the review cannot see."""

from transformers import (
    Gemma2Config,
    Gemma2ForCausalLM,
    LlamaConfig,
    LlamaForCausalLM,
    RobertaConfig,
    RobertaModel,
)

SIZES = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 40, "num_hidden_layers": 2}
SIZES.update(vocab_size=31, attn_implementation="eager")


def yarn():
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 1e4}
    return LlamaForCausalLM(LlamaConfig(**SIZES, max_position_embeddings=256, rope_parameters=rope))


def gemma():
    return Gemma2ForCausalLM(Gemma2Config(**SIZES, head_dim=16, num_key_value_heads=1, sliding_window=4))


def roberta():
    return RobertaModel(RobertaConfig(**SIZES, max_position_embeddings=40), add_pooling_layer=False)
