package pretrained

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"regexp"
	"slices"

	"github.com/torchparity/torchparity/goblock"
)

// description is what a config.json says. The defaults of absent keys are the transformers library's.
type description struct {
	goblock.Config
	names *naming
	// unbiased are the modules, by goblock's names, that have no bias although others do.
	unbiased []string
	// classes are what architectures names, and stop is where decoding ends.
	classes []string
	stop    goblock.Stop
}

var modelTypes = map[string]func(settings) description{
	"gpt2": describeGPT2,
	"bert": describeBERT,
	"llama": func(s settings) description {
		d := describeLlama(s, llamaDefaults{hidden: 11008, context: 2048, eps: 1e-6, base: 1e4})
		d.takeBiases(get(s, false, "attention_bias"), get(s, false, "mlp_bias"))
		return d
	},
	"mistral": func(s settings) description {
		return describeLlama(s, llamaDefaults{hidden: 14336, context: 131072, kvHeads: 8, slides: true, window: 4096, eps: 1e-6, base: 1e4})
	},
	"mixtral": func(s settings) description {
		d := describeLlama(s, llamaDefaults{hidden: 14336, context: 131072, kvHeads: 8, slides: true, eps: 1e-5, base: 1e6})
		d.Experts, d.ExpertsPerToken = s.size(8, "num_local_experts", "num_experts"), s.size(2, "num_experts_per_tok")
		if float64(d.Experts)*float64(d.Layers) > maxExperts {
			s.refuse("num_local_experts", fmt.Sprintf("the limit is %d experts in all layers together", maxExperts))
		}
		return d
	},
}

const maxExperts = 1 << 16

var hasHead = regexp.MustCompile(`ForCausalLM|LMHead|DoubleHeads`)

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
	d.classes = get[[]string](s, nil, "architectures")
	d.NoHead = d.Kind == goblock.GPT && !d.TieWeights && len(d.classes) > 0 && !slices.ContainsFunc(d.classes, hasHead.MatchString)
	only(s, "is_causal", d.Kind == goblock.GPT)
	if slices.ContainsFunc(get[[]string](s, nil, "layer_types"), func(kind string) bool { return kind != "full_attention" }) {
		s.refuse("layer_types", `goblock implements only "full_attention"`)
	}
	if *s.problem != nil {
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
	return description{names: gpt2Names, stop: s.stop(50256), Config: goblock.Config{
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
	d := description{names: bertNames, Config: goblock.Config{
		Kind:   goblock.BERT,
		DModel: s.size(768, "hidden_size"), Heads: s.size(12, "num_attention_heads"), FeedForward: s.size(3072, "intermediate_size"),
		Layers: s.size(12, "num_hidden_layers"),
		Vocab:  s.size(30522, "vocab_size"), Context: s.size(512, "max_position_embeddings"), TokenTypes: s.size(2, "type_vocab_size"),
		Activation: s.activation("hidden_act", "gelu"), Eps: s.eps("layer_norm_eps", 1e-12),
	}}
	if !s.has("pad_token_id") {
		d.HasPadToken = true // token 0
	}
	d.takePadToken(s)
	return d
}

// llamaDefaults are where the members of the family differ.
type llamaDefaults struct {
	hidden, context, kvHeads, window int
	eps, base                        float64
	slides                           bool // it reads sliding_window
}

func describeLlama(s settings, defaults llamaDefaults) description {
	if name := get(s, "silu", "hidden_act"); name != "silu" && name != "swish" {
		s.refuse("hidden_act", `the only gate that goblock implements is "silu"`)
	}
	heads := s.size(32, "num_attention_heads")
	if s.has("num_key_value_heads") { // null means one for each head, whatever absence means
		defaults.kvHeads = heads
	}
	d := description{names: llamaNames, stop: s.stop(2), Config: goblock.Config{
		Kind: goblock.GPT, NormFirst: true, FinalNorm: true, NoBias: true, RMSNorm: true, Activation: goblock.SwiGLU,
		Positions: goblock.NoPositions, RoPE: goblock.Halves, RoPEBase: s.ropeBase(defaults.base),
		DModel: s.size(4096, "hidden_size"), Heads: heads, FeedForward: s.size(defaults.hidden, "intermediate_size"),
		KVHeads: s.size(cmp.Or(defaults.kvHeads, heads), "num_key_value_heads"), HeadDim: get(s, 0, "head_dim"),
		Layers: s.size(32, "num_hidden_layers"), Vocab: s.size(32000, "vocab_size"), Context: s.window(defaults),
		Eps: s.eps("rms_norm_eps", defaults.eps), TieWeights: get(s, false, "tie_word_embeddings"),
	}}
	d.takePadToken(s)
	return d
}

func (d *description) takeBiases(attention, feedForward bool) {
	switch d.NoBias = !attention && !feedForward; {
	case d.NoBias:
	case !attention:
		d.unbiased = []string{"self_attn.in_proj", "self_attn.out_proj"}
	case !feedForward:
		d.unbiased = []string{"linear_gate", "linear1", "linear2"}
	}
}

// takePadToken reads pad_token_id as nn.Embedding does: a negative one counts from the end.
func (d *description) takePadToken(s settings) {
	if pad := get[*int](s, nil, "pad_token_id"); pad != nil && *pad >= -d.Vocab && *pad < d.Vocab {
		d.HasPadToken, d.PadToken = true, (*pad+d.Vocab)%d.Vocab
	}
}

// stop reads eos_token_id, which is one token or a list, and pad_token_id, which defaults to the first of those.
func (s settings) stop(ends ...int64) goblock.Stop {
	switch raw := s.values["eos_token_id"]; {
	case raw == nil:
	case s.isOff("eos_token_id"):
		ends = nil
	case raw[0] == '[':
		ends = get[[]int64](s, nil, "eos_token_id")
	default:
		ends = []int64{get[int64](s, 0, "eos_token_id")}
	}
	if len(ends) == 0 {
		return goblock.Stop{}
	}
	return goblock.Stop{Tokens: ends, Pad: get(s, ends[0], "pad_token_id")}
}

// window returns the length up to which attention is plainly causal, or 0 if it is so at any length.
func (s settings) window(defaults llamaDefaults) int {
	if !defaults.slides {
		return 0
	}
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
	key := "rope_parameters"
	if !s.isOff("rope_scaling") { // the older name replaces the whole of the newer
		key = "rope_scaling"
	}
	rope := s.object(key)
	only(rope, "rope_type", "default")
	if !rope.has("rope_type") {
		only(rope, "type", "default")
	}
	only(rope, "partial_rotary_factor", 1.0)
	base = get(rope, base, "rope_theta")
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
