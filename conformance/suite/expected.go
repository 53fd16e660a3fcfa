package suite

import (
	"math"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/conformance/internal/tolerance"
	"github.com/torchparity/torchparity/goblock/tensor"
)

// Expected is one tensor that the reference computed.
type Expected struct {
	Name  string
	Value tensor.Tensor[float64]
	// OwnError is the reference's own rounding error on this tensor, in the case's dtype. The
	// threshold is a fixed multiple of it. It is 0 for token ids, which must be equal.
	OwnError float64
	// Shares, if not nil, gives each token its share of OwnError, which is 1 at most.
	Shares []float64
	// Half is set by [InHalf]. Each element then has a share of its own, and differences are judged in pools too.
	Half bool
}

// InHalf returns what is expected of a tensor in bfloat16 or float16. truth is the reference's result in float64, from
// the rounded weights and inputs. roughs are one or more of its results in dtype, each with as many values.
func InHalf(name, dtype string, truth tensor.Tensor[float64], roughs ...[]float64) Expected {
	e := Expected{Name: name, Value: truth, Half: true}
	if len(truth.Data) == 0 {
		return e
	}
	width := len(truth.Data)
	if rank := len(truth.Shape); rank > 0 {
		width = truth.Shape[rank-1]
	}
	e.Shares = tolerance.Spreads(dtype, truth.Data, width, roughs...)
	e.OwnError = slices.Max(e.Shares)
	for i := range e.Shares {
		e.Shares[i] /= e.OwnError
	}
	return e
}

// IsStage reports whether the tensor is an intermediate one, which an answer may leave out.
func (e Expected) IsStage() bool {
	return e.Name != Output && e.Name != "loss" && !e.IsFurtherOutput() && !e.IsGradient() && !strings.HasPrefix(e.Name, "trained.")
}

// IsFurtherOutput reports whether a reference module returns the tensor beside its output. An answer may leave it
// out, and fails if it gives it wrongly.
func (e Expected) IsFurtherOutput() bool { return strings.HasPrefix(e.Name, Output+".") }

// IsGradient reports whether the tensor comes of a backward pass.
func (e Expected) IsGradient() bool { return strings.HasPrefix(e.Name, "grad.") }

// Tighten sets the shares of a sequence in which a few tokens are huge. others are the same tensor as the
// reference computed it in its other precision.
func (e *Expected) Tighten(dtype string, others ...[]float64) {
	if shape := e.Value.Shape; len(shape) == 3 && (e.IsStage() || e.Name == Output) {
		e.Shares = tolerance.Shares(dtype, e.OwnError, e.Value.Data, shape[2], others...)
	}
}

// Share returns the share of OwnError that the element at an offset has.
func (e Expected) Share(offset int) float64 {
	if e.Shares == nil {
		return 1
	}
	return e.Shares[offset/(len(e.Value.Data)/len(e.Shares))]
}

// Threshold returns the largest difference that rounding explains in the element at an offset.
func (e Expected) Threshold(offset int) float64 { return e.Limit() * e.Share(offset) }

// Limit returns the largest difference that rounding explains in any element.
func (e Expected) Limit() float64 {
	if e.Half {
		return tolerance.ElementMargin * e.OwnError
	}
	return tolerance.Threshold(e.OwnError)
}

// Worst returns the element of an answer that comes nearest to its threshold, or goes furthest past it. The first
// NaN beats all. The answer passes if diff <= threshold. It must have as many values as are expected.
//
// In half precision, the threshold is lowered until that element is as near to it as the worst pool is to its own.
func (e Expected) Worst(got []float64) (offset int, diff, threshold float64) {
	worst := 0.0
	for i, value := range got {
		if d := math.Abs(value - e.Value.Data[i]); !(d <= worst*e.Share(i)) {
			if offset, diff, worst = i, d, d/e.Share(i); math.IsNaN(d) {
				break
			}
		}
	}
	if !e.Half || !(worst > 0) || math.IsInf(worst, 0) {
		return offset, diff, e.Threshold(offset)
	}
	inSpreads := make([]float64, len(got))
	for i, value := range got {
		inSpreads[i] = (value - e.Value.Data[i]) / (e.OwnError * e.Share(i))
	}
	if excess := tolerance.Excess(inSpreads, e.Value.Shape); excess > 0 {
		return offset, diff, diff / excess
	}
	return offset, diff, e.Threshold(offset)
}
