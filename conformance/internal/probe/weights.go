package probe

import (
	"math"
	"regexp"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/conformance/internal/spec"
	"github.com/torchparity/torchparity/conformance/suite"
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
}

type affine struct{ scale, shift float64 }

type pattern uint8

const (
	noise    pattern = iota // as in a trained model; a large matrix has a few values in each row
	identity                // for in_proj, three of them
	few                     // the first few elements of a vector are 1, and a matrix is zero
	farFrom0                // plus or minus 1
)

func drawn(scale float64) look    { return look{scale: scale} }
func diagonal(scale float64) look { return look{pattern: identity, scale: scale} }
func constant(value float64) look { return look{shift: value} }

// rule gives a look to the weights whose names match. Of a recipe's rules, the last to match counts, and
// a weight that none matches is drawn.
type rule struct {
	names *regexp.Regexp
	look  look
}

var (
	gains         = regexp.MustCompile(`norm\d?\.weight$`)
	offsets       = regexp.MustCompile(`norm\d?\.bias$`)
	layerGains    = regexp.MustCompile(`norm\d\.weight$`)
	embeddings    = regexp.MustCompile(`^embed_(tokens|positions|types)`)
	tokenTable    = regexp.MustCompile(`^embed_tokens`)
	attentions    = regexp.MustCompile(`_attn\.`)
	inProjection  = regexp.MustCompile(`in_proj_`)
	inWeights     = regexp.MustCompile(`in_proj_weight`)
	inBiases      = regexp.MustCompile(`in_proj_bias`)
	outWeights    = regexp.MustCompile(`out_proj\.weight`)
	perceptrons   = regexp.MustCompile(`linear`)
	linears       = regexp.MustCompile(`linear.*weight`)
	firstLinears  = regexp.MustCompile(`linear1\.weight`)
	secondLinears = regexp.MustCompile(`linear2\.weight`)
	gateWeights   = regexp.MustCompile(`linear_gate\.weight`)
	hiddenBiases  = regexp.MustCompile(`linear(1|_gate)\.bias`)
	branchBiases  = regexp.MustCompile(`(_attn|linear).*bias`)
	lastBiases    = regexp.MustCompile(`(out_proj|linear2)\.bias`)
	allButSelf    = regexp.MustCompile(`multihead_attn|linear`)
	allButCross   = regexp.MustCompile(`self_attn|linear`)
)

// silentParts returns the branches that a recipe ends by setting to zero.
func (r recipe) silentParts() []string {
	var parts []string
	for _, part := range []string{SelfAttention, CrossAttention, FeedForward} {
		for _, rule := range slices.Backward(r.weights) {
			if rule.look != (look{}) {
				break
			}
			if rule.names.MatchString(part+".") && !slices.Contains(parts, part) {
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
	for name, shape := range spec.Shapes(c) {
		key := weightKey{name: name, shape: shape.String(), look: drawn(1), dtype: suite.Float64}
		for _, rule := range rules {
			if rule.names.MatchString(name) {
				key.look = rule.look
			}
		}
		if key.look.scale == 0 {
			key.name = "" // constants of one shape are all the same tensor
		}
		key.dense = r.dense || len(shape) == 1 || shape[1] < 40 || embeddings.MatchString(name)
		if m.weights[key] == nil {
			m.weights[key] = key.tensor(shape, c)
		}
		wide := m.weights[key]
		if key.dtype = c.DType; m.weights[key] == nil {
			m.weights[key] = wide.As(tensorfile.DType(c.DType))
		}
		weights[name] = m.weights[key]
	}
	return weights
}

// tensor returns the weight. Only one that is slow to draw is kept in memory.
func (k weightKey) tensor(shape tensor.Shape, c suite.Config) *tensorfile.Tensor {
	if k.dense && k.look.scale != 0 && k.look.pattern == noise {
		return tensorfile.From(k.fill(shape, c))
	}
	return onDemand(shape, func() tensor.Tensor[float64] { return k.fill(shape, c) })
}

func (k weightKey) fill(shape tensor.Shape, c suite.Config) tensor.Tensor[float64] {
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
		for _, first := range k.blocks(c) {
			for i := first; i < min(first+3, width); i++ {
				w.Data[i] = 1
			}
		}
	case k.look.pattern == farFrom0:
		for i := range w.Data {
			w.Data[i] = float64(2*generator.IntN(2) - 1)
		}
	case k.look.pattern == identity:
		blocks := append(k.blocks(c), shape[0])
		for b, first := range blocks[:len(blocks)-1] {
			for i := range min(blocks[b+1]-first, width) {
				w.Data[(first+i)*width+i] = 1
			}
		}
	case embeddings.MatchString(k.name):
		draw(0.2, 0.7)
	case len(shape) == 1 && strings.HasSuffix(k.name, "weight"):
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
	blocks, rowSize := k.blocks(c), len(w.Data)/shape[0]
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

// blocks returns the first row of each matrix that a weight stacks.
func (k weightKey) blocks(c suite.Config) []int {
	if !inProjection.MatchString(k.name) {
		return []int{0}
	}
	return []int{0, c.NHead * c.HeadWidth(), (c.NHead + c.KVHeads()) * c.HeadWidth()}
}
