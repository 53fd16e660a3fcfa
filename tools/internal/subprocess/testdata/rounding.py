"""Correct blocks in PyTorch that round in different places.

Each line of input gives a folder of cases and a block's habits.
"""

import json
import math
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file


class Block:
    def __init__(self, habits, config, weights, inputs):
        self.habits, self.config, self.dtype = habits, config, getattr(torch, config["dtype"])
        inner = torch.float32 if habits["only_at_the_end"] else self.dtype
        self.weights = {name: t.to(inner) for name, t in weights.items()}
        self.inputs = {name: t.to(inner) if t.is_floating_point() else t for name, t in inputs.items()}

    def linear(self, prefix, x):
        weight, bias = self.weights[prefix + "weight"], self.weights.get(prefix + "bias")
        if self.habits["linear"] == "fused" or bias is None:
            return F.linear(x, weight, bias)
        return x @ weight.T + bias

    def norm(self, name, x):
        weight, bias = self.weights[name + ".weight"], self.weights.get(name + ".bias")
        eps, is_rms = self.config["layer_norm_eps"], self.config.get("norm") == "rms"
        if self.habits["norm"] == "fused" and not is_rms:
            return F.layer_norm(x, x.shape[-1:], weight, bias, eps)
        y = x if self.habits["norm"] == "each" else x.float()
        y = y if is_rms else y - y.mean(-1, keepdim=True)
        y = (y * torch.rsqrt((y * y).mean(-1, keepdim=True) + eps)).to(x.dtype) * weight
        return y if bias is None else y + bias

    def activate(self, x):
        name, each = self.config["activation"], self.habits["activation"] == "each"
        if name == "relu":
            return x.relu()
        if name == "swiglu":
            return x * x.sigmoid() if each else F.silu(x)
        return x * 0.5 * (1 + torch.erf(x / math.sqrt(2))) if each else F.gelu(x)

    def drop(self, site, x):
        keep = self.inputs.get("keep." + site)
        return x if keep is None else x * keep / (1 - self.config["dropout"])

    def rotate(self, x):
        rates = self.config.get("rope_base", 1e4) ** -(torch.arange(0, x.shape[-1], 2) / x.shape[-1])
        angles = torch.arange(x.shape[2])[:, None] * rates
        cos, sin, (a, b) = angles.cos().to(x.dtype), angles.sin().to(x.dtype), x.chunk(2, -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

    def mask(self, owner, q):
        total = torch.zeros(1, 1, 1, 1, dtype=q.dtype)
        for name in (owner + "_mask", owner + "_key_padding_mask"):
            if (mask := self.inputs.get(name)) is None:
                continue
            if mask.dtype is torch.bool:
                fill = torch.finfo(q.dtype).min if self.habits["finite_fill"] else -math.inf
                mask = torch.zeros(mask.shape, dtype=q.dtype).masked_fill(mask, fill)
            if "padding" in name:
                mask = mask[:, None, None]
            total = total + (mask.unflatten(0, q.shape[:2]) if mask.dim() == 3 else mask)
        return total

    def attend(self, name, owner, x, memory):
        heads = self.config["nhead"]
        width, key_heads = x.shape[-1] // heads, self.config.get("num_kv_heads", heads)
        sizes, order = (
            [heads, key_heads, key_heads],
            (0, 2, 1, 3) if self.config["batch_first"] else (1, 2, 0, 3),
        )

        def project(x):
            return (
                self.linear(name + ".in_proj_", x).unflatten(-1, (-1, width)).permute(order).split(sizes, 1)
            )

        q, k, v = project(x)
        if memory is not None:
            _, k, v = project(memory)
        elif self.config.get("rope"):
            q, k = self.rotate(q), self.rotate(k)
        k, v = (t.repeat_interleave(heads // key_heads, 1) for t in (k, v))
        way, mask = self.habits["attention"], self.mask(owner, q)
        if way == "fused" and "keep." + name not in self.inputs:
            context = F.scaled_dot_product_attention(q, k, v, mask.expand(-1, -1, q.shape[2], k.shape[2]))
        else:
            scores = (q @ k.mT * width**-0.5 if way == "eager" else q * width**-0.5 @ k.mT) + mask
            if way == "each":
                weights = (scores - scores.amax(-1, keepdim=True)).exp()
                weights = weights / weights.sum(-1, keepdim=True)
            else:
                weights = scores.softmax(-1, dtype=torch.float32).to(q.dtype)
            context = self.drop(name, weights) @ v
        return self.linear(name + ".out_proj.", context.permute(*map(order.index, range(4))).flatten(2))

    def feed_forward(self, x):
        hidden = self.linear("linear1.", x)
        if "linear_gate.weight" in self.weights:
            hidden = self.activate(self.linear("linear_gate.", x)) * hidden
        else:
            hidden = self.activate(hidden)
        return self.linear("linear2.", self.drop("dropout", hidden))

    def run(self):
        own = "tgt" if "tgt" in self.inputs else "src"
        x, branches = self.inputs[own], [lambda x: self.attend("self_attn", own, x, None), self.feed_forward]
        if own == "tgt":
            branches.insert(1, lambda x: self.attend("multihead_attn", "memory", x, self.inputs["memory"]))
        for n, branch in enumerate(branches, 1):
            if self.config["norm_first"]:
                x = x + self.drop(f"dropout{n}", branch(self.norm(f"norm{n}", x)))
            else:
                x = self.norm(f"norm{n}", x + self.drop(f"dropout{n}", branch(x)))
        return x.to(self.dtype).contiguous()


torch.set_num_threads(1)
for line in sys.stdin:
    request = json.loads(line)
    for case in Path(request["folder"]).iterdir():
        tensors = (load_file(case / f"{name}.safetensors") for name in ("weights", "inputs"))
        block = Block(request["habits"], json.loads((case / "config.json").read_text()), *tensors)
        save_file({"output": block.run()}, case / "outputs.safetensors")
    print("{}", flush=True)
