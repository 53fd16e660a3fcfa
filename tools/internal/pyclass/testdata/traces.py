"""traces.py OUT MODEL PLAN... runs a NumPy port of a Hugging Face model, and writes a trace for each plan.

A plan is words joined by +: a rounding (kv16, f16, bf16, q8, q4), a fault with any layer (eps@3), a style
(paired, turned, prescaled, layers), or seed=N, which draws a correct port of its own.
MODEL may be tiny-llama or tiny-experts, which are made first.
"""

import json
import math
import random
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

IDS = np.random.default_rng(0).integers(3, 200, (1, 23))


def bfloat(x):
    return ((np.ascontiguousarray(x).view(np.uint32) + 0x8000) & 0xFFFF0000).view(np.float32)


def integers(x, levels, block):
    blocks = x.reshape(-1, block)
    unit = np.abs(blocks).max(-1, keepdims=True) / levels + 1e-30
    return (np.round(blocks / unit) * unit).reshape(x.shape)


ROUND = {
    "": lambda x: x,
    "f16": lambda x: x.astype(np.float16).astype(np.float32),
    "bf16": bfloat,
    "q8": lambda x: integers(x, 127, math.gcd(32, x.shape[-1])),
    "q8row": lambda x: integers(x, 127, x.shape[-1]),
    "q4": lambda x: integers(x, 7, math.gcd(32, x.shape[-1])),
    "q4row": lambda x: integers(x, 7, x.shape[-1]),
}
ROUNDED = {}


class Port:
    def __init__(self, config, weights, plan):
        self.c, self.w, self.words, self.shown, self.layer = config, weights, set(plan.split("+")), {}, -1
        self.stored = next((word for word in ROUND if word in self.words), "")
        self.cache = "f16" if "kv16" in self.words else ""
        self.operands = self.results = ""
        self.share, self.draw = 1.0, random.Random(plan)
        if plan.startswith("seed="):
            choose = self.draw.choice
            self.stored, self.cache = choose(list(ROUND)), choose(["", "f16", "bf16", "q8"])
            self.operands = choose(["", "q8"]) if self.stored.startswith("q") else self.stored
            self.results, self.share = choose(["", "", "f16", "bf16"]), choose([1, 1, 0.6])
            self.words |= {
                choose(["", "paired"]),
                choose(["", "turned"]),
                choose(["", "", "prescaled", "layers"]),
            }
        self.kept = {}

    def has(self, fault):
        return fault in self.words or f"{fault}@{self.layer}" in self.words

    def show(self, name, x):
        x = ROUND[self.results](x.astype(np.float32))
        is_kept = self.kept.setdefault(name, self.draw.random() < self.share and "layers" not in self.words)
        if is_kept or name in ("layer", "embedded"):
            self.shown[f"{name}-{self.layer}"] = np.array(x.T if "turned" in self.words else x, order="C")
        return x

    def matrix(self, name, is_turned=False):
        if (name, self.stored) not in ROUNDED:
            ROUNDED[name, self.stored] = ROUND[self.stored](self.w[name].T if is_turned else self.w[name])
        return ROUNDED[name, self.stored]

    def linear(self, x, name, is_turned=False):
        matrix, last = self.matrix(f"{name}.weight", is_turned), name.rpartition(".")[2]
        y = ROUND[self.operands](x) @ (matrix if self.has(f"transposed-{last}") else matrix.T)
        return y if self.has(f"unbiased-{last}") else y + self.w.get(f"{name}.bias", 0)

    def norm(self, x, name, eps):
        if (f"{name}.bias" in self.w) != self.has("mean"):
            x = x - x.mean(-1, keepdims=True)
        square = (x * x).sum(-1, keepdims=True) / (x.shape[-1] - self.has("bessel"))
        y = (
            x
            / np.sqrt(square + (1e-3 if self.has("eps") else eps))
            * (self.w[f"{name}.weight"] + self.has("offset"))
        )
        return self.show(
            ".".join(name.split(".")[-2:]).lstrip("0123456789."), y + self.w.get(f"{name}.bias", 0)
        )

    def bent(self, x, kind):
        kind = next((other for other in ("silu", "gelu", "gelu_new", "relu") if self.has(other)), kind)
        return {
            "silu": lambda: x * (1 + np.tanh(x / 2)) / 2,
            "gelu": lambda: x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2,
            "gelu_new": lambda: x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x**3))) / 2,
            "relu": lambda: np.maximum(x, 0),
        }[kind]().astype(np.float32)

    def rotated(self, name, x, width):
        x = x.reshape(len(x), -1, width)
        base = self.c["rope_parameters"]["rope_theta"] * (1.3 if self.has("base") else 1)
        angle = np.arange(len(x))[:, None, None] * base ** (-np.arange(0, width, 2) / width)
        angle = angle * (-1 if self.has("backwards") else 0.5 if self.has("stretched") else 1)
        if "paired" in self.words:  # as if the loader had reordered the rows
            x = np.stack(np.split(x, 2, -1), -1).reshape(x.shape)
        x = self.show(name, x)
        if "paired" in self.words or self.has("neighbours"):
            turned = (x[..., ::2] + 1j * x[..., 1::2]) * np.exp(1j * angle)
            return self.show(f"{name}-rope", np.stack([turned.real, turned.imag], -1).reshape(x.shape))
        turned = (x[..., : width // 2] + 1j * x[..., width // 2 :]) * np.exp(1j * angle)
        return self.show(f"{name}-rope", np.concatenate([turned.real, turned.imag], -1))

    def attend(self, q, k, v, width, is_causal):
        q, k, v = (
            t.reshape(len(t), -1, width).swapaxes(0, 1)
            for t in (q, ROUND[self.cache](k), ROUND[self.cache](v))
        )
        copies = len(q) // len(k)
        k, v = (np.tile(t, (copies, 1, 1)) if self.has("tiled") else np.repeat(t, copies, 0) for t in (k, v))
        scale = width**-0.5 * (1.25 if self.has("scale") else 1)
        scores = (self.show("scaled", q * scale) if "prescaled" in self.words else q * scale) @ k.swapaxes(
            1, 2
        )
        back = np.arange(q.shape[1])[:, None] - np.arange(q.shape[1])
        seen = (back >= -self.has("peeks")) | (not is_causal and not self.has("causal"))
        scores = np.where(seen & ~((back >= 8) & self.has("window")), scores, -np.inf)
        shares = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = ROUND[self.cache if self.cache != "q8" else ""](shares / shares.sum(-1, keepdims=True)) @ v
        return self.show("mixed", mixed.swapaxes(0, 1).reshape(q.shape[1], -1))

    def experts(self, x, at):
        votes = self.show("votes", x @ self.w[f"{at}.gate.weight"].T)
        y = np.zeros_like(x)
        for token, best in enumerate(np.argsort(-votes)[:, : self.c["num_experts_per_tok"]]):
            shares = np.exp(votes[token, best] - votes[token].max())
            for expert, share in zip(best, shares / shares.sum()):
                inner, outer = (
                    self.matrix(f"{at}.experts.{name}_proj")[expert] for name in ("gate_up", "down")
                )
                gate, up = np.split(inner @ x[token], 2)
                y[token] += share * (outer @ (self.bent(gate, "silu") * up))
        return y

    def llama(self):
        c, x = self.c, self.show("embedded", self.matrix("model.embed_tokens.weight")[IDS[0]])
        eps, width = c["rms_norm_eps"], c["hidden_size"] // c["num_attention_heads"]
        for self.layer in range(c["num_hidden_layers"]):
            at = f"model.layers.{self.layer}"
            h = self.norm(x, f"{at}.input_layernorm", eps)
            q, k = (self.rotated(n, self.linear(h, f"{at}.self_attn.{n}_proj"), width) for n in "qk")
            mixed = self.attend(q, k, self.show("v", self.linear(h, f"{at}.self_attn.v_proj")), width, True)
            x = self.show("middle", x + self.show("o", self.linear(mixed, f"{at}.self_attn.o_proj")))
            h = self.norm(x, f"{at}.post_attention_layernorm", eps)
            if "num_local_experts" in c:
                fed = self.experts(h, f"{at}.mlp")
            else:
                gate, up = (self.show(n, self.linear(h, f"{at}.mlp.{n}_proj")) for n in ("gate", "up"))
                fed = self.linear(self.show("gated", self.bent(gate, "silu") * up), f"{at}.mlp.down_proj")
            x = self.show("layer", x + self.show("fed", fed))
        self.layer = -2
        return self.linear(self.norm(x, "model.norm", eps), "lm_head")

    def gpt2(self):
        c, eps = self.c, self.c["layer_norm_epsilon"]
        places = self.w["transformer.wpe.weight"][np.arange(IDS.size) + self.has("late")]
        x = self.show("embedded", self.matrix("transformer.wte.weight")[IDS[0]] + places)
        for self.layer in range(c["n_layer"]):
            at = f"transformer.h.{self.layer}"
            qkv = self.show("qkv", self.linear(self.norm(x, f"{at}.ln_1", eps), f"{at}.attn.c_attn", True))
            mixed = self.attend(*np.split(qkv, 3, -1), c["n_embd"] // c["n_head"], True)
            x = self.show("middle", x + self.show("o", self.linear(mixed, f"{at}.attn.c_proj", True)))
            wide = self.show("wide", self.linear(self.norm(x, f"{at}.ln_2", eps), f"{at}.mlp.c_fc", True))
            fed = self.linear(self.show("bent", self.bent(wide, "gelu_new")), f"{at}.mlp.c_proj", True)
            x = self.show("layer", x + self.show("fed", fed))
        self.layer = -2
        return self.linear(self.norm(x, "transformer.ln_f", eps), "lm_head")

    def bert(self):
        c, eps = self.c, self.c["layer_norm_eps"]
        x = (
            self.matrix("embeddings.word_embeddings.weight")[IDS[0]]
            + self.w["embeddings.token_type_embeddings.weight"][0]
        )
        x = x + self.w["embeddings.position_embeddings.weight"][np.arange(IDS.size) + self.has("late")]
        x = self.norm(self.show("embedded", x), "embeddings.LayerNorm", eps)
        for self.layer in range(c["num_hidden_layers"]):
            at = f"encoder.layer.{self.layer}"
            qkv = (
                self.show(n, self.linear(x, f"{at}.attention.self.{n}")) for n in ("query", "key", "value")
            )
            mixed = self.attend(*qkv, c["hidden_size"] // c["num_attention_heads"], False)
            x = self.show("middle", x + self.show("o", self.linear(mixed, f"{at}.attention.output.dense")))
            x = self.show("normed", self.norm(x, f"{at}.attention.output.LayerNorm", eps))
            bent = self.show(
                "bent", self.bent(self.show("wide", self.linear(x, f"{at}.intermediate.dense")), "gelu")
            )
            x = self.show("summed", x + self.show("fed", self.linear(bent, f"{at}.output.dense")))
            x = self.norm(x, f"{at}.output.LayerNorm", eps)
        return x


def loaded(name, out):
    """transformers only reads the files, or makes those of a tiny model."""
    import torch
    import transformers

    if not name.startswith("tiny-"):
        config = transformers.AutoConfig.from_pretrained(name)
        return getattr(transformers, config.architectures[0]).from_pretrained(name, dtype=torch.float32)
    torch.manual_seed(0)
    sizes = {"hidden_size": 96, "intermediate_size": 160, "num_hidden_layers": 3, "vocab_size": 200}
    kind = transformers.MixtralConfig if name == "tiny-experts" else transformers.LlamaConfig
    config = kind(**sizes, num_attention_heads=6, num_key_value_heads=2, initializer_range=0.1)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for gain in (weight for weight in model.parameters() if weight.dim() == 1):
        gain.data += 0.3 * torch.randn_like(gain)
    model.save_pretrained(out / name)
    return model


if __name__ == "__main__":
    out = Path(sys.argv[1])
    model = loaded(sys.argv[2], out)
    config = json.loads(model.config.to_json_string(use_diff=False))
    weights = {name: weight.numpy() for name, weight in model.state_dict().items()}
    for plan in sys.argv[3:]:
        port = Port(config, weights, plan)
        output = getattr(port, config["model_type"], port.llama)().astype(np.float32)
        save_file(
            {**port.shown, "input_ids": IDS[0], "output": np.array(output, order="C")},
            out / f"{plan}.safetensors",
        )
