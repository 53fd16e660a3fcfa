"""Correct self-attention blocks, each in another style."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn import TransformerEncoderLayer  # noqa: F401


def mlp(width, hidden, activation=nn.GELU, bias=True):
    return nn.Sequential(nn.Linear(width, hidden, bias), activation(), nn.Linear(hidden, width, bias))


class Wrapped(nn.Module):
    """nn.MultiheadAttention inside, sequence first, and the attention weights returned before the output."""

    def __init__(self, embed_dim, num_heads, ff_dim, dropout=0.1):
        super().__init__()
        self.attn = nn.MultiheadAttention(embed_dim, num_heads, dropout=dropout)
        self.ff = mlp(embed_dim, ff_dim, nn.ReLU)
        self.norms = nn.ModuleList(nn.LayerNorm(embed_dim) for _ in range(2))
        self.drop = nn.Dropout(dropout)

    def forward(self, x, attn_mask=None, key_padding_mask=None):
        mixed, weights = self.attn(x, x, x, attn_mask=attn_mask, key_padding_mask=key_padding_mask)
        x = self.norms[0](x + self.drop(mixed))
        return weights, self.norms[1](x + self.drop(self.ff(x)))


class Separate(nn.Module):
    """Declared in a misleading order, under misleading names, with a mask in which 1 keeps."""

    def __init__(self, hid_dim, n_heads, pf_dim, dropout, device):
        super().__init__()
        self.fc2, self.fc1 = nn.Linear(pf_dim, hid_dim), nn.Linear(hid_dim, pf_dim)
        self.ln_a, self.ln_b = nn.LayerNorm(hid_dim, eps=1e-12), nn.LayerNorm(hid_dim, eps=1e-12)
        self.w_o, self.w_v, self.w_q, self.w_k = (nn.Linear(hid_dim, hid_dim) for _ in range(4))
        self.heads = n_heads
        self.scale = torch.sqrt(torch.FloatTensor([hid_dim // n_heads])).to(device)
        self.drop = nn.Dropout(dropout)

    def forward(self, src, src_mask):
        v, k, q = (
            w(src).unflatten(-1, (self.heads, -1)).transpose(1, 2) for w in (self.w_q, self.w_v, self.w_k)
        )
        energy = (q @ k.mT / self.scale).masked_fill(src_mask == 0, -1e10)
        mixed = (self.drop(energy.softmax(-1)) @ v).transpose(1, 2).flatten(2)
        src = self.ln_b(src + self.w_o(mixed))
        return self.ln_a(src + self.fc2(self.fc1(src).relu()))


@dataclass(frozen=True)
class ModelConfig:
    n_embd: int = 768
    n_head: int = 12
    block_size: int = 1024
    dropout: float = 0.0
    bias: bool = False


class Configured(nn.Module):
    """A dataclass, no biases, and causality built in."""

    def __init__(self, config):
        super().__init__()
        width, self.config = config.n_embd, config
        self.ln_1, self.ln_2 = (nn.LayerNorm(width, bias=config.bias) for _ in range(2))
        self.c_attn, self.c_proj = (
            nn.Linear(width, 3 * width, config.bias),
            nn.Linear(width, width, config.bias),
        )
        self.mlp = mlp(width, 4 * width, bias=config.bias)

    def forward(self, x):
        q, k, v = self.c_attn(self.ln_1(x)).unflatten(-1, (3, self.config.n_head, -1)).permute(2, 0, 3, 1, 4)
        rate = self.config.dropout if self.training else 0
        mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=rate, is_causal=True)
        x = x + self.c_proj(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(self.ln_2(x))


class Head(nn.Module):
    def __init__(self, width, size):
        super().__init__()
        self.key, self.query, self.value = (nn.Linear(width, size) for _ in range(3))
        self.register_buffer("tril", torch.ones(16, 16).tril())

    def forward(self, x):
        length, k = x.shape[1], self.key(x)
        scores = self.query(x) @ k.mT * k.shape[-1] ** -0.5
        return scores.masked_fill(self.tril[:length, :length] == 0, -math.inf).softmax(-1) @ self.value(x)


class PerHead(nn.Module):
    """A module for each head, a causal buffer of 16 positions, and a dict for a config."""

    def __init__(self, cfg):
        super().__init__()
        width, heads = cfg["emb_dim"], cfg["n_heads"]
        self.heads = nn.ModuleList(Head(width, width // heads) for _ in range(heads))
        self.proj, self.ffwd = nn.Linear(width, width), mlp(width, width, nn.ReLU)
        self.ln1, self.ln2 = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x):
        x = x + self.proj(torch.cat([head(self.ln1(x)) for head in self.heads], -1))
        return x + self.ffwd(self.ln2(x))


class Norm(nn.Module):
    """By hand, with the gain applied before the division and stored as its distance from 1."""

    def __init__(self, size):
        super().__init__()
        self.b, self.g = nn.Parameter(torch.zeros(1, 1, size)), nn.Parameter(torch.zeros(1, 1, size))

    def forward(self, x):
        centred = x - x.mean(-1, keepdim=True)
        return (1 + self.g) * centred / (centred.pow(2).mean(-1, keepdim=True) + 1e-6).sqrt() + self.b


class Einsum(nn.Module):
    """Raw parameters with an axis for the heads, a softmax by hand, and a float mask of four axes."""

    def __init__(self, **kwargs):
        super().__init__()
        d, h, f = kwargs["d_model"], kwargs["n_heads"], kwargs.get("d_mlp", 256)
        shapes = {"q": (h, d, d // h), "k": (h, d, d // h), "v": (h, d, d // h), "o": (h, d // h, d)}
        self.w = nn.ParameterDict(
            {k: torch.empty(s) for k, s in {**shapes, "up": (d, f), "down": (f, d)}.items()}
        )
        sizes = {"q": (h, d // h), "k": (h, d // h), "v": (h, d // h), "o": d, "up": f, "down": d}
        self.b = nn.ParameterDict({name: torch.zeros(size) for name, size in sizes.items()})
        self.first, self.second = Norm(d), Norm(d)

    def forward(self, resid, bias=None):
        x = self.first(resid)
        q, k, v = (torch.einsum("btd,hde->bthe", x, self.w[n]) + self.b[n] for n in "qkv")
        scores = torch.einsum("bshe,bthe->bhts", k, q) / math.sqrt(q.shape[-1])
        if bias is not None:
            scores = scores + bias
        weights = (scores - scores.amax(-1, keepdim=True)).exp()
        mixed = torch.einsum("bshe,bhts->bthe", v, weights / weights.sum(-1, keepdim=True))
        resid = resid + torch.einsum("bthe,hed->bthd", mixed, self.w["o"]).sum(2) + self.b["o"]
        hidden = self.second(resid) @ self.w["up"] + self.b["up"]
        hidden = 0.5 * hidden * (1 + torch.erf(hidden / math.sqrt(2)))
        return resid + hidden @ self.w["down"] + self.b["down"]


class Conv1D(nn.Module):
    def __init__(self, outputs, inputs):
        super().__init__()
        self.weight, self.bias = (
            nn.Parameter(torch.randn(inputs, outputs)),
            nn.Parameter(torch.zeros(outputs)),
        )

    def forward(self, x):
        return torch.addmm(self.bias, x.flatten(0, 1), self.weight).unflatten(0, x.shape[:2])


class Convolutional(nn.Module):
    """Transposed weights, q, k and v interleaved, convolutions, and masks of (batch, keys)."""

    def __init__(self, hidden_size, num_attention_heads, intermediate_size):
        super().__init__()
        self.heads = num_attention_heads
        self.qkv, self.out = Conv1D(3 * hidden_size, hidden_size), Conv1D(hidden_size, hidden_size)
        self.up, self.down = (
            nn.Conv1d(hidden_size, intermediate_size, 1),
            nn.Conv1d(intermediate_size, hidden_size, 1),
        )
        self.n1, self.n2 = nn.LayerNorm(hidden_size), nn.LayerNorm(hidden_size)

    def forward(self, hidden_states, attention_mask=None, output_attentions=False):
        v, q, k = self.qkv(hidden_states).unflatten(-1, (-1, 3, self.heads)).permute(3, 0, 4, 1, 2)
        scores = q @ k.mT / math.sqrt(q.shape[-1])
        if attention_mask is not None:
            scores = scores + (1.0 - attention_mask[:, None, None, :]) * torch.finfo(scores.dtype).min
        x = self.n1(hidden_states + self.out((scores.softmax(-1) @ v).permute(0, 2, 3, 1).flatten(2)))
        return {"last_hidden_state": self.n2(x + self.down(F.gelu(self.up(x.mT))).mT)}


class SelfAttention(nn.Module):
    """Fused keys and values, no bias on either, and heads folded into the batch."""

    def __init__(self, h, d_model):
        super().__init__()
        self.h = h
        self.to_q, self.to_out = nn.Linear(d_model, d_model), nn.Linear(d_model, d_model)
        self.to_kv = nn.Linear(d_model, 2 * d_model, bias=False)
        self.v_bias = nn.Parameter(torch.zeros(d_model))

    def forward(self, x, mask):
        k, v = self.to_kv(x).chunk(2, -1)
        parts = self.to_q(x), k, v + self.v_bias
        q, k, v = (t.unflatten(-1, (self.h, -1)).transpose(1, 2).flatten(0, 1) for t in parts)
        scores = torch.bmm(q, k.mT) * q.shape[-1] ** -0.5
        if mask is not None:
            scores.masked_fill_(mask.repeat_interleave(self.h, 0), -math.inf)
        return self.to_out(
            torch.bmm(scores.softmax(-1), v).unflatten(0, (-1, self.h)).transpose(1, 2).flatten(2)
        )


class PositionwiseFeedForward(nn.Sequential):
    def __init__(self, d_model, d_ff):
        super().__init__(*mlp(d_model, d_ff))


class Assembled(nn.Module):
    """Takes its parts ready made."""

    def __init__(self, size, self_attn, feed_forward):
        super().__init__()
        self.self_attn, self.feed_forward = self_attn, feed_forward
        self.before, self.between = nn.LayerNorm(size), nn.LayerNorm(size)

    def forward(self, x, mask=None):
        x = x + self.self_attn(self.before(x), mask)
        return x + self.feed_forward(self.between(x))


class Lazy(nn.Module):
    """Has no parameters until it is called, writes each head into a buffer, and takes a causal flag."""

    def __init__(self, num_hiddens, ffn_num_hiddens, num_heads):
        super().__init__()
        self.size = num_hiddens // num_heads
        self.q, self.k, self.v, self.o, self.down = (nn.LazyLinear(num_hiddens) for _ in range(5))
        self.up = nn.LazyLinear(ffn_num_hiddens)
        self.a, self.b = nn.LayerNorm(num_hiddens), nn.LayerNorm(num_hiddens)

    def forward(self, x, is_causal=False):
        q, k, v, mixed = self.q(x), self.k(x), self.v(x), torch.empty_like(x)
        for start in range(0, x.shape[-1], self.size):
            head = slice(start, start + self.size)
            mixed[..., head] = F.scaled_dot_product_attention(
                q[..., head], k[..., head], v[..., head], is_causal=is_causal
            )
        x = self.a(x + self.o(mixed))
        return self.b(x + self.down(self.up(x).clamp(min=0)))


class Fixed(nn.Module):
    """Every size is written into it, the length too."""

    def __init__(self):
        super().__init__()
        self.attn = nn.MultiheadAttention(40, 5, batch_first=True)
        self.ff, self.a, self.b = mlp(40, 40), nn.LayerNorm(40), nn.LayerNorm(40)
        self.register_buffer("future", torch.ones(10, 10, dtype=torch.bool).triu(1))

    def forward(self, x):
        y = self.a(x)
        x = x + self.attn(y, y, y, attn_mask=self.future, need_weights=False)[0]
        return x + self.ff(self.b(x))


class Online(nn.Module):
    """Takes the keys three at a time, as FlashAttention does, and is given its input three times."""

    def __init__(self, dim, heads=8, mlp_ratio=2.0):
        super().__init__()
        self.heads = heads
        self.q, self.k, self.v, self.o = (nn.Linear(dim, dim) for _ in range(4))
        self.ff, self.a, self.b = mlp(dim, int(dim * mlp_ratio)), nn.LayerNorm(dim), nn.LayerNorm(dim)

    def forward(self, value, key, query):
        pairs = (self.q, query), (self.k, key), (self.v, value)
        q, k, v = (w(x).unflatten(-1, (self.heads, -1)).transpose(1, 2) for w, x in pairs)
        peak, total, mixed = torch.full_like(q[..., :1], -math.inf), 0, 0
        for keys, values in zip(k.split(3, 2), v.split(3, 2)):
            scores = q @ keys.mT / math.sqrt(q.shape[-1])
            higher = torch.maximum(peak, scores.amax(-1, keepdim=True))
            weights, decay, peak = (scores - higher).exp(), (peak - higher).exp(), higher
            total, mixed = total * decay + weights.sum(-1, keepdim=True), mixed * decay + weights @ values
        x = self.a(query + self.o((mixed / total).transpose(1, 2).flatten(2)))
        return self.b(x + self.ff(x))


class Looping(Wrapped):
    """Takes one example at a time, slices its mask, and reads a config that is not the file's."""

    def __init__(self, args):
        super().__init__(args.d_model, args.num_heads, args.d_ff)

    def forward(self, x, mask=None):
        mask = None if mask is None else mask[: x.shape[1], : x.shape[1]]
        return torch.stack([Wrapped.forward(self, example, mask)[1] for example in x])


class Obscure(Wrapped):
    """Nothing about it can be guessed."""

    def __init__(self, plan):
        super().__init__(*plan)

    def forward(self, bundle):
        return super().forward(bundle["tokens"], key_padding_mask=bundle["absent"])
