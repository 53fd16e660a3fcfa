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
func (d *Description) takePadToken(s settings) {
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
	if len(ends) == 0 {
		return Stop{}
	}
	return Stop{Tokens: ends, Pad: get(s, ends[0], "pad_token_id")}
}

// takeWindow limits the context to the length up to which attention is plainly causal.
func (d *Description) takeWindow(s settings, fallback int) {
	if d.Context = nullable(s, fallback, "sliding_window"); d.Context != 0 && d.Context < d.Longest {
		s.refuse("sliding_window", fmt.Sprintf("goblock does not implement a window, and %d is shorter than max_position_embeddings", d.Context))
	}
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

var activations = map[string]arch.Activation{
	"relu": arch.ReLU, "gelu": arch.GELU, "gelu_python": arch.GELU,
	"gelu_new": arch.GELUTanh, "gelu_pytorch_tanh": arch.GELUTanh, "gelu_python_tanh": arch.GELUTanh,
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

// tiny returns the config.json of a test model. A key that is given again replaces the earlier one.
func tiny(modelType string, keys ...string) string {
	const sizes = `"vocab_size": 29, "hidden_size": 12, "num_hidden_layers": 2, "max_position_embeddings": 16`
	return fmt.Sprintf(`{"model_type": %q, %s, %s}`, modelType, sizes, strings.Join(keys, ", "))
}
