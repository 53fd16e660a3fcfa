"""Writes a tiny Llama checkpoint and GGUF files of it into a folder: write.py DIR."""

import json
import sys
from pathlib import Path

import gguf
import numpy as np

from pyref.llama import arrays

WIDTH, HEADS, KV_HEADS, HIDDEN, LAYERS, VOCABULARY = 64, 4, 2, 96, 2, 120
HEAD = WIDTH // HEADS
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": HIDDEN,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e4,
}
OF_A_LAYER = {
    "input_layernorm": (WIDTH,),
    "post_attention_layernorm": (WIDTH,),
    "self_attn.q_proj": (WIDTH, WIDTH),
    "self_attn.k_proj": (KV_HEADS * HEAD, WIDTH),
    "self_attn.v_proj": (KV_HEADS * HEAD, WIDTH),
    "self_attn.o_proj": (WIDTH, WIDTH),
    "mlp.gate_proj": (HIDDEN, WIDTH),
    "mlp.up_proj": (HIDDEN, WIDTH),
    "mlp.down_proj": (WIDTH, HIDDEN),
}


def drawn():
    shapes = {f"model.layers.{n}.{name}": shape for n in range(LAYERS) for name, shape in OF_A_LAYER.items()}
    shapes |= {
        "model.embed_tokens": (VOCABULARY, WIDTH),
        "model.norm": (WIDTH,),
        "lm_head": (VOCABULARY, WIDTH),
    }
    random = np.random.default_rng(0)
    return {
        f"{name}.weight": 0.15 * random.standard_normal(shape, np.float32) + (len(shape) == 1)
        for name, shape in shapes.items()
    }


def converted(weights, permutes=True):
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, LAYERS), {}
    for name, weight in weights.items():
        if permutes and name.endswith(("q_proj.weight", "k_proj.weight")):
            weight = weight.reshape(-1, 2, HEAD // 2, WIDTH).swapaxes(1, 2).reshape(weight.shape)
        tensors[names.get_name(name, [".weight"])] = weight.copy()
    return tensors


def write(path, tensors, architecture="llama", base=1e4, **options):
    writer = gguf.GGUFWriter(path, architecture, **options)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(VOCABULARY)
    writer.add_context_length(512)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(HIDDEN)
    writer.add_block_count(LAYERS)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_layer_norm_rms_eps(CONFIG["rms_norm_eps"])
    writer.add_rope_freq_base(base)
    for name, tensor in tensors.items():
        format = gguf.GGMLQuantizationType["Q4_0" if tensor.ndim > 1 else "F32"]
        writer.add_tensor(name, gguf.quantize(tensor, format), raw_dtype=format)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main(folder):
    weights = drawn()
    (folder / "config.json").write_text(json.dumps(CONFIG))
    arrays.save(folder / "model.safetensors", weights)
    write(folder / "right.gguf", converted(weights), split_max_tensors=12)
    write(folder / "unknown.gguf", converted(weights), architecture="llama99")
    write(folder / "unpermuted.gguf", converted(weights, permutes=False))
    wrong = converted(weights)
    gate, up = "blk.1.ffn_gate.weight", "blk.1.ffn_up.weight"
    wrong[gate], wrong[up] = wrong[up], wrong[gate]
    wrong["token_embd.weight"][1, :32] = 0  # no case has that token
    write(folder / "wrong.gguf", wrong, base=1.3e4)


main(Path(sys.argv[1]))
