package family

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/goblock/arch"
)

// takePadToken reads pad_token_id as nn.Embedding does: a negative one counts from the end.
func (d *Description) takePadToken(s settings, fallback ...int) {
	if len(fallback) > 0 && !s.has("pad_token_id") && fallback[0] < d.Vocab {
		if d.HasPadToken, d.PadToken = true, fallback[0]; d.Stop.Tokens != nil {
			d.Stop.Pad = int64(d.PadToken)
		}
	}
	if pad := get[*int](s, nil, "pad_token_id"); pad != nil && *pad >= -d.Vocab && *pad < d.Vocab {
		d.HasPadToken, d.PadToken = true, (*pad+d.Vocab)%d.Vocab
	}
}

// stop reads eos_token_id, which is one token or a list, and pad_token_id, which defaults to the first of those.
func (s settings) stop(ends ...int64) Stop {
	switch raw := s.values["eos_token_id"]; {
	case raw == nil:
	case s.isOff("eos_token_id"):
		ends = nil
	case raw[0] == '[':
		ends = get[[]int64](s, nil, "eos_token_id")
	default:
		ends = []int64{get[int64](s, 0, "eos_token_id")}
	}
	stop := Stop{Start: get[int64](s, 0, "decoder_start_token_id")}
	if len(ends) > 0 {
		stop.Tokens, stop.Pad = ends, get(s, ends[0], "pad_token_id")
	}
	return stop
}

// takeBiases gives biases to the parts named, as [arch.Variants.Biases] names them, if the key is true.
func (d *Description) takeBiases(s settings, key string, parts ...string) {
	if get(s, false, key) {
		d.NoBias, d.Biases = false, strings.TrimPrefix(d.Biases+"+"+strings.Join(parts, "+"), "+")
	}
}

const fullAttention, slidingAttention = "full_attention", "sliding_attention"

// takeWindows reads layer_types. Without that key, slides says which layers have the window.
func (d *Description) takeWindows(s settings, window int, slides func(layer int) bool) {
	kinds, marks := get[[]string](s, nil, "layer_types"), []byte{}
	if d.readLayerTypes = true; kinds != nil && len(kinds) != d.Layers {
		s.refuse("layer_types", "it must have an entry for each layer")
		return
	}
	for layer := range min(d.Layers, maxParts) { // any more are refused later
		switch {
		case kinds == nil && (window == 0 || !slides(layer)), kinds != nil && kinds[layer] == fullAttention:
			marks = append(marks, '0')
		case kinds == nil, kinds[layer] == slidingAttention && window > 0:
			marks = append(marks, '1')
		default:
			s.refuse("layer_types", fmt.Sprintf("goblock implements %q and, with a sliding_window, %q", fullAttention, slidingAttention))
		}
	}
	if slices.Contains(marks, '1') {
		if d.Window = window; slices.Contains(marks, '0') {
			d.WindowLayers = string(marks)
		}
	}
}

var activations = map[string]arch.Activation{
	"relu": arch.ReLU, "gelu": arch.GELU, "gelu_python": arch.GELU,
	"gelu_new": arch.GELUTanh, "gelu_pytorch_tanh": arch.GELUTanh, "gelu_python_tanh": arch.GELUTanh,
	"gelu_fast": arch.GELUTanh, "silu": arch.SiLU, "swish": arch.SiLU, "relu2": arch.ReLUSquared,
}

var gates = map[arch.Activation]arch.Activation{arch.SiLU: arch.SwiGLU, arch.GELU: arch.GeGLU, arch.GELUTanh: arch.GeGLUTanh, arch.ReLU: arch.ReGLU}

// gate reads the activation of a gated feed-forward network.
func (s settings) gate(key, fallback string) arch.Activation {
	gated, known := gates[s.activation(key, fallback)]
	if !known {
		s.refuse(key, "goblock does not implement it as a gate")
	}
	return gated
}

// cap reads a soft cap, for which null means none.
func (s settings) cap(key string, fallback float64) float64 {
	if s.has(key) && s.isOff(key) {
		return 0
	}
	return s.positive(fallback, key)
}

func (s settings) activation(key, fallback string) arch.Activation {
	activation, known := activations[get(s, fallback, key)]
	if !known {
		s.refuse(key, fmt.Sprintf("goblock implements %q", slices.Sorted(maps.Keys(activations))))
	}
	return activation
}

func (s settings) eps(key string, fallback float64) float64 {
	return cmp.Or(get(s, fallback, key), math.SmallestNonzeroFloat64) // to goblock, 0 is the default
}

// tinyHeads are grouped, and wider than the model's width over their number.
const tinyHeads = `"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 4`

// fewHeads keep a test model small, and its window is shorter than its cases.
const (
	fewHeads   = `"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 4, "intermediate_size": 10`
	tinyWindow = `"sliding_window": 3`
)

// tiny returns the config.json of a test model. A key that is given again replaces the earlier one.
func tiny(modelType string, keys ...string) string {
	const sizes = `"vocab_size": 29, "hidden_size": 12, "num_hidden_layers": 2, "max_position_embeddings": 16`
	return fmt.Sprintf(`{"model_type": %q, %s, %s}`, modelType, sizes, strings.Join(keys, ", "))
}
