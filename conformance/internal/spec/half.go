package spec

import (
	"math"
	"slices"

	"gonum.org/v1/gonum/floats"

	"github.com/torchparity/torchparity/conformance/internal/tolerance"
	"github.com/torchparity/torchparity/conformance/suite"
)

// In a half precision, a pass that rounds is the roughest of the correct blocks. Like PyTorch's operations, each of its
// own computes in float32 and stores the result in the case's dtype. It never overflows.

// Ranges are the largest values that a pass came to.
type Ranges struct {
	// Stored is the largest that any block must hold, and Product the largest score before it is scaled.
	Stored, Product float64
}

// store rounds as a tensor's element is rounded.
func (p *Pass) store(value float64) float64 {
	if p.half == nil {
		return p.round(value)
	}
	return p.half.Round(value*p.options.Rounding) * p.perRounding
}

// accumulate rounds as a running sum is rounded.
func (p *Pass) accumulate(value float64) float64 {
	if p.halfSums {
		return p.store(value)
	}
	return p.round(value)
}

// sumAs makes the sums that follow as the steps say.
func (p *Pass) sumAs(s *Steps) { p.halfSums = s.HalfSums && p.half != nil }

// measured notes how large x is, and returns it.
func (p *Pass) measured(largest *float64, x *Array) *Array {
	if p.options.Ranges {
		*largest = max(*largest, tolerance.Largest(x.Data))
	}
	return x
}

// tieRoundings is how many roundings may add up in one value.
const tieRoundings = 8

// tie returns how near two of these values must be for rounding to change their order. It is 0 unless the pass flips ties.
func (p *Pass) tie(values []float64) float64 {
	if !p.options.flipTies {
		return 0
	}
	return tieRoundings * p.half.Roundoff * math.Sqrt(floats.Dot(values, values)/float64(len(values)))
}

// flipTop notes a row of scores so large that rounding may choose the key. If the pass flips ties, it lowers the top
// score by as much as rounding could. It returns the row's top score.
func (p *Pass) flipTop(scores []float64, top float64) float64 {
	if !(math.Abs(top)*tieRoundings*p.half.Roundoff >= 1) {
		return top
	}
	if p.result.mayJump = true; !p.options.flipTies {
		return top
	}
	scores[slices.Index(scores, top)] -= p.tie([]float64{top})
	return slices.Max(scores)
}

// flipSigns is for a LayerNorm of two features, which keeps only the sign of their difference. If the pass flips ties,
// it negates the centred values where rounding could.
func (p *Pass) flipSigns(x, centred *Array) *Array {
	p.result.mayJump = true
	tie, signs := p.tie(x.Data), p.unset(centred.Shape...)
	for i, value := range centred.Data {
		signs.Data[i] = math.Copysign(1, math.Abs(value)-tie)
	}
	return p.Mul(centred, signs)
}

// expectInHalf measures what is expected of each tensor of a result.
func expectInHalf(c *Case, options Options, exact *Result, rough []*Result) ([]suite.Expected, error) {
	// The choice of experts, a sharp softmax, a norm of two features and ReLU's gradient jump, and a few draws can miss a jump that is in reach.
	var flipped *Result
	if c.Config.NumExperts > 0 || rough[0].mayJump || options.Gradients && c.Config.Gradients {
		var err error
		options.Rounding, options.flipTies = 1, true
		if flipped, err = Run(c, options); err != nil {
			return nil, err
		}
	}
	expected := make([]suite.Expected, len(exact.Names))
	for i, name := range exact.Names {
		truth, roughs := exact.Tensors[name], valuesIn(rough, name)
		if flipped != nil {
			// Every jump at once is the worst that can happen, so it is put at the limit, and not taken as usual.
			worst := flipped.Tensors[name].Data
			for j, value := range truth.Data {
				worst[j] = value + (worst[j]-value)/tolerance.TensorMargin
			}
			roughs = append(roughs, worst)
		}
		expected[i] = suite.InHalf(name, c.Config.DType, truth, roughs...)
	}
	return expected, nil
}
