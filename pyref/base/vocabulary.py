"""What the usual names of constructor arguments and config fields mean.

A name gets the class built, and says what the class claims. What it then computes is observed, so a misread
name cannot pass a block.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable

_COUNT = "(n|num|nb|no|number|numberof)?"
_SIZE = "(dims?|dimensions?|size|width|channels|features|units|len|length)"
_FFN = "(ffn?|ffw|fwd|feedforward|forward|mlp|pf|pwff|fc|dense|filter|intermediate|inner|linear|expanded)"
_NORM = "(norm|ln|lnorm|layernorm|normalize|normalise|normalization)"
_PART = "(enc|encoder|dec|decoder|transformer|hidden)?"

# Matched in order against the whole name, in lower case and without underscores.
_MEANINGS = [
    ("drop_path", r".*(droppath|stochasticdepth|layerdrop).*"),
    ("dropout", r".*drop(out)?(p|rate|prob|probability|ratio)?\d?|dropout.*|p|rate"),
    ("bias", r"(use|add|has|with|enable)?(linear)?bias(es)?"),
    ("some_bias", r"(use|add|has|with)?(qkv|attn|attention|mlp|ffn?|proj|out|norm|ln)bias(es)?"),
    ("layer_norm_eps", r"(.*norm|ln|rms)?eps(ilon)?|eps(ilon)?(ln|norm|layernorm)"),
    ("activation", r"(hidden|ffn?|mlp)?(act|activation|nonlinearity)(fn|func|function|layer|name|type)?"),
    ("activation", r"gate(act|activation)(fn)?"),
    ("norm_first", rf"(use|is|do)?({_NORM}(first|before)|pre{_NORM})"),
    ("norm_last", rf"(use|is|do)?({_NORM}(last|after)|post{_NORM})"),
    ("norm_order", rf"{_NORM}(position|pos|placement|location|order|style|type|mode|scheme)"),
    ("batch_first", r"batchfirst"),
    ("causal", r"(use|is)?causal(mask|attn|attention)?|mask(ed)?"),
    ("tie_weights", r"(use)?(tied?(word)?(weights?|embeddings?)?|weighttying)"),
    ("final_norm", r"(use|add)?final(norm|ln|layernorm)"),
    ("rope_base", r"(rope|rotary)(emb)?(base|theta)|theta"),
    ("rope_fraction", r"(partial)?(rope|rotary)(emb)?(fraction|pct|percent|percentage)|partialrotaryfactor"),
    ("rope_width", r"(rope|rotary)(emb)?dim"),
    ("window", r"(sliding|local)?(attention|attn)?window(size|len|length)?"),
    ("score_cap", r"(attn|attention|scores?)(logits?)?(soft)?cap(ping)?|(soft)?cap"),
    ("logit_cap", r"(final)?logits?(soft)?cap(ping)?"),
    ("attention_scale", r"(attn|attention|qk|softmax|scores?)(scale|scaling|multiplier)|scale"),
    ("attention_scalar", r"querypreattnscalar"),
    ("relative_distance", r"(rel|relative)?(attention|pos)?maxdistance"),
    ("num_experts", rf"(moe)?{_COUNT}(local|routed)?experts?"),
    (
        "experts_per_token",
        rf"{_COUNT}expertsper(tok|token)|(moe|router)?topk|{_COUNT}(active|activated)experts",
    ),
    ("renormalises", r"normtopkprob|renormali[sz]e"),
    (
        "ratio",
        rf"{_FFN}?(hidden)?(ratio|mult|multiplier|expansion|expand|widening|widen)(factor|ratio|rate)?",
    ),
    ("ratio", rf"{_FFN}(factor|scale)"),
    (
        "num_kv_heads",
        rf"{_COUNT}(kv|keyvalue)(heads?|groups)|kvn(um)?heads?|{_COUNT}(querygroups|localheads)",
    ),
    ("nhead", rf"{_COUNT}{_PART}(self|cross)?(attention|attn|att|query|q)?{_COUNT}heads?(num|count)?|n?h"),
    ("head_dim", rf"(attention|attn)?head{_SIZE}|kvchannels|(d|dim)(head|perhead|k|v|q|kv|key|value)"),
    ("num_layers", rf"{_COUNT}{_PART}(layers|blocks)|(n|num){_PART}(layer|block)|depth|n|layer(num|count)"),
    ("vocab_size", rf"(src|tgt|trg)?{_COUNT}vocab(ulary)?(size)?|(n|num)(tokens?|embeddings)"),
    ("context", r"blocksize|n?ctx(len|length|size)?|n(positions|ctx)|context(len|length|size|window)"),
    ("context", r"max(imum)?(seq|sequence|context|ctx|pos|position|positions|t)?(len|length|embeddings)?"),
    ("context", r"(seq|sequence)(len|length)|maxtokens"),
    ("dim_feedforward", rf"{_PART}(d|n|dim|num)?{_FFN}(hidden|hid|embed|inner|numhiddens)?{_SIZE}?"),
    ("dim_feedforward", rf"(hidden|hid){_FFN}{_SIZE}?|expansion{_SIZE}"),
    ("dim_feedforward", rf"(moe|expert|sharedexpert|shared){_FFN}(hidden)?{_SIZE}"),
    ("hidden", rf"(d|n|dim|num)?(hidden|hiddens|hid|h){_SIZE}?"),
    ("d_model", rf"{_PART}(d|n|dim|num)?(model|emb|embd|embed|embedding|state|in|inp|input|out){_SIZE}?"),
    ("d_model", rf"{_COUNT}{_SIZE}|(feature|feat|token|query|key|value|output|resid){_SIZE}|d|c|e|nx"),
    ("d_model", rf"(memory|context|cross|kv){_SIZE}|[kv]dim"),
    ("layer_index", r"(layer|block)(idx|id|index|number)"),
    ("device", r"device"),
    ("config", r".*(config|cfg|conf|configuration)|(model)?(args|h?params|hps?|opts?|options|settings)"),
]

# The activation that each function makes when it is applied to a gate.
GATED = {"silu": "swiglu", "gelu": "geglu", "gelu_tanh": "geglu_tanh", "relu": "reglu"}

_PARTS = [
    ("attention", r".*(attn|attention)(block|layer|module)?|mha"),
    ("feed_forward", r"(positionwise)?(ffn?|feedforward|mlp)(block|layer|module|net|network)?"),
    ("layer", r"(encoder|decoder|transformer)?(layer|block)"),
    ("norm", r"(final)?(layer)?norm"),
]


def squeeze(name: str) -> str:
    return name.lower().replace("_", "")


@functools.cache
def _meaning(name: str) -> str | None:
    return None if name.startswith("_") else _lookup(_MEANINGS, name)


def _lookup(table: list[tuple[str, str]], name: str) -> str | None:
    return next((meaning for meaning, pattern in table if re.fullmatch(pattern, squeeze(name))), None)


def meaning(name: str, siblings: Iterable[str]) -> str | None:
    """The setting that a name stands for. "Hidden" is the model's width unless a sibling already is."""
    found = _meaning(name)
    if found != "hidden":
        return found
    others = {_meaning(sibling) for sibling in siblings}
    return "dim_feedforward" if "d_model" in others and "dim_feedforward" not in others else "d_model"


def is_plain(name: str) -> bool:
    """Whether a name of a rate or a width can only be about a part that every block has."""
    place = f"(attn|attention|resid|residual|proj|hidden|act|activation|relu|out|output|{_FFN})?"
    if _meaning(name) == "dropout":
        return bool(re.fullmatch(rf"{place}p?drop(out)?(p|rate|prob|probability|ratio)?", squeeze(name)))
    return _meaning(name) != "hidden"


def part(name: str) -> str | None:
    """The kind of submodule that an argument, or a class, of this name would be."""
    return _lookup(_PARTS, name)
