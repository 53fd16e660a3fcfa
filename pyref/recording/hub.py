"""Records a Hugging Face model as the transformers library runs it: layer by layer, whole, and decoding."""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from . import CannotRecord, Config, Recipe, Tensors, borrowed, masks
from .measure import Measurement, Random, Record, measure
from .modules import causal_mask
from .plan import CLEARANCE, MAX_DRAWS, lead
from .stages import Recorder
from .store import Dump

_GREEDY_TOKENS = 50
_PROMPT_TOKENS = 12


def record(name: str, seed: int, sizes: Config, recipe: Recipe) -> Dump:
    model = Model(name, recipe)
    length = sizes.get("seq", min(10, model.config["context"]))
    if length > model.config["context"]:
        raise CannotRecord(
            f"--set: seq={length} is longer than the model's context, {model.config['context']}"
        )
    dump = Dump(Path(name).resolve().name if Path(name).is_dir() else name, both_formats=False)
    dump.weights = {f"model.{key}": _narrowest(value) for key, value in model.weights.items()}
    random = Random(seed, "inputs")
    inputs = model.draw_inputs(random, sizes.get("batch", 2), length)
    dump.records += model.record_layers("layers", "layers", "model", inputs)
    if model.narrow.lacks_head:
        del dump.weights["model.head.weight"]  # the library drew it at random
        dump.notes.append("The model has no lm_head, so only its layers are recorded.")
        return dump
    dump.records.append(model.record_whole("model", "model", "model", inputs))
    if model.decodes and model.config["context"] > 1:
        dump.records.append(model.record_greedy("greedy", "model", "model", random))
    return dump


def auto_class(recipe: Recipe) -> Any:
    is_gpt = recipe["whole"]["config"]["layer"] == "gpt"
    return borrowed.library().AutoModelForCausalLM if is_gpt else borrowed.library().AutoModel


def load(name: str, recipe: Recipe) -> Any:
    """Loads a model in float32. No code that comes with it is run."""
    transformers = borrowed.library()
    if int(transformers.__version__.split(".")[0]) < 5:
        raise CannotRecord(f"needs transformers 5 or later, not {transformers.__version__}")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        model, report = auto_class(recipe).from_pretrained(
            name,
            dtype=torch.float32,
            attn_implementation="eager",
            experts_implementation="eager",
            output_loading_info=True,
            trust_remote_code=False,
        )
    except Exception as error:  # the hub client, the JSON reader and the weight readers each have their own
        raise CannotRecord(f"cannot load {name}: {error}") from error
    model.lacks_head = set(report["missing_keys"]) == {"lm_head.weight"}
    if missing := sorted(
        key for key in report["missing_keys"] if not key.startswith(("pooler.", "lm_head."))
    ):
        raise CannotRecord(f"{name} lacks {len(missing)} weights, such as {missing[0]}")
    return model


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


def _gather(state: Tensors, shape: list[int], places: list[Any] | None) -> Tensor:
    """Returns one of our weights, or zeros if it has no place."""
    rows = pieces(state, shape, places) if places else [torch.zeros(shape)]
    return rows[0] if len(rows) == 1 else torch.cat(rows)


class Model:
    """A transformers model in both dtypes."""

    def __init__(self, name: str, recipe: Recipe) -> None:
        model = load(name, recipe)
        self.whole, self.layers = recipe["whole"], recipe["layers"]
        for part in (self.whole, *self.layers):
            del part["config"]["dtype"]
        self.config, self.decodes = self.whole["config"], model.can_generate()
        state = {**model.state_dict(), **model.base_model.state_dict()}
        self.weights = {w["path"]: _gather(state, w["shape"], w["places"]) for w in recipe["weights"]}
        if self.decodes and model.get_output_embeddings().weight is model.get_input_embeddings().weight:
            self.config["tie_weights"] = True
            del self.weights["head.weight"]
        self.narrow = model.eval().requires_grad_(False)
        self.wide = copy.deepcopy(model).double()
        if rotary := getattr(self.wide.base_model, "rotary_emb", None):
            with borrowed.precision(torch.float64):  # its frequencies were rounded to float32
                self.wide.base_model.rotary_emb = type(rotary)(model.config)

    def call(self, model: Any, inputs: Tensors, **options: Any) -> Any:
        """Runs the whole model on inputs under our names."""
        arguments = dict(inputs)
        if "src_key_padding_mask" in arguments:
            arguments["attention_mask"] = ~arguments.pop("src_key_padding_mask")
        with borrowed.precision(model.dtype):
            return model(**arguments, **{"use_cache": False, **options})

    def draw_inputs(self, random: Random, batch: int, length: int, padded: bool = True) -> Tensors:
        """Draws token ids on which no router is near a tie."""
        for _ in range(MAX_DRAWS):
            inputs = {"input_ids": random.below(self.config["vocab_size"], batch, length)}
            if self.config["layer"] == "bert":
                inputs["token_type_ids"] = random.below(self.config["type_vocab_size"], batch, length)
                inputs.update(masks.draw("src:padding", random, batch, 1, length, length) if padded else {})
            if self._routes_clearly(inputs):
                return inputs
        raise CannotRecord("every input drawn puts a router on a tie: try a smaller --set seq")

    def record_whole(self, name: str, group: str, weights: str, inputs: Tensors) -> Record:
        def run(model: Any, arguments: Tensors) -> Tensors:
            with _watching(model, self.whole) as recorder:
                output = self.call(model, arguments)[0]
            return {**recorder.stages, "output": output}

        return Record(name, group, self.config, weights, inputs, measure(self.narrow, self.wide, run, inputs))

    def record_layers(self, name: str, group: str, weights: str, inputs: Tensors) -> Iterator[Record]:
        """Records each layer alone, on the input that it has in the float32 model."""
        layer_masks = {key: value for key, value in inputs.items() if key.endswith("mask")}
        if self.config["causal"]:
            layer_masks["src_mask"] = causal_mask(inputs["input_ids"].shape[1])
        calls = {**self._layer_calls(self.narrow, inputs), **self._layer_calls(self.wide, inputs)}

        for index, part in enumerate(self.layers):
            twins = {m.base_model.get_submodule(part["module"]): m for m in (self.narrow, self.wide)}

            def run(layer: Any, arguments: Tensors, part: Any = part, twins: Any = twins) -> Tensors:
                args, kwargs = calls[layer]
                with _watching(twins[layer], part) as recorder, borrowed.precision(arguments["src"].dtype):
                    _spy_on_attention(recorder, layer)
                    output = layer(arguments["src"], *args[1:], **kwargs)
                return {**recorder.stages, "output": output}

            narrow, wide = twins
            arguments = {"src": calls[narrow][0][0], **layer_masks}
            measured = measure(narrow, wide, run, arguments)
            yield Record(
                f"{name}-{index}", group, part["config"], f"{weights}.{part['path']}", arguments, measured
            )

    def record_greedy(self, name: str, group: str, weights: str, random: Random) -> Record:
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
                return Record(name, group, config, weights, {"input_ids": prompt}, measurement)
        raise CannotRecord("every prompt drawn leads to a tie between two tokens")

    def decode_clearly(self, prompt: Tensor, count: int) -> Tensor | None:
        """Returns the greedy tokens, unless rounding could have changed one."""
        tokens, logits = self.decode(self.narrow, prompt, count)
        clear = lead(logits).min() >= max(CLEARANCE, 1e-5 * float(logits.abs().max()))
        return (
            tokens if clear and self._routes_clearly({"input_ids": torch.cat([prompt, tokens], 1)}) else None
        )

    def decode(
        self, model: Any, ids: Tensor, count: int, sampler: Random | None = None
    ) -> tuple[Tensor, Tensor]:
        """Returns new tokens and their logits, through the library's cache. With no sampler it is greedy."""
        cache, tokens, logits = None, [], []
        for _ in range(count):
            result = self.call(model, {"input_ids": ids}, past_key_values=cache, use_cache=True)
            cache, scores = result.past_key_values, result.logits[:, -1]
            noise = 0 if sampler is None else -(-sampler.uniform(*scores.shape).log()).log()  # Gumbel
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

    def _layer_calls(self, model: Any, inputs: Tensors) -> dict[Any, tuple[Any, Any]]:
        """Returns what the model passes to each layer: hidden states, masks and RoPE's angles."""
        calls: dict[Any, tuple[Any, Any]] = {}

        def note(layer: Any, args: Any, kwargs: Any) -> None:
            calls[layer] = args, kwargs

        with Recorder() as hooks:
            for part in self.layers:
                layer = model.base_model.get_submodule(part["module"])
                hooks.callback(layer.register_forward_pre_hook(note, with_kwargs=True).remove)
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
    attend = source.eager_attention_forward

    def spy(module: Any, *args: Any, **kwargs: Any) -> Any:
        context, weights = attend(module, *args, **kwargs)
        values = (*args[:3], weights, context.transpose(1, 2))
        for name, value in zip(("q", "k", "v", "weights", "context"), values):
            recorder.put(f"self_attn.{name}", value)
        return context, weights

    recorder.enter_context(mock.patch.object(source, "eager_attention_forward", spy))
