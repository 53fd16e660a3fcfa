package probe

import (
	"fmt"
	"maps"
	"math"
	"slices"

	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/tensorfile"
)

// The roles of the checks, which come in pairs.
const (
	Batch          = "batch"
	Alone          = "alone" // only the first example, or else that with other neighbours
	Causal         = "causal"
	LastChanged    = "last-token-changed"
	Padded         = "padded"
	PaddingChanged = "padding-changed"
	Again          = "batch-again"
	Training       = "training"
)

// Checks returns the probes that every review sends: pairs for the checklist, and two hard inputs that
// reach every norm and every mask. mayShrink says whether the block takes a batch of one.
func (m *Maker) Checks(size Size, mayShrink bool) []Probe {
	padding := []string{"padding", "memory-padding"}
	causal := []string{"causal"}
	probes := m.make(size, ProbeGroup, recipe{role: Batch})
	single, alone := size, recipe{role: Alone, inputs: inputs{replaced: func(t Token) bool { return t.Example > 0 }}}
	if mayShrink {
		single.Batch = 1
	}
	if size.Batch > 1 {
		probes = append(probes, m.make(single, ProbeGroup, alone)...)
	}
	recipes := []recipe{
		{role: Causal, masks: causal},
		{role: LastChanged, masks: causal, inputs: inputs{replaced: Token.Last}},
		{role: Padded, masks: padding},
		{role: PaddingChanged, masks: padding, inputs: inputs{replaced: Token.Padded}},
		{role: Again},
		{role: Training, configure: train},
	}
	if !size.Config.Gradients {
		recipes = append(append(recipes, largeMean(size.Config)), fillChecks(size.Config)...)
	}
	return append(probes, m.make(size, ProbeGroup, recipes...)...)
}

// fillChecks show a finite fill. Scores that are 1e5 apart give each query one key, so no near tie
// amplifies rounding.
func fillChecks(c suite.Config) []recipe {
	if c.IsHalf() {
		return nil // the extremes do this
	}
	check := func(role string, weights []rule, masks ...string) recipe {
		return recipe{role: role, part: SelfAttention, masks: masks, weights: slices.Concat(weights, []rule{{perceptrons, look{}}})}
	}
	padded := check("huge-scores-padded", sharp(1e5), "padding", "memory-padding")
	if !biasesSetScores(c) {
		return []recipe{check("huge-scores-causal", sharp(1e5), "causal"), padded}
	}
	return []recipe{check("high-scores-causal", scoresAround(c, 8e5, 1e5), "causal"), check("low-scores-causal", scoresAround(c, -1e4, 1), "causal"), padded}
}

// biasesSetScores reports whether scoresAround works. A norm of the queries and keys would undo it.
func biasesSetScores(c suite.Config) bool { return c.Bias && c.QKNorm == "" }

// scoresAround returns the rules that give the scores about this mean and deviation. Every query is the same.
func scoresAround(c suite.Config, mean, deviation float64) []rule {
	const query = 64
	return []rule{
		{inWeights, look{scale: 1, keyed: true, keys: affine{scale: deviation / query}}},
		{inBiases, look{scale: 1, keyed: true, queries: affine{shift: query}, keys: affine{shift: mean / query / math.Sqrt(float64(c.HeadWidth()))}}},
	}
}

// The roles of the signs: probes for faults that cannot be reproduced. Each of the first three is sent
// twice, the second time with Twice after its role.
const (
	AlikeWithDropout = "alike-with-dropout" // identical tokens, in eval mode, with dropout above 0
	Alike            = "alike"
	FewUnits         = "alike-few-units" // so few units are active that dropout has few outcomes
	Twice            = "-twice"
	NoTokenTable     = "no-token-embeddings"
	NoFinalState     = "no-final-state"
)

// Signs returns the probes that tell dropout in eval mode, and a head with weights of its own.
func (m *Maker) Signs(size Size) []Probe {
	alike := inputs{alike: true}
	first := look{pattern: few, scale: 1}
	var recipes []recipe
	for _, r := range []recipe{
		{role: Alike, inputs: alike}, // first, so that whatever leaks from earlier cases shows here
		{role: AlikeWithDropout, inputs: alike, configure: func(c *suite.Config) { c.Dropout = 0.5 }},
		{role: FewUnits, inputs: alike, weights: slices.Concat(noBranches, []rule{
			{inBiases, first}, {outWeights, diagonal(1)}, {hiddenBiases, first}, {secondLinears, diagonal(1)},
		})},
	} {
		again := r
		again.role += Twice
		recipes = append(recipes, r, again)
	}
	if size.Config.TieWeights {
		recipes = append(recipes,
			recipe{role: NoTokenTable, weights: []rule{{tokenTable, look{}}}},
			recipe{role: NoFinalState, weights: slices.Concat(noBranches, []rule{{embeddings, look{}}, {offsets, look{}}})})
	}
	return m.make(size, ProbeGroup, recipes...)
}

// MaskOrders returns two pairs of probes, at two lengths that no other case has. The same two masks come
// in one order and then in the other, so a block that keeps its first mask is wrong in each second probe.
func (m *Maker) MaskOrders(size Size) []Probe {
	if size.Config.IsModel() || size.Config.Chunks != nil {
		return nil // they take no mask but the causal one
	}
	causal, random := recipe{role: "causal-mask", masks: []string{"causal"}}, recipe{role: "random-mask", masks: []string{"random"}}
	var probes []Probe
	for _, pair := range [][]recipe{{causal, random}, {random, causal}} {
		size.Length = max(size.Length+1, 13)
		probes = append(probes, m.make(size, ProbeGroup, pair...)...)
	}
	return probes
}

// InFloat32 returns a probe as it would have been made in float32. Probes that shared a weight still do.
func (m *Maker) InFloat32(c *suite.Case) *suite.Case {
	narrow := *c
	narrow.Config.DType, narrow.Weights, narrow.Inputs = suite.Float32, m.cast(c.Weights, suite.Float32), m.cast(c.Inputs, suite.Float32)
	return &narrow
}

// Nudged returns a case whose inputs and weights have moved by some steps along a fixed direction. A step
// is far above the rounding of the case's dtype, and below the spacing of the next coarser one.
func Nudged(c *suite.Case, steps int) (Probe, error) {
	const largest = 1 << 16
	step := map[string]float64{suite.Float64: 1e-8, suite.Float32: 2e-4}[c.Config.DType]
	nudged := &suite.Case{
		Name: fmt.Sprintf("%s-nudged-%d", c.Name, steps), Group: ProbeGroup, Config: c.Config,
		Weights: maps.Clone(c.Weights), Inputs: maps.Clone(c.Inputs),
	}
	for _, tensors := range []tensorfile.Tensors{nudged.Weights, nudged.Inputs} {
		for name, stored := range tensors {
			if !stored.DType.IsFloat() || len(stored.Shape) == 2 && stored.Shape.Len() > largest {
				continue
			}
			values, err := tensorfile.Values[float64](stored)
			if err != nil {
				return Probe{}, fmt.Errorf("%s: %s: %w", c.ID(), name, err)
			}
			generator := random(name)
			for i := range values.Data {
				values.Data[i] *= 1 + float64(steps)*step*generator.NormFloat64()
			}
			tensors[name] = tensorfile.From(values).As(stored.DType)
		}
	}
	return Probe{Case: nudged, Role: "nudged"}, nil
}
