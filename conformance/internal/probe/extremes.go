package probe

import (
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/arch"
)

// The roles of hard cases begin with these.
const (
	HardActivations = hard + "activations"
	HardScores      = hard + "scores"

	hard = "hard-"
)

// IsHard reports whether a case was made with extreme values. Only its output is judged, since correct
// backward passes differ widely in how they round a saturated softmax.
func IsHard(c *suite.Case) bool { return Is(c, hard) }

// HasLargeActivations reports whether a made or recorded case has those. Only its name is sure to be stored with it.
func HasLargeActivations(c *suite.Case) bool { return strings.Contains(c.Name, "-activations") }

// HasExtremeScores is HasLargeActivations for attention scores.
func HasExtremeScores(c *suite.Case) bool { return strings.Contains(c.Name, "-scores") }

// Is reports whether a case is an extreme whose role begins so. It goes by the name, which an exported case keeps.
func Is(c *suite.Case, role string) bool {
	return c.Group == ExtremeGroup && strings.Contains(c.Name, "-"+role)
}

// Hard returns cases with large activations, large inputs, and scores far above and below zero.
func (m *Maker) Hard(size Size) []Probe {
	c, far := size.Config, levelsOf(size.Config)
	var recipes []recipe
	for _, scale := range []float64{8, far.activations} {
		r := recipe{
			role: fmt.Sprintf("%s-%.0f", HardActivations, scale), part: FeedForward, dense: !size.Large(),
			weights: slices.Concat([]rule{{firstLinears, drawn(scale)}, {gateWeights, drawn(scale)}, {secondLinears, drawn(1 / scale)}}, ffnAlone),
		}
		other := r
		other.configure = otherActivation
		recipes = append(recipes, r, other)
	}

	// With no norm before it, attention would square the inputs' size, and outgrow any finite fill.
	large := recipe{role: hard + "inputs", inputs: inputs{small: far.inputs}, weights: []rule{{embeddings, drawn(far.inputs)}}}
	if !c.NormFirst {
		large.weights = append(large.weights, rule{inWeights, drawn(0.1 / far.inputs)})
	} else if c.IsHalf() { // or the branches would be lost in the rounding of the skip
		large.weights = append(large.weights, rule{outWeights, drawn(far.inputs)}, rule{secondLinears, drawn(far.inputs)})
		ofMemory := func(p arch.Param) bool { return inWeights(p) && p.Part == arch.CrossAttention }
		large.weights = append(large.weights, rule{ofMemory, drawn(0.1 / far.inputs)})
	}
	small, smallEmbeddings := nearEps(c)
	recipes = append(recipes, large, recipe{role: hard + "tiny-variance", inputs: small, weights: smallEmbeddings})
	if c.IsHalf() {
		square := size // no recorded case is sent, and no other has a memory of the decoder's length
		square.Memory = size.Length
		return append(m.makeExtremes(square, magnifiers(c)), m.makeExtremes(size, slices.Concat(slowTurns(size), recipes, scoresInHalf(c)))...)
	}

	scores := func(name string, in inputs, weights []rule) {
		r := recipe{role: HardScores + "-" + name, inputs: in, weights: append(weights, rule{perceptrons, look{}})}
		if !c.HasCrossAttention() {
			r.part = SelfAttention
		}
		causal := r
		causal.role, causal.masks = r.role+"-causal", []string{"causal"}
		if recipes = append(recipes, causal); !m.alwaysCausal(c) {
			recipes = append(recipes, r)
		}
	}
	scores("30", inputs{}, sharp(30))
	scores("1000", inputs{}, sharp(1e3))
	if !biasesSetScores(c) { // then scores are low where the tokens are alike and the keys are the queries' opposites
		const gain = 100
		scores("low", inputs{common: 3}, []rule{
			{inWeights, look{pattern: identity, scale: 1, keyed: true, queries: affine{scale: gain}, keys: affine{scale: -gain}}},
			{headGains, constant(gain)},
		})
		return m.makeExtremes(size, recipes)
	}
	for _, mean := range []float64{8e5, -2e3, -3e4, -3e5} {
		scores(strings.Replace(fmt.Sprintf("%.0f", mean), "-", "minus-", 1), inputs{}, scoresAround(c, mean, math.Abs(mean)/10))
	}
	return m.makeExtremes(size, recipes)
}

// Masked returns a case for every kind of mask, alone and together with padding.
func (m *Maker) Masked(size Size) []Probe {
	var recipes []recipe
	add := func(masks ...string) {
		recipes = append(recipes, recipe{role: "mask-" + strings.Join(masks, "-"), masks: masks})
	}
	for _, masks := range [][]string{
		{"causal-float"}, {"random"}, {"random-float"}, {"random-finite"}, {"random-soft"}, {"heads"}, {"heads-finite"},
		{"padding-float"}, {"padding-finite"}, {"holes"}, {"left"},
		{"causal", "padding"}, {"causal", "holes"}, {"causal", "left"}, {"random", "padding"}, {"heads", "padding"},
		{"causal-float", "padding-float"}, {"random-finite", "padding-float"}, {"heads-finite", "padding-float"},
		{"causal-float", "padding"}, {"causal", "padding-float"},
	} {
		if add(masks...); size.Config.HasCrossAttention() && !isCausal(masks[0]) {
			add(strings.Fields("memory-" + strings.Join(masks, " memory-"))...)
		}
	}
	if size.Config.HasCrossAttention() {
		add("padding")
		add("memory-padding")
		add(usualMasks...)
		add("random", "padding", "memory-random", "memory-padding")
	}
	return m.makeExtremes(size, recipes)
}

// extremeTags goes by a case's name and configuration alone, so that it also serves one that was written out.
func extremeTags(c *suite.Case) []string {
	if c.Config.Causal && strings.Contains(c.Name, "-left-") {
		return []string{suite.Extreme, suite.FullyMaskedRows}
	}
	return []string{suite.Extreme}
}

func (m *Maker) makeExtremes(size Size, recipes []recipe) []Probe {
	probes := m.make(size, ExtremeGroup, recipes...)
	for _, p := range probes {
		p.Tags = extremeTags(p.Case)
	}
	return probes
}
