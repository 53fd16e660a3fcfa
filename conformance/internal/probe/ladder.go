package probe

import (
	"cmp"
	"fmt"
	"math"
	"regexp"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/conformance/internal/spec"
	"github.com/torchparity/torchparity/conformance/suite"
)

// The parts that a probe can leave acting alone, in the order computed.
const (
	Skeleton       = "skeleton" // the skips and norms, with every branch at zero
	SelfAttention  = "self_attn"
	CrossAttention = "multihead_attn"
	FeedForward    = "linear1"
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

// faint makes scores so small that attention is uniform to rounding, while values can be scaled back up.
const faint = 0x1p-32

var (
	plainNorms = []rule{{gains, constant(1)}, {offsets, look{}}}
	plain      = slices.Concat(plainNorms, []rule{{branchBiases, look{}}})
	noBranches = []rule{{attentions, look{}}, {perceptrons, look{}}}
	ffnAlone   = alone(FeedForward)
	uniform    = []rule{{inProjection, drawn(faint)}, {outWeights, drawn(1 / faint)}}
)

// Ladder returns probes in which each brings in little that those before it have not already tested.
func (m *Maker) Ladder(size Size) []Probe {
	c := size.Config
	recipes := slices.Concat(skeletonRungs(c), feedForwardRungs(c), attentionRungs(c, SelfAttention))
	if c.HasCrossAttention() {
		recipes = append(recipes, attentionRungs(c, CrossAttention)...)
	}
	recipes = slices.Concat(recipes, []recipe{{role: Whole}}, maskRungs(size), settingRungs(c))
	if !size.Large() {
		recipes = slices.Concat(recipes, largeMeanRungs(c), layerRungs(c))
	}
	if !c.HasCrossAttention() {
		recipes = slices.DeleteFunc(recipes, func(r recipe) bool { return r.part == CrossAttention })
	}
	return m.makeAll(size, recipes)
}

// AtWidth returns a probe of the attentions with a few heads of a given width. A value that was fitted on
// narrow heads must hold there too.
func (m *Maker) AtWidth(size Size, width int) []Probe {
	c := &size.Config
	m.setHeads(c, 2*c.NHead/c.KVHeads(), width)
	return m.makeAll(size, []recipe{{role: "own-head-width", weights: []rule{{perceptrons, look{}}}}})
}

// nearEps returns inputs whose variance is near eps, and the rule that does the same for embeddings.
func nearEps(c suite.Config) (inputs, []rule) {
	size := math.Sqrt(cmp.Or(c.LayerNormEps, 1e-6))
	return inputs{small: size}, []rule{{embeddings, drawn(size)}}
}

func skeletonRungs(c suite.Config) []recipe {
	small, smallEmbeddings := nearEps(c)
	return []recipe{
		{
			role: "skips", part: Skeleton, special: true, inputs: small,
			weights: slices.Concat(smallEmbeddings, []rule{{gains, constant(small.small)}, {offsets, look{}}}, noBranches),
		},
		{role: "norms", part: Skeleton, special: true, weights: noBranches},
	}
}

func feedForwardRungs(c suite.Config) []recipe {
	small, smallEmbeddings := nearEps(c)
	rung := func(role string, in inputs, rules ...[]rule) recipe {
		return recipe{role: role, part: FeedForward, special: true, inputs: in, weights: slices.Concat(append(rules, ffnAlone)...)}
	}
	activated := firstLinears
	if c.Activation == "swiglu" {
		activated = gateWeights
	}
	noGains := []rule{{layerGains, look{}}}
	if !c.NormFirst {
		noGains = nil
	}
	return []recipe{
		// At this steepness every activation is ReLU.
		rung("ffn-ramp", small, plain, smallEmbeddings, []rule{{linears, diagonal(1)}, {activated, diagonal(1 / faint)}, {secondLinears, diagonal(faint)}}),
		rung("ffn-identity", inputs{}, plain, []rule{{linears, diagonal(1)}, {gateWeights, diagonal(2)}}),
		rung("ffn-matrices", inputs{}, plain),
		rung("ffn-biases", inputs{}, plainNorms),
		{role: FeedForward, part: FeedForward, weights: ffnAlone},
		rung(LinearRegime, inputs{}, noGains, []rule{{hiddenBiases, constant(40)}}),
		rung(ConstantInput, inputs{}, noGains),
		rung(LinearNormed, inputs{}, []rule{{hiddenBiases, constant(40)}}),
	}
}

// alone returns the rule that silences every branch but one.
func alone(part string) []rule {
	others := map[string]*regexp.Regexp{SelfAttention: allButSelf, CrossAttention: allButCross, FeedForward: attentions}
	return []rule{{others[part], look{}}}
}

func attentionRungs(c suite.Config, attention string) []recipe {
	small, smallEmbeddings := nearEps(c)
	rung := func(role string, in inputs, rules ...[]rule) recipe {
		return recipe{
			role: attention + role, part: attention, special: true, inputs: in,
			weights: slices.Concat(append(rules, alone(attention))...),
		}
	}
	recipes := []recipe{
		rung("-average", small, plain, smallEmbeddings, []rule{{inWeights, diagonal(faint)}, {outWeights, diagonal(1 / faint)}}),
		rung(Values, inputs{}, uniform, plain),
		rung("-biases", inputs{}, uniform),
		rung("-scores", inputs{}, plain, []rule{{inWeights, diagonal(0.8)}, {outWeights, diagonal(1)}}),
		{role: attention, part: attention, weights: alone(attention)},
	}
	if c.NormFirst {
		recipes = append(recipes, rung(NoNorm, inputs{}, []rule{{layerGains, look{}}}))
	}
	return recipes
}

// sharp returns the rules that make the scores about this large.
func sharp(scores float64) []rule {
	return []rule{{inProjection, drawn(math.Sqrt(scores))}, {outWeights, drawn(1 / math.Sqrt(scores))}}
}

func maskRungs(size Size) []recipe {
	rung := func(attention string, masks ...string) recipe {
		return recipe{role: attention + "-" + strings.Join(masks, "-"), part: attention, masks: masks, weights: alone(attention)}
	}
	recipes := []recipe{rung(SelfAttention, "causal"), rung(CrossAttention, "causal")}
	for _, mask := range []string{"random", "padding", "random-float", "random-finite", "heads"} {
		recipes = append(recipes, rung(SelfAttention, mask), rung(CrossAttention, "memory-"+mask))
	}
	recipes = append(recipes, rung(SelfAttention, "causal", "padding"))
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
		recipes = append(recipes, rung(SelfAttention, "causal-float"), rung(SelfAttention, "padding-float"),
			rung(SelfAttention, "heads-finite"), rung(CrossAttention, "memory-padding-float"))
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
	if other, known := map[string]string{"relu": "gelu", "gelu": "relu"}[c.Activation]; known {
		c.Activation = other
	}
}

// settingRungs change one setting each.
func settingRungs(c suite.Config) []recipe {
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
	const mean = 2000
	attention := uniform
	if !c.NormFirst {
		attention = ffnAlone
	}
	return recipe{
		role: LargeMean, part: "norm1", special: true, inputs: inputs{mean: mean},
		weights: slices.Concat(attention, []rule{{lastBiases, look{scale: 1, shift: mean}}}),
	}
}

// largeMeanRungs give the large mean to one norm at a time.
func largeMeanRungs(c suite.Config) []recipe {
	const mean = 1000
	parts := []string{SelfAttention, CrossAttention, FeedForward}
	if !c.HasCrossAttention() {
		parts = slices.Delete(parts, 1, 2)
	}
	var recipes []recipe
	for i, part := range parts {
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
func Only(layer spec.Layer) string {
	return "only-" + strings.ReplaceAll(strings.TrimSuffix(layer.Scope, "."), ".", "-")
}

// layerRungs let the branches of one layer of a stack act, and no others.
func layerRungs(c suite.Config) []recipe {
	layers := spec.Layers(c)
	if len(layers) == 1 {
		return nil
	}
	var recipes []recipe
	for _, layer := range layers {
		own := regexp.MustCompile("^" + regexp.QuoteMeta(layer.Scope))
		recipes = append(recipes, recipe{
			role:    Only(layer),
			weights: slices.Concat(noBranches, []rule{{own, drawn(1)}}),
		})
	}
	return recipes
}
