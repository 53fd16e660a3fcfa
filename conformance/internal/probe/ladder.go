package probe

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/conformance/internal/list"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/arch"
)

// The parts that a probe can leave acting alone, in the order computed.
const (
	Skeleton       = "skeleton" // the skips and norms, with every branch at zero
	SelfAttention  = string(arch.SelfAttention)
	CrossAttention = string(arch.CrossAttention)
	FeedForward    = string(arch.FeedForward)
)

// Roles in the ladder that a diagnosis looks for.
const (
	LinearRegime  = "ffn-linear"        // the activation sees only large positive values
	LinearNormed  = "ffn-linear-normed" // the same, and the norm before it acts
	ConstantInput = "ffn-constant"      // the norms' weights are 0, so how they normalise does not matter
	Values        = "-values"           // ends the role of the probe in which an attention averages all values
	NoNorm        = "-constant"         // ends that of the probe in which the norm before an attention does not matter
	LargeMean     = "large-mean"        // begins the role of each probe in which the norms see a large mean
	Whole         = "whole"             // every weight is drawn
)

var (
	plainNorms = []rule{{gains, constant(1)}, {offsets, look{}}}
	plain      = slices.Concat(plainNorms, []rule{{branchBiases, look{}}})
	noBranches = []rule{{attentions, look{}}, {perceptrons, look{}}}
	ffnAlone   = alone(FeedForward)
)

// uniform returns the rules under which attention averages its values.
func uniform(c suite.Config) []rule {
	faint := levelsOf(c).faint
	return []rule{{inProjection, drawn(faint)}, {outWeights, drawn(1 / faint)}}
}

// Ladder returns probes in which each brings in little that those before it have not already tested.
func (m *Maker) Ladder(size Size) []Probe {
	c := size.Config
	recipes := slices.Concat(skeletonProbes(c), feedForwardProbes(c), attentionProbes(c, SelfAttention))
	recipes = slices.Concat(recipes, attentionProbes(c, CrossAttention), []recipe{{role: Whole}}, maskProbes(size), settingProbes(c))
	if !size.Large() {
		recipes = slices.Concat(recipes, largeMeanProbes(c), layerProbes(c))
	}
	if !c.HasCrossAttention() {
		recipes = slices.DeleteFunc(recipes, func(r recipe) bool { return r.part == CrossAttention })
	}
	return m.make(size, ProbeGroup, recipes...)
}

// AtWidth returns a probe of the attentions with a few heads of a given width. A value that was fitted on
// narrow heads must hold there too.
func (m *Maker) AtWidth(size Size, width int) []Probe {
	c := &size.Config
	m.setHeads(c, 2*c.NHead/c.KVHeads(), width)
	return m.make(size, ProbeGroup, recipe{role: "own-head-width", weights: []rule{{perceptrons, look{}}}})
}

// nearEps returns inputs whose variance is near eps, and the rule that does the same for embeddings.
func nearEps(c suite.Config) (inputs, []rule) {
	size := math.Sqrt(cmp.Or(c.LayerNormEps, 1e-6))
	if c.DType == suite.Float16 && c.LayerNormEps < 1e-6 {
		size = 0.03 // smaller squares would vanish in float16, and such an eps with them
	}
	return inputs{small: size}, []rule{{embeddings, drawn(size)}}
}

func skeletonProbes(c suite.Config) []recipe {
	small, smallEmbeddings := nearEps(c)
	return []recipe{
		{
			role: "skips", part: Skeleton, special: true, inputs: small,
			weights: slices.Concat(smallEmbeddings, []rule{{gains, constant(small.small)}, {offsets, look{}}}, noBranches),
		},
		{role: "norms", part: Skeleton, special: true, weights: noBranches},
	}
}

func feedForwardProbes(c suite.Config) []recipe {
	small, smallEmbeddings := nearEps(c)
	probe := func(role string, in inputs, rules ...[]rule) recipe {
		return recipe{role: role, part: FeedForward, special: true, inputs: in, weights: slices.Concat(append(rules, ffnAlone)...)}
	}
	faint := levelsOf(c).faint
	noGains := []rule{{layerGains, look{}}}
	if !c.NormFirst {
		noGains = nil
	}
	return []recipe{
		// At this steepness every activation is ReLU.
		probe("ffn-ramp", small, plain, smallEmbeddings, []rule{{linears, diagonal(1)}, {activated(c), diagonal(1 / faint)}, {secondLinears, diagonal(faint)}}),
		probe("ffn-identity", inputs{}, plain, []rule{{linears, diagonal(1)}, {gateWeights, diagonal(2)}}),
		probe("ffn-matrices", inputs{}, plain),
		probe("ffn-biases", inputs{}, plainNorms),
		{role: FeedForward, part: FeedForward, weights: ffnAlone},
		probe(LinearRegime, inputs{}, noGains, []rule{{hiddenBiases, constant(40)}}),
		probe(ConstantInput, inputs{}, noGains),
		probe(LinearNormed, inputs{}, []rule{{hiddenBiases, constant(40)}}),
	}
}

// activated selects the matrices whose results go through the activation.
func activated(c suite.Config) selector {
	if slices.ContainsFunc(c.Model().Params(), gateWeights) {
		return gateWeights
	}
	return firstLinears
}

// branchesOf returns the parts that a layer has, in the order computed.
func branchesOf(c suite.Config) []string {
	if c.HasCrossAttention() {
		return []string{SelfAttention, CrossAttention, FeedForward}
	}
	return []string{SelfAttention, FeedForward}
}

// alone returns the rule that silences every branch but one.
func alone(part string) []rule {
	others := slices.DeleteFunc([]arch.Part{arch.SelfAttention, arch.CrossAttention, arch.FeedForward}, func(other arch.Part) bool { return string(other) == part })
	return []rule{{bodiesOf(others...), look{}}}
}

func attentionProbes(c suite.Config, attention string) []recipe {
	small, smallEmbeddings := nearEps(c)
	probe := func(role string, in inputs, rules ...[]rule) recipe {
		return recipe{
			role: attention + role, part: attention, special: true, inputs: in,
			weights: slices.Concat(append(rules, alone(attention))...),
		}
	}
	faint := levelsOf(c).faint
	recipes := []recipe{
		probe("-average", small, plain, smallEmbeddings, []rule{{inWeights, diagonal(faint)}, {outWeights, diagonal(1 / faint)}}),
		probe(Values, inputs{}, uniform(c), plain),
		probe("-biases", inputs{}, uniform(c)),
		probe("-scores", inputs{}, plain, []rule{{inWeights, diagonal(0.8)}, {outWeights, diagonal(1)}}),
		{role: attention, part: attention, weights: alone(attention)},
	}
	if c.NormFirst {
		recipes = append(recipes, probe(NoNorm, inputs{}, []rule{{layerGains, look{}}}))
	}
	return recipes
}

// sharp returns the rules that make the scores about this large.
func sharp(scores float64) []rule {
	return []rule{{inProjection, drawn(math.Sqrt(scores))}, {headGains, drawn(math.Sqrt(scores))}, {outWeights, drawn(1 / math.Sqrt(scores))}}
}

func maskProbes(size Size) []recipe {
	probe := func(attention string, masks ...string) recipe {
		return recipe{role: attention + "-" + strings.Join(masks, "-"), part: attention, masks: masks, weights: alone(attention)}
	}
	recipes := []recipe{probe(SelfAttention, "causal"), probe(CrossAttention, "causal")}
	for _, mask := range []string{"random", "padding", "random-float", "random-finite", "heads"} {
		recipes = append(recipes, probe(SelfAttention, mask), probe(CrossAttention, "memory-"+mask))
	}
	recipes = append(recipes, probe(SelfAttention, "causal", "padding"))
	// Without its skips a block hides one branch behind the next, so some masks come with every weight too:
	// each alone first, since one probe can bring in only so many faults.
	singles := []string{"causal", "padding"}
	if size.Config.HasCrossAttention() {
		singles = append(singles, "memory-random", "memory-padding")
	}
	if !size.Large() {
		for _, mask := range singles {
			recipes = append(recipes, recipe{role: "whole-" + mask, masks: []string{mask}})
		}
	}
	recipes = append(recipes, recipe{role: "whole-masked", masks: usualMasks},
		recipe{role: "whole-finite", masks: []string{"random-finite", "memory-random-finite"}})
	scores := []float64{30, 300, 5e3, 1e5}
	if size.Large() {
		scores = []float64{300, 1e5}
	} else {
		recipes = append(recipes, probe(SelfAttention, "causal-float"), probe(SelfAttention, "padding-float"),
			probe(SelfAttention, "heads-finite"), probe(CrossAttention, "memory-padding-float"))
	}
	if c := size.Config; c.IsHalf() {
		return slices.Concat(recipes, unmaskedScores(c, "scores", 700), luring(c, "scores", 10)[:1], luring(c, "scores", 70)[:1], luring(c, "scores", 700)[:1])
	}
	for _, attention := range []string{SelfAttention, CrossAttention} {
		recipes = append(recipes, recipe{role: attention + "-sharp", part: attention, weights: slices.Concat(sharp(1e5), alone(attention))})
	}
	for _, size := range scores {
		recipes = append(recipes, recipe{
			role: fmt.Sprintf("scores-%.0f-causal", size), part: SelfAttention, masks: []string{"causal"},
			weights: slices.Concat(sharp(size), alone(SelfAttention)),
		})
	}
	return recipes
}

var usualMasks = []string{"causal", "padding", "memory-padding"}

func train(c *suite.Config) { c.Training, c.Dropout = true, cmp.Or(c.Dropout, 0.25) }

func otherEps(c *suite.Config) { c.LayerNormEps = max(100*c.LayerNormEps, 1e-6) }

func otherActivation(c *suite.Config) {
	if other, known := map[string]string{"relu": "gelu", "gelu": "relu", "silu": "gelu", "swiglu": "geglu", "geglu": "swiglu", "reglu": "geglu"}[c.Activation]; known {
		c.Activation = other
	}
}

// settingProbes change one setting each.
func settingProbes(c suite.Config) []recipe {
	small, smallEmbeddings := nearEps(c)
	return []recipe{
		{role: "other-activation", part: FeedForward, weights: ffnAlone, configure: otherActivation},
		{role: "other-eps", inputs: small, weights: smallEmbeddings, configure: otherEps},
		{role: "other-layout", configure: func(c *suite.Config) { c.BatchFirst = !c.BatchFirst }},
		{role: "train-skips", part: "dropout1", special: true, weights: noBranches, configure: train},
		{role: "train-ffn", part: "dropout", weights: ffnAlone, configure: train},
		{role: "train-self_attn", part: SelfAttention, weights: alone(SelfAttention), configure: train},
		{role: "train-multihead_attn", part: CrossAttention, weights: alone(CrossAttention), configure: train},
	}
}

// largeMean gives every norm an input with a large mean. Attention would turn a large mean into a large
// variance, so it acts only where a norm comes before it.
func largeMean(c suite.Config) recipe {
	mean := levelsOf(c).mean
	attention := uniform(c)
	if !c.NormFirst {
		attention = ffnAlone
	}
	return recipe{
		role: LargeMean, part: "norm1", special: true, inputs: inputs{mean: mean},
		weights: slices.Concat(attention, []rule{{lastBiases, look{scale: 1, shift: mean}}}),
	}
}

// largeMeanProbes give the large mean to one norm at a time.
func largeMeanProbes(c suite.Config) []recipe {
	mean := levelsOf(c).mean / 2
	var recipes []recipe
	for i, part := range branchesOf(c) {
		norm := fmt.Sprintf("norm%d", i+1)
		r := recipe{role: LargeMean + "-" + norm, part: norm, special: true}
		if c.NormFirst {
			r.inputs.mean, r.weights = mean, alone(part)
		} else {
			r.weights = slices.Concat([]rule{{lastBiases, look{scale: 1, shift: mean}}, {outWeights, look{}}}, alone(part))
		}
		recipes = append(recipes, r)
	}
	return recipes
}

// Only returns the role of the probe in which only this layer's branches act.
func Only(layer *arch.Block) string {
	return "only-" + strings.ReplaceAll(layer.Path, ".", "-")
}

// layerProbes let the branches of one layer of a stack act, and no others.
func layerProbes(c suite.Config) []recipe {
	layers := c.Model().Blocks()
	if len(layers) == 1 {
		return nil
	}
	return list.Map(layers, func(layer *arch.Block) recipe {
		own := func(p arch.Param) bool { return p.Block != nil && p.Block.Path == layer.Path }
		return recipe{role: Only(layer), weights: slices.Concat(noBranches, []rule{{own, drawn(1)}})}
	})
}
