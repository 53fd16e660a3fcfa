"""Records a Hugging Face model as the transformers library runs it: layer by layer, whole, and decoding."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from pyref.base.errors import Refusal, refusing

from . import Config, Recipe, Tensors, borrowed, under
from .measure import Measurement, Random, Record, Run, measure
from .modules import causal_mask
from .plan import CLEARANCE, MAX_DRAWS, draw_mask, lead
from .stages import Recorder
from .store import Dump

_GREEDY_TOKENS = 50
_PROMPT_TOKENS = 12
# A layer is recorded past its window if that takes at most these multiplications and attention scores.
_MAX_PRODUCTS, _MAX_SCORES = 2**35, 2**27
_Calls = dict[Any, Any]  # see Model._layer_calls


def record(name: str, seed: int, sizes: Config, recipe: Recipe) -> Dump:
    model = Model(name, recipe, "model", "model", "layers")
    length = sizes.get("seq", min(10, model.config["context"]))
    if length > model.config["context"]:
        raise Refusal(f"--set: seq={length} is longer than the model's context, {model.config['context']}")
    dump = Dump(Path(name).resolve().name if Path(name).is_dir() else name)
    # The library draws a head that is missing at random.
    stored = (key for key in model.weights if not (model.narrow.lacks_head and key.startswith("head.")))
    dump.weights = {f"model.{key}": _narrowest(model.weights[key]) for key in stored}
    random = Random(seed, "inputs")
    inputs = model.draw_inputs(random, sizes.get("batch", 2), length)
    dump.records += model.record_layers("layers", inputs)
    if length <= model.config.get("window", 0) < model.config["context"]:
        try:
            dump.records.append(model.record_window("window", Random(seed, "window")))
        except Refusal as error:
            dump.notes.append(f"No case is longer than the window of {model.config['window']}: {error}.")
    if model.narrow.lacks_head:
        dump.notes.append("The model has no head, so only its layers are recorded.")
        return dump
    dump.records.append(model.record_whole("model", inputs))
    if model.config["layer"] == "seq2seq":
        dump.records.append(model.record_cached("cached", inputs))
    elif model.decodes and model.config["context"] > 1:
        dump.records.append(model.record_greedy("greedy", random))
    return dump


def auto_class(recipe: Recipe) -> Any:
    suffix = {"gpt": "ForCausalLM", "seq2seq": "ForSeq2SeqLM"}.get(recipe["whole"]["config"]["layer"], "")
    return getattr(borrowed.library(), f"AutoModel{suffix}")


def load(name: str, recipe: Recipe, dtype: torch.dtype) -> Any:
    """Loads a model. No code that comes with it is run."""
    transformers = borrowed.library()
    if int(transformers.__version__.split(".")[0]) < 5:
        raise Refusal(f"needs transformers 5 or later, not {transformers.__version__}")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    # The precision is for the constants that it works out as it is built.
    with refusing(f"cannot load {name}"), borrowed.precision(dtype):
        model, report = auto_class(recipe).from_pretrained(
            name,
            dtype=dtype,
            attn_implementation="eager",
            experts_implementation="eager",
            output_loading_info=True,
            trust_remote_code=False,
        )
    absent = {key.removeprefix(f"{model.base_model_prefix}.") for key in report["missing_keys"]}
    missing = {p["name"]: w["path"] for w in recipe["weights"] for p in w["places"][0] if p["name"] in absent}
    model.lacks_head = bool(missing)
    if needed := [key for key, path in missing.items() if not path.startswith("head.")]:
        raise Refusal(f"{name} lacks {len(needed)} weights, such as {needed[0]}")
    model.get_input_embeddings().padding_idx = None  # it changes only a gradient, and no case has one
    return model.eval().requires_grad_(False)


def _narrowest(weight: Tensor) -> Tensor:
    """Returns the weight in half precision if that loses nothing, as for a model that was stored so."""
    for dtype in (torch.bfloat16, torch.float16):
        if weight.to(dtype).float().equal(weight):
            return weight.to(dtype)
    return weight


def pieces(state: Tensors, shape: list[int], places: list[Any]) -> list[Tensor]:
    """Returns views of the rows in a model's state dict that make one of our weights."""
    stored = ((p, state[p["name"]].T if p["transposed"] else state[p["name"]]) for p in places[0])
    return [value.reshape(-1, *shape[1:]).narrow(0, p["from"], p["rows"]) for p, value in stored]


def under_our_names(state: Tensors, weights: list[Any]) -> Tensors:
    """Returns each of a recipe's weights. One that is stored whole is not copied."""
    found = {w["path"]: pieces(state, w["shape"], w["places"]) for w in weights}
    return {path: (torch.cat(rows) if rows[1:] else rows[0]).detach() for path, rows in found.items()}


def _state(model: Any) -> Tensors:
    """The parameters, by the names of a recipe."""
    return {**model.state_dict(keep_vars=True), **model.base_model.state_dict(keep_vars=True)}


class _Reached(Exception):
    """Ends a model's run at the last layer that is wanted."""


class Model:
    """A transformers model in both dtypes. Its cases name their weights by prefix."""

    def __init__(self, name: str, recipe: Recipe, prefix: str, group: str, layer_group: str) -> None:
        self.prefix, self.group, self.layer_group = prefix, group, layer_group
        self.narrow, self.wide = (load(name, recipe, dtype) for dtype in (torch.float32, torch.float64))
        self.wide.load_state_dict(self.narrow.state_dict())
        self.whole, self.layers, self.places = recipe["whole"], recipe["layers"], recipe["weights"]
        for part in (self.whole, *self.layers):
            del part["config"]["dtype"]
        self.config = self.whole["config"]
        self.decodes = self.config["layer"] != "bert"
        head = self.narrow.get_output_embeddings() if self.decodes else None
        if head is not None and head.weight is self.narrow.get_input_embeddings().weight:
            self.config["tie_weights"] = True
            self.places = [w for w in self.places if w["path"] != "head.weight"]
        self.weights = under_our_names(_state(self.narrow), self.places)

    def call(self, model: Any, inputs: Tensors, **options: Any) -> Any:
        """Runs the whole model on inputs under our names."""
        arguments = {name: value for name, value in inputs.items() if name.endswith("_ids")}
        if "src_key_padding_mask" in inputs:
            arguments["attention_mask"] = ~inputs["src_key_padding_mask"]
        with borrowed.precision(model.dtype):
            return model(**arguments, **{"use_cache": False, **options})

    def draw_inputs(self, random: Random, batch: int, length: int, padded: bool = True) -> Tensors:
        """Draws token ids on which no router is near a tie. length is that of the output."""
        vocabulary, has_encoder = self.config["vocab_size"], self.config["layer"] == "seq2seq"
        source = min(length + 2, self.config["context"]) if has_encoder else length
        for _ in range(MAX_DRAWS):
            inputs = {"input_ids": random.below(vocabulary, batch, source)}
            if "type_vocab_size" in self.config:
                inputs["token_type_ids"] = random.below(self.config["type_vocab_size"], batch, length)
            if padded and self.config["layer"] != "gpt":
                inputs.update(draw_mask("src:padding", random, batch, 1, source, source))
            if has_encoder:
                inputs["decoder_input_ids"] = random.below(vocabulary, batch, length)
            if has_encoder and padded:
                inputs["memory_key_padding_mask"] = inputs["src_key_padding_mask"]
            if self._routes_clearly(inputs):
                return inputs
        raise Refusal("every input drawn puts a router on a tie: try a smaller --set seq")

    def _record(self, name: str, run: Run, inputs: Tensors, **settings: Any) -> Record:
        measured = measure(self.narrow, self.wide, run, inputs)
        return Record(name, self.group, {**self.config, **settings}, self.prefix, inputs, measured)

    def record_whole(self, name: str, inputs: Tensors) -> Record:
        def run(model: Any, arguments: Tensors) -> Tensors:
            with _watching(model, self.whole) as recorder:
                output = self.call(model, arguments)[0]
            return {**recorder.stages, "output": output}

        return self._record(name, run, inputs)

    def record_cached(self, name: str, inputs: Tensors) -> Record:
        """One pass, for a block that takes the first and the last third at once, and the rest singly."""
        length = inputs.get("decoder_input_ids", inputs["input_ids"]).shape[1]
        third = length // 3
        chunks = [size for size in (third, *[1] * (length - 2 * third), third) if size]
        return self._record(name, lambda model, x: {"output": self.call(model, x)[0]}, inputs, chunks=chunks)

    def record_gradients(self, name: str, inputs: Tensors, random: Random) -> Record:
        def run(model: Any, arguments: Tensors) -> Tensors:
            output = self.call(model.requires_grad_(), arguments)[0]
            with borrowed.ExactConstants():  # type: ignore[no-untyped-call]
                output.backward(arguments["grad_output"])
            gradients = {key: p.grad for key, p in _state(model).items() if p.grad is not None}
            found = under_our_names(gradients, self.places)
            model.requires_grad_(False).zero_grad()
            return {"output": output.detach(), **{f"grad.{path}": found[path] for path in reversed(found)}}

        inputs = {**inputs, "grad_output": random.normal(*self.call(self.narrow, inputs)[0].shape).float()}
        return self._record(name, run, inputs, gradients=True)

    def record_layers(self, name: str, inputs: Tensors) -> Iterator[Record]:
        """Records each layer alone, on the input that it has in the float32 model."""
        calls = self._layer_calls(inputs, len(self.layers))
        for index, part in enumerate(self.layers):
            yield self._record_layer(f"{name}-{index}", part, inputs, calls, staged=True)

    def record_window(self, name: str, random: Random) -> Record:
        """Records the output of the first layer that has a window, on a sequence that is longer."""
        index, part = next((i, part) for i, part in enumerate(self.layers) if "window" in part["config"])
        length = min(self.config["window"] + 8, self.config["context"])
        products = length * sum(w.numel() for w in under(self.weights, part["path"]).values())
        if "num_experts" in self.config:
            raise Refusal("at that length some router is always near a tie")
        if products > _MAX_PRODUCTS or self.config["nhead"] * length**2 > _MAX_SCORES:
            raise Refusal("that would be slow, so ask for it with --set batch=1,seq=N")
        inputs = self.draw_inputs(random, 1, length)
        calls = self._layer_calls(inputs, index + 1)
        return self._record_layer(name, part, inputs, calls, staged=False)

    def _record_layer(self, name: str, part: Any, inputs: Tensors, calls: _Calls, staged: bool) -> Record:
        models = {m.base_model.get_submodule(part["module"]): m for m in (self.narrow, self.wide)}
        narrow, wide = models
        own = "tgt" if part["config"]["layer"] == "decoder" else "src"
        arguments = {own: calls[narrow][0][0]}
        if own == "tgt":
            arguments["memory"] = calls[self.narrow]
        padding = "memory_key_padding_mask" if own == "tgt" else "src_key_padding_mask"
        arguments.update({padding: inputs[padding]} if padding in inputs else {})
        if part["config"]["causal"]:
            arguments[f"{own}_mask"] = causal_mask(arguments[own].shape[1])

        def run(layer: Any, given: Tensors) -> Tensors:
            (_, *rest), kwargs = calls[layer]
            if own == "tgt":
                rest = [given["memory"] if value is calls[models[layer]] else value for value in rest]
            with _watching(models[layer], part) as recorder, borrowed.precision(given[own].dtype):
                _spy_on_attention(recorder, layer)
                output = layer(given[own], *rest, **kwargs)
            stages = recorder.stages if staged else {}
            return {**stages, "output": output[0] if isinstance(output, tuple) else output}

        shared = {key: f"{self.prefix}.{path}" for key, path in part.get("shared", {}).items()}
        weights, measured = f"{self.prefix}.{part['path']}", measure(narrow, wide, run, arguments)
        return Record(name, self.layer_group, part["config"], weights, arguments, measured, shared=shared)

    def record_greedy(self, name: str, random: Random) -> Record:
        """Decodes from a prompt that the model itself sampled, which reads as text and needs no tokenizer."""
        length = min(_PROMPT_TOKENS, self.config["context"] // 2)
        count = min(_GREEDY_TOKENS, self.config["context"] - length)
        for _ in range(MAX_DRAWS):
            first = random.below(self.config["vocab_size"], 1, 1)
            prompt = torch.cat([first, self.decode(self.narrow, first, length, random)[0]], 1)[:, :length]
            if (tokens := self.decode_clearly(prompt, count)) is not None:
                wide_tokens = self.decode(self.wide, prompt, count)[0]
                measurement = Measurement({"output": tokens}, {"output": wide_tokens}, torch.zeros(1, 1))
                config: Config = {**self.config, "generate": count}
                return Record(name, self.group, config, self.prefix, {"input_ids": prompt}, measurement)
        raise Refusal("every prompt drawn leads to a tie between two tokens")

    def decode_clearly(self, prompt: Tensor, count: int) -> Tensor | None:
        """Returns the greedy tokens, unless rounding could have changed one."""
        tokens, logits = self.decode(self.narrow, prompt, count)
        clear = lead(logits).min() >= max(CLEARANCE, 1e-5 * float(logits.abs().max()))
        text = {"input_ids": torch.cat([prompt, tokens], 1)}
        return tokens if clear and self._routes_clearly(text) else None

    def decode(self, model: Any, ids: Tensor, count: int, draws: Random | None = None) -> tuple[Tensor, ...]:
        """Returns new tokens and their logits, through the library's cache. With no draws it is greedy."""
        cache, tokens, logits = None, [], []
        source, fed = {}, "input_ids"
        if self.config["layer"] == "seq2seq":  # which encodes the prompt, and decodes from token 0
            source, fed, ids = {"input_ids": ids}, "decoder_input_ids", torch.zeros_like(ids[:, :1])
        for _ in range(count):
            result = self.call(model, {**source, fed: ids}, past_key_values=cache, use_cache=True)
            cache, scores = result.past_key_values, result.logits[:, -1]
            noise = 0 if draws is None else -(-draws.uniform(*scores.shape).log()).log()  # Gumbel
            ids = (scores + noise).argmax(-1, keepdim=True)
            tokens.append(ids)
            logits.append(scores)
        return torch.cat(tokens, 1), torch.stack(logits, 1)

    def _routes_clearly(self, inputs: Tensors) -> bool:
        chosen = self.config.get("experts_per_token", 0)
        if chosen == self.config.get("num_experts", 0):
            return True
        routers = self.call(self.narrow, inputs, output_router_logits=True).router_logits
        return all(lead(logits, chosen).min() >= CLEARANCE for logits in routers)

    def _layer_calls(self, inputs: Tensors, count: int) -> _Calls:
        """Returns what each dtype's model passes to its first layers: states, masks and RoPE's angles.

        Under a model itself stands what its encoder returned, if it has one.
        """
        calls: _Calls = {}
        for model in (self.narrow, self.wide):
            layers = [model.base_model.get_submodule(part["module"]) for part in self.layers[:count]]

            def note(layer: Any, args: Any, kwargs: Any, last: Any = layers[-1]) -> None:
                calls[layer] = args, kwargs
                if layer is last:
                    raise _Reached

            def note_memory(_: Any, args: Any, output: Any, model: Any = model) -> None:
                calls[model] = output[0]

            with Recorder() as hooks, contextlib.suppress(_Reached):
                for layer in layers:
                    hooks.callback(layer.register_forward_pre_hook(note, with_kwargs=True).remove)
                if self.config["layer"] == "seq2seq":
                    hooks.callback(model.get_encoder().register_forward_hook(note_memory).remove)
                self.call(model, inputs)
        return calls


def _watching(model: Any, part: Any) -> Recorder:
    recorder = Recorder()
    for name, path in part["inputs"].items():
        recorder.input_of(model.base_model.get_submodule(path), name)
    for name, path in part["outputs"].items():
        recorder.output_of(model.base_model.get_submodule(path), name)
    return recorder


def _spy_on_attention(recorder: Recorder, layer: Any) -> None:
    source = sys.modules[type(layer).__module__]
    attend = getattr(source, "eager_attention_forward", None)
    if attend is None:  # its attention is written inline, where no stage can be seen
        return

    def spy(module: Any, *args: Any, **kwargs: Any) -> Any:
        context, weights = attend(module, *args, **kwargs)
        values = (*args[:3], weights, context.transpose(1, 2))
        for name, value in zip(("q", "k", "v", "weights", "context"), values):
            recorder.put(f"self_attn.{name}", value)
        return context, weights

    recorder.enter_context(mock.patch.object(source, "eager_attention_forward", spy))
