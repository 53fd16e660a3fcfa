package probe

import (
	"cmp"
	"math"
	"math/rand/v2"
	"slices"

	"gonum.org/v1/gonum/floats"

	"github.com/torchparity/torchparity/conformance/internal/list"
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

// mostDrawn is the size of the largest dense matrix that is drawn once and kept in memory.
const mostDrawn = 1 << 22

// tensor returns the weight. A large matrix is made a row at a time, whenever it is read.
func (k weightKey) tensor(p arch.Param) *tensorfile.Tensor {
	count, width := p.Shape.Len(), p.Shape[len(p.Shape)-1]
	pattern, inOrder := k.rows(p, count/width, width)
	fill := func(row int, values []float64) {
		if pattern(row, values); k.look != (look{}) {
			k.look.apply(p, row, values)
		}
	}
	if len(p.Shape) == 2 && count >= mostKept && !inOrder {
		return tensorfile.ByRows(p.Shape[0], width, fill)
	}
	w := tensor.New[float64](p.Shape...)
	for row := range count / width {
		fill(row, w.Data[row*width:][:width])
	}
	return tensorfile.From(w)
}

// rows returns what writes one row of the look's pattern over zeros. If inOrder is set, each row must be made once, in order.
func (k weightKey) rows(p arch.Param, rows, width int) (fill func(row int, values []float64), inOrder bool) {
	generator, isVector := random(k.name), len(p.Shape) == 1
	normal := func(mean, deviation float64) (func(int, []float64), bool) {
		isKept := rows*width <= mostDrawn || p.Role.IsTable()
		return func(row int, values []float64) {
			from := generator
			if !isKept {
				from = rand.New(rand.NewPCG(hash(k.name), uint64(row)))
			}
			for i := range values {
				values[i] = mean + deviation*from.NormFloat64()
			}
		}, isKept
	}
	entries := make([][]entry, rows)
	switch {
	case k.look.scale == 0:
	case k.look.pattern == few && isVector:
		for _, first := range blocksOf(p) {
			for i := first; i < min(first+3, width); i++ {
				entries[0] = append(entries[0], entry{i, 1})
			}
		}
	case k.look.pattern == farFrom0:
		return func(_ int, values []float64) {
			for i := range values {
				values[i] = float64(2*generator.IntN(2) - 1)
			}
		}, true
	case k.look.pattern == signs:
		return k.signRows(generator), true
	case k.look.pattern == firstColumn:
		for row := range rows {
			entries[row] = []entry{{0, 0.9 + 0.2*generator.Float64()}}
		}
	case k.look.pattern == identity:
		blocks := append(blocksOf(p), rows)
		for b, first := range blocks[:len(blocks)-1] {
			for i := range min(blocks[b+1]-first, width) {
				entries[first+i] = []entry{{i, 1}}
			}
		}
	case p.Role.IsTable():
		return normal(0.2, 0.7)
	case isVector && !p.Bias:
		return normal(1, 0.3)
	case isVector:
		return normal(0, 0.3)
	case k.dense:
		return normal(0, 1/math.Sqrt(float64(width)))
	default:
		const perRow = 4
		for i := range perRow * rows {
			entries[i/perRow] = append(entries[i/perRow], entry{generator.IntN(width), generator.NormFloat64() / math.Sqrt(perRow)})
		}
	}
	return func(row int, values []float64) {
		for _, e := range entries[row] {
			values[e.column] = e.value
		}
	}, false
}

// entry is a value in a row that is mostly zeros.
type entry struct {
	column int
	value  float64
}

func (k weightKey) signRows(generator *rand.Rand) func(row int, token []float64) {
	var before []float64
	return func(row int, token []float64) {
		switch {
		case row == 0:
			drawSigns(token, k.headWidth, nil)
		case row%2 == 0:
			drawSigns(token, k.headWidth, generator)
		default:
			floats.ScaleTo(token, -1, before)
		}
		before = append(before[:0], token...)
	}
}

// apply turns a row of the pattern into a row of the weight.
func (l look) apply(p arch.Param, row int, values []float64) {
	if l.pattern == rightAngles {
		l.setRightAngles(row, values, p.Branch.Attention)
	}
	if len(p.Shape) > 1 {
		l.affineAt(p, row).apply(values)
		return
	}
	for i := range values {
		l.affineAt(p, i).apply(values[i : i+1])
	}
}

// affineAt returns the scale and shift of one output.
func (l look) affineAt(p arch.Param, output int) affine {
	if l.keyed {
		if blocks := blocksOf(p); output < blocks[1] {
			return l.queries
		} else if output < blocks[2] {
			return l.keys
		}
	}
	return affine{l.scale, l.shift}
}

func (a affine) apply(values []float64) {
	if a.shift == 0 && a.scale > 0 {
		floats.Scale(a.scale, values)
		return
	}
	for i, value := range values {
		if value != 0 || a.shift != 0 { // a negative scale would turn 0 into -0
			values[i] = value*a.scale + a.shift
		}
	}
}

// blocksOf returns the first row of each matrix that a weight stacks.
func blocksOf(p arch.Param) []int {
	if p.Role != arch.InProjection {
		return []int{0}
	}
	rows := p.Branch.Attention.Rows()
	return []int{0, rows[0], rows[0] + rows[1]}
}
