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
_FFN = (
    "(ffn?|ffw|fwd|feedforward|forward|mlp|pf|pwff|fc|dense|filter|intermediate|inter|inner|linear|expanded)"
)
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
    ("dtype", r"(torch|param|params|compute)?dtype"),
    ("config", r".*(config|cfg|conf|configuration)|(model)?(args|h?params|hps?|opts?|options|settings)"),
]

# Beside a width with a plainer name, these are no width of the model.
_OTHER_WIDTHS = r"(in|input|num|n)(channels|chans)|(ssm)?state(size|dim)|dstate|featuresize|codebook.*"
_PLAIN_WIDTHS = r"hiddensizes?|dmodel|embed(ding)?dim|(img|image|patch)size"

# Sizes that only some models have, by their names in transformers. A port is told the reference's.
_ALIASES = [
    ("image_size", r"(img|image|input)(size|res|resolution)"),
    ("patch_size", r"patch(size)?"),
    ("num_channels", r"(in|input|num|n)(channels|chans)"),
    ("num_labels", rf"{_COUNT}(classes|labels)"),
    ("projection_dim", r"(output|out|proj|projection)dim"),
    ("hidden_sizes", r"dims|hiddensizes"),
    ("num_mel_bins", rf"{_COUNT}mels?(bins)?"),
    ("max_source_positions", r"(n|max)(audio|source)(ctx|positions)"),
    ("max_target_positions", r"(n|max)(text|target)(ctx|positions)"),
    ("type_vocab_size", rf"{_COUNT}(segments|tokentypes)"),
    ("state_size", r"dstate|(ssm)?state(size|dim)"),
    ("conv_kernel", r"dconv|convkernel(size)?"),
    ("time_step_rank", r"dtrank"),
    ("n_groups", rf"{_COUNT}groups"),
    ("original_max_position_embeddings", r"(initial|original)(max)?(context|seq)(len|length)"),
]

# The activation that each function makes when it is applied to a gate.
GATED = {"silu": "swiglu", "gelu": "geglu", "gelu_tanh": "geglu_tanh", "relu": "reglu"}
UNGATED = {gated: function for function, gated in GATED.items()}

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
    return None if name.startswith("_") or not name else _lookup(_MEANINGS, name)


def _lookup(table: list[tuple[str, str]], name: str) -> str | None:
    return next((meaning for meaning, pattern in table if re.fullmatch(pattern, squeeze(name))), None)


def meaning(name: str, siblings: Iterable[str]) -> str | None:
    """The setting that a name stands for, among the other names of its constructor or its config."""
    return _among(name, tuple(map(str, siblings)))


@functools.lru_cache(4096)
def _among(name: str, siblings: tuple[str, ...]) -> str | None:
    tags = _tags(siblings)
    has_plain_width = any(re.fullmatch(_PLAIN_WIDTHS, squeeze(sibling)) for sibling in siblings)

    def alone(name: str) -> str | None:
        if has_plain_width and re.fullmatch(_OTHER_WIDTHS, squeeze(name)):
            return None
        return _meaning(name) or _meaning("_".join(word for word in name.split("_") if word not in tags))

    if alone(name) != "hidden":
        return alone(name)
    # "Hidden" is the model's width unless a sibling already is.
    others = set(map(alone, siblings))
    return "dim_feedforward" if "d_model" in others and "dim_feedforward" not in others else "d_model"


@functools.lru_cache(256)
def _tags(names: tuple[str, ...]) -> set[str]:
    """Where no name is plainly a width: the words, such as vit, that mark a width and a count of heads."""
    if {"d_model", "hidden"} & set(map(_meaning, names)):
        return set()
    marked = {(word, meant) for name in names for word, meant in _without_a_word(name)}
    of_heads = {word for word, meant in marked if meant == "nhead"}
    return {word for word in of_heads if {(word, "d_model"), (word, "hidden")} & marked}


def _without_a_word(name: str) -> list[tuple[str, str | None]]:
    words = name.split("_")
    return [(word, _meaning("_".join(words[:i] + words[i + 1 :]))) for i, word in enumerate(words[:-1])]


def loose_meaning(name: str) -> str | None:
    """What a name that must be given a value may stand for, if its first word is a prefix."""
    meant = _meaning(name) or next((meant for _, meant in _without_a_word(name)[:1]), None)
    return "d_model" if meant == "hidden" else meant


def alias(name: str) -> str | None:
    """The name in transformers of a size that only some models have."""
    return _lookup(_ALIASES, name) or _lookup(_ALIASES, name.partition("_")[2])


def is_plain(name: str) -> bool:
    """Whether a name of a rate or a width can only be about a part that every block has."""
    place = f"(attn|attention|resid|residual|proj|hidden|act|activation|relu|out|output|{_FFN})?"
    if _meaning(name) == "dropout":
        return bool(re.fullmatch(rf"{place}p?drop(out)?(p|rate|prob|probability|ratio)?", squeeze(name)))
    return _meaning(name) != "hidden"


def part(name: str) -> str | None:
    """The kind of submodule that an argument, or a class, of this name would be."""
    return _lookup(_PARTS, name)
