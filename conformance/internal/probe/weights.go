package probe

import (
	"math"
	"slices"
	"strings"

	"gonum.org/v1/gonum/floats"

	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/arch"
	"github.com/torchparity/torchparity/goblock/tensor"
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

func layerGains(p arch.Param) bool { return gains(p) && p.Block != nil }
func headGains(p arch.Param) bool {
	return gains(p) && strings.HasSuffix(p.Path, "_norm.weight") && p.Part != ""
}
func inProjection(p arch.Param) bool { return p.Role == arch.InProjection }
func branchBiases(p arch.Param) bool { return p.Bias && p.Part != "" }

// silentParts returns the branches that a recipe ends by setting to zero.
func (r recipe) silentParts() []string {
	var parts []string
	for _, part := range []string{SelfAttention, CrossAttention, FeedForward} {
		for _, rule := range slices.Backward(r.weights) {
			if rule.look != (look{}) {
				break
			}
			if rule.selects(arch.Param{Part: arch.Part(part)}) && !slices.Contains(parts, part) {
				parts = append(parts, part)
			}
		}
	}
	return parts
}

type weightKey struct {
	name, shape string
	look        look
	dense       bool
	dtype       string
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
		key := weightKey{name: p.Path, shape: p.Shape.String(), look: drawn(1), dtype: suite.Float64}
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
		wide := m.weights[key]
		if key.dtype = c.DType; m.weights[key] == nil {
			m.weights[key] = wide.As(tensorfile.DType(c.DType))
		}
		weights[p.Path] = m.weights[key]
	}
	return weights
}

// tensor returns the weight. Only one that is slow to draw is kept in memory.
func (k weightKey) tensor(p arch.Param) *tensorfile.Tensor {
	if k.dense && k.look.scale != 0 && k.look.pattern == noise {
		return tensorfile.From(k.fill(p))
	}
	return onDemand(p.Shape, func() tensor.Tensor[float64] { return k.fill(p) })
}

func (k weightKey) fill(p arch.Param) tensor.Tensor[float64] {
	shape := p.Shape
	w, generator, width := tensor.New[float64](shape...), random(k.name), shape[len(shape)-1]
	draw := func(mean, deviation float64) {
		for i := range w.Data {
			w.Data[i] = mean + deviation*generator.NormFloat64()
		}
	}
	switch {
	case k.look == look{}:
		return w
	case k.look.scale == 0:
	case k.look.pattern == few && len(shape) == 1:
		for _, first := range blocksOf(p) {
			for i := first; i < min(first+3, width); i++ {
				w.Data[i] = 1
			}
		}
	case k.look.pattern == farFrom0:
		for i := range w.Data {
			w.Data[i] = float64(2*generator.IntN(2) - 1)
		}
	case k.look.pattern == signs:
		drawSigns(w.Data[:width], k.headWidth, nil)
		for row := 1; row < shape[0]; row++ {
			if token := w.Data[row*width:][:width]; row%2 == 0 {
				drawSigns(token, k.headWidth, generator)
			} else {
				floats.ScaleTo(token, -1, w.Data[(row-1)*width:][:width])
			}
		}
	case k.look.pattern == firstColumn:
		for row := range shape[0] {
			w.Data[row*width] = 0.9 + 0.2*generator.Float64()
		}
	case k.look.pattern == identity:
		blocks := append(blocksOf(p), shape[0])
		for b, first := range blocks[:len(blocks)-1] {
			for i := range min(blocks[b+1]-first, width) {
				w.Data[(first+i)*width+i] = 1
			}
		}
	case p.Role.IsTable():
		draw(0.2, 0.7)
	case len(shape) == 1 && !p.Bias:
		draw(1, 0.3)
	case len(shape) == 1:
		draw(0, 0.3)
	case k.dense:
		draw(0, 1/math.Sqrt(float64(width)))
	default:
		const perRow = 4
		for i := range perRow * shape[0] {
			w.Data[i/perRow*width+generator.IntN(width)] = generator.NormFloat64() / math.Sqrt(perRow)
		}
	}
	if k.look.pattern == rightAngles {
		k.look.setRightAngles(w.Data, p.Branch.Attention, width)
	}
	blocks, rowSize := blocksOf(p), len(w.Data)/shape[0]
	for i, value := range w.Data {
		by := affine{k.look.scale, k.look.shift}
		if k.look.keyed && i < blocks[2]*rowSize {
			if by = k.look.keys; i < blocks[1]*rowSize {
				by = k.look.queries
			}
		}
		if value != 0 || by.shift != 0 { // zeros stay untouched, and so take no memory
			w.Data[i] = value*by.scale + by.shift
		}
	}
	return w
}

// blocksOf returns the first row of each matrix that a weight stacks.
func blocksOf(p arch.Param) []int {
	if p.Role != arch.InProjection {
		return []int{0}
	}
	rows := p.Branch.Attention.Rows()
	return []int{0, rows[0], rows[0] + rows[1]}
}
