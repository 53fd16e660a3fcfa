package family

import (
	"cmp"
	"math"
)

// ropeDefaults are what RoPE's absent keys mean. A zero is a base of 10000, under the usual key.
type ropeDefaults struct {
	base float64
	// fraction is 0 in a family that turns whole heads only.
	fraction             float64
	baseKey, fractionKey string
}

// ropeParameters returns RoPE's own object. Its older name replaces the whole of the newer.
func (s settings) ropeParameters() settings {
	if s.isOff("rope_scaling") {
		return s.object("rope_parameters")
	}
	return s.object("rope_scaling")
}

// takeRoPE reads RoPE's settings, which transformers 5 moved from the top level into their own object.
func (d *Description) takeRoPE(s, rope settings, usual ropeDefaults) {
	const fractionKey = "partial_rotary_factor"
	d.RoPEBase = rope.positive(s.positive(cmp.Or(usual.base, 1e4), cmp.Or(usual.baseKey, "rope_theta")), "rope_theta")
	if usual.fraction == 0 {
		only(s, fractionKey, 1.0)
		only(rope, fractionKey, 1.0)
	} else if fraction := rope.positive(s.positive(usual.fraction, cmp.Or(usual.fractionKey, fractionKey)), fractionKey); fraction != 1 {
		d.RoPEFraction = fraction
	}

	kindKey := "rope_type"
	if !rope.has(kindKey) {
		kindKey = "type"
	}
	kind := get(rope, "default", kindKey)
	if kind == "default" {
		return
	}
	d.RoPEScaling, d.RoPEFactor = kind, rope.positive(0, "factor")
	const contextKey = "original_max_position_embeddings"
	context := s.size(rope.size(d.Longest, contextKey), contextKey)
	switch kind {
	case "linear":
	case "llama3":
		d.RoPEContext, d.RoPELow, d.RoPEHigh = context, rope.positive(0, "low_freq_factor"), rope.positive(0, "high_freq_factor")
		if d.RoPELow == 0 || d.RoPEHigh == 0 {
			rope.refuse(kindKey, "it needs low_freq_factor and high_freq_factor")
		}
	case "yarn":
		only(rope, "truncate", true)
		d.RoPEFactor = cmp.Or(d.RoPEFactor, float64(d.Longest)/float64(context))
		d.RoPEContext, d.RoPELow, d.RoPEHigh = context, get(rope, 0.0, "beta_slow"), get(rope, 0.0, "beta_fast")
		d.RoPEMagnitude = rope.positive(0, "attention_factor")
		if over, under := get(rope, 0.0, "mscale"), get(rope, 0.0, "mscale_all_dim"); d.RoPEMagnitude == 0 && over != 0 && under != 0 {
			growth := 0.1 * math.Log(max(d.RoPEFactor, 1))
			d.RoPEMagnitude = (1 + over*growth) / (1 + under*growth)
		}
	default:
		rope.refuse(kindKey, `goblock implements "default", "linear", "llama3" and "yarn"`)
	}
}
