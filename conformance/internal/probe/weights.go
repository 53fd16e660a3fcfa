package probe

import (
	"cmp"
	"slices"

	"github.com/torchparity/torchparity/conformance/internal/list"
	"github.com/torchparity/torchparity/goblock/arch"
	"github.com/torchparity/torchparity/goblock/tensorfile"
)

// look is what a weight holds: a pattern, times scale, plus shift. The zero look is all zeros.
type look struct {
	pattern      pattern
	scale, shift float64
	// queries and keys, if keyed is set, take the place of scale and shift in those rows of in_proj.
	keyed         bool
	queries, keys affine
	// quarter and length are those of rightAngles.
	quarter, length int
}

type affine struct{ scale, shift float64 }

type pattern uint8

const (
	noise       pattern = iota // as in a trained model; a large matrix has a few values in each row
	identity                   // for in_proj, three of them
	few                        // the first few elements of a vector are 1, and a matrix is zero
	farFrom0                   // plus or minus 1
	signs                      // each row of a table is a token of signs, and the opposite of the row before if that is even
	firstColumn                // a matrix reads only the first feature, with weights near 1
	rightAngles                // noise, but for the queries and keys; see slowTurns
)

func drawn(scale float64) look    { return look{scale: scale} }
func diagonal(scale float64) look { return look{pattern: identity, scale: scale} }
func constant(value float64) look { return look{shift: value} }

// rule gives a look to the weights that it selects. Of a recipe's rules, the last to select a weight counts, and
// one that none selects is drawn.
type rule struct {
	selects selector
	look    look
}

type selector func(arch.Param) bool

func matricesOf(roles ...arch.Role) selector {
	return func(p arch.Param) bool { return !p.Bias && slices.Contains(roles, p.Role) }
}

func biasesOf(roles ...arch.Role) selector {
	return func(p arch.Param) bool { return p.Bias && slices.Contains(roles, p.Role) }
}

// bodiesOf selects the weights that set a branch's size. With those at zero, the branch adds nothing.
func bodiesOf(parts ...arch.Part) selector {
	return func(p arch.Param) bool { return slices.Contains(parts, p.Part) && p.Role != arch.Router }
}

var (
	gains, offsets      = matricesOf(arch.Normaliser), biasesOf(arch.Normaliser)
	headGains           = matricesOf(arch.HeadNorm)
	tokenTable          = matricesOf(arch.TokenTable)
	embeddings          = matricesOf(arch.TokenTable, arch.PositionTable, arch.TypeTable)
	attentions          = bodiesOf(arch.SelfAttention, arch.CrossAttention)
	inWeights, inBiases = matricesOf(arch.InProjection), biasesOf(arch.InProjection)
	outWeights          = matricesOf(arch.OutProjection)
	perceptrons         = bodiesOf(arch.FeedForward)
	linears             = matricesOf(arch.Gate, arch.Up, arch.Down)
	firstLinears        = matricesOf(arch.Up)
	secondLinears       = matricesOf(arch.Down)
	gateWeights         = matricesOf(arch.Gate)
	hiddenBiases        = biasesOf(arch.Gate, arch.Up)
	lastBiases          = biasesOf(arch.OutProjection, arch.Down)
)

func layerGains(p arch.Param) bool   { return gains(p) && p.Block != nil }
func inProjection(p arch.Param) bool { return p.Role == arch.InProjection }
func branchBiases(p arch.Param) bool { return p.Bias && p.Part != "" }

// silentParts returns the branches that a recipe ends by setting to zero.
func (r recipe) silentParts() []string {
	return list.Keep([]string{SelfAttention, CrossAttention, FeedForward}, func(part string) bool {
		for _, rule := range slices.Backward(r.weights) {
			if isZero := rule.look == (look{}); !isZero || rule.selects(arch.Param{Part: arch.Part(part)}) {
				return isZero
			}
		}
		return false
	})
}

type weightKey struct {
	name, shape string
	look        look
	dense       bool
	// config is set where the values depend on more than the shape.
	config    string
	headWidth int
}

func (m *Maker) makeWeights(size Size, r recipe, extreme bool) tensorfile.Tensors {
	if m.Weights != nil {
		return m.Weights
	}
	if m.weights == nil {
		m.weights = map[weightKey]*tensorfile.Tensor{}
	}
	c, rules := size.Config, r.weights
	if c.Gradients && c.Activation == "relu" && (size.Large() || extreme) {
		// Among millions of units one would sit at ReLU's kink, where rounding decides its gradient.
		rules = append([]rule{{hiddenBiases, look{pattern: farFrom0, scale: 8}}}, rules...)
	}
	weights := tensorfile.Tensors{}
	for _, p := range c.Model().Params() {
		key := weightKey{name: p.Path, shape: p.Shape.String(), look: drawn(1)}
		for _, rule := range rules {
			if rule.selects(p) {
				key.look = rule.look
			}
		}
		if gains(p) && c.Gain == string(arch.OffsetGain) { // a look is that of the whole gain
			key.look.shift--
		}
		if key.look.pattern == signs || key.look.pattern == rightAngles {
			key.config, key.headWidth = Size{Config: c}.digest(), c.HeadWidth()
		}
		if key.look.scale == 0 {
			key.name = "" // constants of one shape are all the same tensor
		}
		key.dense = r.dense || len(p.Shape) == 1 || p.Shape[1] < 40 || p.Role.IsTable()
		if m.weights[key] == nil {
			m.weights[key] = key.tensor(p)
		}
		weights[p.Path] = m.weights[key]
	}
	return m.cast(weights, c.DType)
}

type castKey struct {
	stored *tensorfile.Tensor
	dtype  string
}

// cast returns some tensors in a dtype. Cases that shared a tensor still do.
func (m *Maker) cast(tensors tensorfile.Tensors, dtype string) tensorfile.Tensors {
	if m.casts == nil {
		m.casts = map[castKey]*tensorfile.Tensor{}
	}
	cast := tensorfile.Tensors{}
	for name, stored := range tensors {
		key := castKey{stored, dtype}
		m.casts[key] = cmp.Or(m.casts[key], stored.As(tensorfile.DType(dtype)))
		cast[name] = m.casts[key]
	}
	return cast
}
