package pretrained

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"slices"

	"github.com/torchparity/torchparity/goblock"
)

// description is what a config.json says. The defaults of absent keys are the transformers library's.
type description struct {
	goblock.Config
	names *naming
	// unbiased are the modules, by goblock's names, that have no bias although others do.
	unbiased []string
}

var modelTypes = map[string]func(settings) description{
	"gpt2": describeGPT2,
	"bert": describeBERT,
	"llama": func(s settings) description {
		return describeLlama(s, llamaDefaults{hidden: 11008, context: 2048, eps: 1e-6, base: 1e4})
	},
	"mistral": func(s settings) description {
		return describeLlama(s, llamaDefaults{hidden: 14336, context: 131072, kvHeads: 8, window: 4096, eps: 1e-6, base: 1e4})
	},
	"mixtral": func(s settings) description {
		d := describeLlama(s, llamaDefaults{hidden: 14336, context: 131072, kvHeads: 8, eps: 1e-5, base: 1e6})
		d.Experts, d.ExpertsPerToken = s.size(8, "num_local_experts", "num_experts"), s.size(2, "num_experts_per_tok")
		if float64(d.Experts)*float64(d.Layers) > maxExperts {
			s.refuse("num_local_experts", fmt.Sprintf("the limit is %d experts in all layers together", maxExperts))
		}
		return d
	},
}

const maxExperts = 1 << 16

// ParseConfig translates the text of a config.json.
func ParseConfig(text []byte) (goblock.Config, error) {
	d, err := describe(text)
	return d.Config, err
}

func describe(text []byte) (description, error) {
	s, err := parseSettings(text)
	if err != nil {
		return description{}, err
	}
	describeType, known := modelTypes[get(s, "", "model_type")]
	if !known {
		s.refuse("model_type", fmt.Sprintf("it must be one of %q", slices.Sorted(maps.Keys(modelTypes))))
		return description{}, *s.problem
	}
	s.without("quantization_config", "quantised weights")
	s.without("auto_map", "a model's own Python code")
	s.without("pruned_heads", "pruned heads")
	s.without("add_cross_attention", "cross-attention in this kind of model")
	s.without("is_encoder_decoder", "cross-attention in this kind of model")
	d := describeType(s)
	only(s, "is_causal", d.Kind == goblock.GPT)
	if slices.ContainsFunc(get[[]string](s, nil, "layer_types"), func(kind string) bool { return kind != "full_attention" }) {
		s.refuse("layer_types", `goblock implements only "full_attention"`)
	}
	if s.refuseUnknown(); *s.problem != nil {
		return description{}, *s.problem
	}
	if _, err := goblock.Parameters(d.Config); err != nil {
		return description{}, fmt.Errorf("config.json: %w", err)
	}
	return d, nil
}

func describeGPT2(s settings) description {
	only(s, "scale_attn_weights", true)
	only(s, "scale_attn_by_inverse_layer_idx", false)
	only(s, "reorder_and_upcast_attn", false)
	width := s.size(768, "n_embd", "hidden_size")
	return description{names: gpt2Names, Config: goblock.Config{
		Kind: goblock.GPT, NormFirst: true, FinalNorm: true,
		DModel: width, Heads: s.size(12, "n_head", "num_attention_heads"), FeedForward: s.size(4*width, "n_inner"),
		Layers: s.size(12, "n_layer", "num_hidden_layers"),
		Vocab:  s.size(50257, "vocab_size"), Context: s.size(1024, "n_positions", "max_position_embeddings"),
		Activation: s.activation("activation_function", "gelu_new"), Eps: s.eps("layer_norm_epsilon", 1e-5),
		TieWeights: get(s, true, "tie_word_embeddings"),
	}}
}

func describeBERT(s settings) description {
	only(s, "position_embedding_type", "absolute")
	only(s, "is_decoder", false)
	return description{names: bertNames, Config: goblock.Config{
		Kind:   goblock.BERT,
		DModel: s.size(768, "hidden_size"), Heads: s.size(12, "num_attention_heads"), FeedForward: s.size(3072, "intermediate_size"),
		Layers: s.size(12, "num_hidden_layers"),
		Vocab:  s.size(30522, "vocab_size"), Context: s.size(512, "max_position_embeddings"), TokenTypes: s.size(2, "type_vocab_size"),
		Activation: s.activation("hidden_act", "gelu"), Eps: s.eps("layer_norm_eps", 1e-12),
	}}
}

// llamaDefaults are where the members of the family differ.
type llamaDefaults struct {
	hidden, context, kvHeads, window int
	eps, base                        float64
}

func describeLlama(s settings, defaults llamaDefaults) description {
	if name := get(s, "silu", "hidden_act"); name != "silu" && name != "swish" {
		s.refuse("hidden_act", `the only gate that goblock implements is "silu"`)
	}
	heads := s.size(32, "num_attention_heads")
	if s.has("num_key_value_heads") { // null means one for each head, whatever absence means
		defaults.kvHeads = heads
	}
	d := description{names: llamaNames, Config: goblock.Config{
		Kind: goblock.GPT, NormFirst: true, FinalNorm: true, RMSNorm: true, Activation: goblock.SwiGLU,
		Positions: goblock.NoPositions, RoPE: goblock.Halves, RoPEBase: s.ropeBase(defaults.base),
		DModel: s.size(4096, "hidden_size"), Heads: heads, FeedForward: s.size(defaults.hidden, "intermediate_size"),
		KVHeads: s.size(cmp.Or(defaults.kvHeads, heads), "num_key_value_heads"), HeadDim: get(s, 0, "head_dim"),
		Layers: s.size(32, "num_hidden_layers"), Vocab: s.size(32000, "vocab_size"), Context: s.window(defaults),
		Eps: s.eps("rms_norm_eps", defaults.eps), TieWeights: get(s, false, "tie_word_embeddings"),
	}}
	switch attention, feedForward := get(s, false, "attention_bias"), get(s, false, "mlp_bias"); {
	case !attention && !feedForward:
		d.NoBias = true
	case !attention:
		d.unbiased = []string{"self_attn.in_proj", "self_attn.out_proj"}
	case !feedForward:
		d.unbiased = []string{"linear_gate", "linear1", "linear2"}
	}
	return d
}

// window returns the length up to which attention is plainly causal, or 0 if it is so at any length.
func (s settings) window(defaults llamaDefaults) int {
	context := s.size(defaults.context, "max_position_embeddings")
	if s.has("sliding_window") { // null means none, whatever absence means
		defaults.window = 0
	}
	window := get(s, defaults.window, "sliding_window")
	if window != 0 && window < context {
		s.refuse("sliding_window", fmt.Sprintf("goblock does not implement a window, and %d is shorter than max_position_embeddings", window))
	}
	return window
}

// ropeBase reads RoPE's settings, which transformers 5 moved from the top level into rope_parameters.
func (s settings) ropeBase(base float64) float64 {
	base = get(s, base, "rope_theta")
	only(s, "partial_rotary_factor", 1.0)
	for _, key := range []string{"rope_parameters", "rope_scaling"} {
		rope := s.object(key)
		only(rope, "rope_type", "default")
		only(rope, "type", "default")
		only(rope, "partial_rotary_factor", 1.0)
		base = get(rope, base, "rope_theta")
		rope.refuseUnknown()
	}
	if base <= 0 {
		s.refuse("rope_theta", "the base of RoPE must be above 0")
	}
	return base
}

var activations = map[string]goblock.Activation{
	"relu": goblock.ReLU, "gelu": goblock.GELU, "gelu_python": goblock.GELU,
	"gelu_new": goblock.GELUTanh, "gelu_pytorch_tanh": goblock.GELUTanh, "gelu_python_tanh": goblock.GELUTanh,
}

func (s settings) activation(key, fallback string) goblock.Activation {
	activation, known := activations[get(s, fallback, key)]
	if !known {
		s.refuse(key, fmt.Sprintf("goblock implements %q", slices.Sorted(maps.Keys(activations))))
	}
	return activation
}

func (s settings) eps(key string, fallback float64) float64 {
	return cmp.Or(get(s, fallback, key), math.SmallestNonzeroFloat64) // to goblock, 0 is the default
}
