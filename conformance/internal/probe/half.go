package probe

import (
	"cmp"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/conformance/internal/tolerance"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/arch"
)

// Half precision needs probes of its own. Large random scores are no use there: rounding decides which key wins, so
// any answer would have to pass. And a faint fault is lost in the rounding of the skip, unless its branch is made larger.

// The roles of the probes for half precision.
const (
	Magnified       = hard + "magnified-"          // begins the role of each probe that magnifies one part
	ProductFits     = HardScores + "-product-fits" // q·k fits in float16
	ProductTooLarge = HardScores + "-product-over" // it does not, and the scaled scores do
)

// levels are how far the probes of one dtype go.
type levels struct {
	// faint makes scores so small that attention is uniform to rounding, while values can be scaled back up.
	faint float64
	// mean is large enough to spoil a one-pass variance, and no other.
	mean                float64
	activations, inputs float64
	// sharp and sharper are sizes for random scores, and apart for those that are made to have no near tie.
	sharp, sharper, apart float64
}

func levelsOf(c suite.Config) levels {
	sharp := 3.0
	if c.NumLayers > 2 { // each sharp attention multiplies the rounding of those before it
		sharp = 1.5
	}
	switch c.DType {
	case suite.BFloat16:
		return levels{faint: 0x1p-32, mean: 24, activations: 1e5, inputs: 1e4, sharp: sharp, sharper: sharp, apart: 4e5}
	case suite.Float16:
		l := levels{faint: 0x1p-8, mean: 64, activations: 300, inputs: 300, sharp: sharp, sharper: sharp, apart: 1.2e4}
		if c.Activation == "relu_squared" || slices.ContainsFunc(c.Model().Params(), gateWeights) {
			l.activations = 20
		}
		return l
	}
	return levels{faint: 0x1p-32, mean: 2000, activations: 1e5, inputs: 1e4, sharp: 30, sharper: 300}
}

// drawSigns fills a token with pairs of 1 and -1, the same in every head. A plain norm leaves such a token as it is.
// With no generator, each pair starts with 1.
func drawSigns(token []float64, headWidth int, generator *rand.Rand) {
	for i := range token {
		switch at := i % headWidth; {
		case i >= headWidth:
			token[i] = token[at]
		case at%2 == 1:
			token[i] = -token[i-1]
		case at == headWidth-1:
			token[i] = 0
		case generator == nil:
			token[i] = 1
		default:
			token[i] = float64(2*generator.IntN(2) - 1)
		}
	}
}

// signed returns the rules under which tokens of signs reach a part unchanged, and no other part acts.
func signed(c suite.Config, part string) []rule {
	table := look{pattern: signs, scale: 1}
	if e := c.Model().Embedding; e != nil {
		table.scale /= e.Scale
	}
	return slices.Concat(plain, []rule{{embeddings, look{}}, {tokenTable, table}}, alone(part))
}

// firstLayerOnly returns the rule that silences the branches of every other layer.
func firstLayerOnly(c suite.Config) rule {
	first := c.Model().Body.Blocks[0].Path
	return rule{func(p arch.Param) bool {
		return (attentions(p) || perceptrons(p)) && p.Block != nil && p.Block.Path != first
	}, look{}}
}

// scoreScale returns what the products of queries and keys are multiplied by.
func scoreScale(c suite.Config) float64 {
	return cmp.Or(c.AttentionScale, 1/math.Sqrt(float64(c.HeadWidth())))
}

// scoring returns a probe in which a token of signs has this score with itself. It is as far below 0 with the opposite
// token. Keys that tie have equal values. In a stack only the first such attention acts, as the next would see no signs.
func scoring(c suite.Config, role, attention string, score float64) recipe {
	gain := math.Sqrt(math.Abs(score) / scoreScale(c) / float64(c.HeadWidth()))
	return recipe{role: role, part: attention, special: true, inputs: inputs{signs: true}, weights: slices.Concat([]rule{
		{inWeights, look{pattern: identity, scale: 1, keyed: true, queries: affine{scale: gain}, keys: affine{scale: math.Copysign(gain, score)}}},
	}, signed(c, attention), []rule{
		{func(p arch.Param) bool { return string(p.Part) == attention && headGains(p) }, constant(gain)},
		firstLayerOnly(c),
	})}
}

// luring returns probes in which every visible key scores this far below 0, and the hidden ones as far above.
func luring(c suite.Config, prefix string, score float64) []recipe {
	lure := func(attention, masks string, hidden func(Token) bool) recipe {
		r := scoring(c, fmt.Sprintf("%s-lure-%.0f-%s", prefix, score, strings.ReplaceAll(masks, " ", "-")), attention, -score)
		r.masks, r.inputs.alike, r.inputs.replaced = strings.Fields(masks), true, hidden
		return r
	}
	padded := func(t Token) bool { return !t.InMemory && t.Padded() }
	recipes := []recipe{
		lure(SelfAttention, "causal", Token.Last), lure(SelfAttention, "causal-float", Token.Last),
		lure(SelfAttention, "padding", padded), lure(SelfAttention, "padding-float", padded),
		lure(SelfAttention, "causal padding", func(t Token) bool { return t.Last() || padded(t) }),
	}
	if c.HasCrossAttention() {
		recipes = append(recipes, lure(CrossAttention, "memory-padding", func(t Token) bool { return t.InMemory && t.Padded() }))
	}
	return recipes
}

// unmaskedScores returns a probe in which each row's top score is this far above 0, one in which all are as far
// below, and one with an example of each kind.
func unmaskedScores(c suite.Config, prefix string, score float64) []recipe {
	low := scoring(c, fmt.Sprintf("%s-minus-%.0f", prefix, score), SelfAttention, -score)
	low.inputs.alike = true
	mixed := low
	mixed.role, mixed.inputs.replaced = low.role+"-mixed", func(t Token) bool { return t.Example == 1 && t.Last() }
	return []recipe{scoring(c, fmt.Sprintf("%s-%.0f", prefix, score), SelfAttention, score), low, mixed}
}

// slowTurns returns probes that show how fast RoPE's slow pairs turn, which would otherwise take thousands of tokens.
// Each gives a quarter of the pairs a query and a key at right angles, so that their score is a large multiple of the sine.
func slowTurns(size Size) (recipes []recipe) {
	for quarter := 1; quarter < 4 && size.Config.Rope != ""; quarter++ {
		recipes = append(recipes, turning(size.Config, fmt.Sprintf("%srope-%d", Magnified, quarter), quarter, size.Length))
	}
	return recipes
}

func turning(c suite.Config, role string, quarter, length int) recipe {
	return recipe{role: role, part: SelfAttention, special: true, inputs: inputs{signs: true}, weights: slices.Concat(
		[]rule{{inWeights, look{pattern: rightAngles, scale: 1, quarter: quarter, length: length}}, {outWeights, drawn(4)}},
		signed(c, SelfAttention), []rule{firstLayerOnly(c)})}
}

// setRightAngles replaces a row of an in_proj_weight, if it is of the queries or keys. The scores then span a few units.
func (l look) setRightAngles(row int, values []float64, a *arch.Attention) {
	const span, largestGain = 4, 200
	rows, part := a.Rows(), 0
	if row >= rows[0]+rows[1] {
		return
	}
	if clear(values); a.Rotary == nil {
		return
	}
	if row >= rows[0] {
		row, part = row-rows[0], 1
	}
	pairs, scale := a.Rotary.Width/2, cmp.Or(a.Scale, 1/math.Sqrt(float64(a.HeadWidth)))
	first, end := l.quarter*pairs/4, (l.quarter+1)*pairs/4
	for pair := first; pair < end; pair++ {
		features := [2]int{pair, pair + pairs}
		if a.Rotary.Pairing == arch.Neighbours {
			features = [2]int{2 * pair, 2*pair + 1}
		}
		if row%a.HeadWidth == features[part] {
			angle := min(float64(l.length)*math.Pow(a.Rotary.Base, -float64(pair)/float64(pairs)), 1)
			values[0] = min(math.Sqrt(span/(scale*angle*float64(end-first))), largestGain)
		}
	}
}

// scoresInHalf returns the probes with extreme scores.
func scoresInHalf(c suite.Config) []recipe {
	const fits, tooLarge, room = 3e4, 1.2e5, 5e4
	scale := scoreScale(c)
	return slices.Concat(unmaskedScores(c, HardScores, 120), unmaskedScores(c, HardScores, levelsOf(c).apart), []recipe{
		scoring(c, ProductFits, SelfAttention, min(fits*scale, room/4)),
		scoring(c, ProductTooLarge, SelfAttention, min(tooLarge*scale, room)),
	}, luring(c, HardScores, levelsOf(c).apart))
}

// peaked returns the rules under which each query looks at a few keys, and attention outweighs the skip.
func peaked(c suite.Config) []rule {
	const outweigh = 4
	return append(sharp(levelsOf(c).sharp), rule{outWeights, drawn(outweigh)})
}

// magnifiers returns probes in which one part makes all of the output, and others in which one norm sees a variance near eps.
func magnifiers(c suite.Config) []recipe {
	const outweigh = 16
	small, smallEmbeddings := nearEps(c)
	noBiases, large := []rule{{branchBiases, look{}}, {offsets, look{}}}, []rule{{outWeights, drawn(outweigh)}, {secondLinears, drawn(outweigh)}}
	skips := skeletonProbes(c)[0]
	skips.role = Magnified + skips.role
	recipes := []recipe{skips}
	for _, part := range branchesOf(c) {
		recipes = append(recipes,
			recipe{role: Magnified + part, part: part, weights: slices.Concat(noBiases, large, alone(part))},
			recipe{role: Magnified + part + "-near-eps", part: part, inputs: small, weights: slices.Concat(smallEmbeddings, noBiases, alone(part))})
	}
	other := c
	otherEps(&other)
	nearOther, otherEmbeddings := nearEps(other)
	recipes = append(recipes, recipe{role: Magnified + "other-eps", inputs: nearOther, weights: slices.Concat(otherEmbeddings, noBiases), configure: otherEps})
	// A ReLU gives exactly 0 below 0, so the least leak can be magnified.
	if negative := negativeUnits(c, Magnified+"negative"); strings.HasPrefix(c.Activation, "re") {
		recipes = append(recipes, negative)
	} else if negative.configure = otherActivation; c.Activation == "gelu" {
		recipes = append(recipes, negative)
	}
	// Rounding moves scores of this size by a few hundredths.
	scores := min(0.02/tolerance.Of(c.DType).Roundoff, 20)
	recipes = append(recipes, recipe{role: Magnified + "scores", part: SelfAttention, weights: slices.Concat(
		sharp(scores), []rule{{outWeights, drawn(1)}}, alone(SelfAttention), []rule{firstLayerOnly(c)})})
	if c.QKNorm != "" {
		recipes = append(recipes, recipe{role: Magnified + "heads-near-eps", part: SelfAttention, weights: slices.Concat(
			[]rule{{inProjection, drawn(small.small)}, {outWeights, drawn(1 / small.small)}}, alone(SelfAttention))})
	}
	return recipes
}

// negativeUnits returns a probe in which the activation sees only values near -3.5, and its result is magnified.
func negativeUnits(c suite.Config, role string) recipe {
	return recipe{role: role, part: FeedForward, special: true, inputs: inputs{signs: true, alike: true}, weights: slices.Concat(
		[]rule{{activated(c), look{pattern: firstColumn, scale: -3.5}}, {secondLinears, drawn(1000)}}, signed(c, FeedForward), []rule{firstLayerOnly(c)})}
}

// Witnesses returns probes that tell faults apart, and are too hard to count. In one the forms of GELU differ most, but
// a correct block that computes 1 + erf in half precision has no digit left. Another tells a pair that hardly turns from one that does not.
func (m *Maker) Witnesses(size Size) []Probe {
	c := size.Config
	recipes := []recipe{negativeUnits(c, "activation-tail")}
	if c.Rope != "" {
		r := turning(c, "rope-slowest", 2, 0)
		r.masks = []string{"causal"}
		recipes = append(recipes, r)
	}
	return m.make(size, ProbeGroup, recipes...)
}
