// Package suite holds cases: a configuration, weights, inputs and what PyTorch computed from them.
// Load reads them from a folder that pyref/dump.py wrote, or from any other fs.FS.
package suite

import (
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/torchparity/torchparity/conformance/internal/tolerance"
	"github.com/torchparity/torchparity/goblock/tensor"
	"github.com/torchparity/torchparity/goblock/tensorfile"
)

// Output is the name of the tensor that every answer must hold.
const Output = "output"

// FullyMaskedRows tags a case in which some query may attend to no key. PyTorch's plain path gives
// such a row zero attention weights, while its fused path and its older versions give NaN.
const FullyMaskedRows = "fully-masked-rows"

// Extreme tags a case that a correct block may be unable to take. An error or a time-out there is a limit of the
// block, and only a wrong answer fails.
const Extreme = "extreme"

// Case is one check: a recorded case in one dtype.
type Case struct {
	Name   string // shared by the case's two dtypes, and fit to be a file name
	Group  string
	Config Config
	Tags   []string

	// Weights and Inputs go by PyTorch's names. Floats are in Config.DType. Cases share tensors and
	// may share these maps, so clone a map before changing it.
	Weights, Inputs tensorfile.Tensors
	// WeightsPrefix is where a fixture folder's weights file has the case's weights, such as "model.layers.6".
	WeightsPrefix string

	// Expected is in the order computed: stages, the output, then any loss, gradients or trained
	// weights. It is empty for a probe.
	Expected []Expected

	// Module is set when the reference is a module of the user's choice, and Config.Layer is Reference.
	Module *OfModule

	// Changed is set when a file behind the case is not what was recorded. Such a case never passes.
	Changed error
}

// ID tells a case apart from the same case in the other dtype. It is fit to be a file name.
func (c *Case) ID() string { return c.Name + "-" + c.Config.DType }

// HasTag reports whether the case carries a tag.
func (c *Case) HasTag(tag string) bool { return slices.Contains(c.Tags, tag) }

// Expect returns the expected tensor of that name.
func (c *Case) Expect(name string) (Expected, bool) {
	index := slices.IndexFunc(c.Expected, func(e Expected) bool { return e.Name == name })
	if index < 0 {
		return Expected{}, false
	}
	return c.Expected[index], true
}

// ModelPrefix returns the WeightsPrefix of the whole model that the case is, or is a layer of.
func (c *Case) ModelPrefix() string {
	model, _, _ := strings.Cut(c.WeightsPrefix, ".")
	return model
}

// LayerPath returns the path that a recorded layer has in its model, such as "layers.6" or "decoder.layers.0".
// It is empty for any other case.
func (c *Case) LayerPath() string {
	if _, path, _ := strings.Cut(c.WeightsPrefix, "."); c.LayerIndex() >= 0 {
		return path
	}
	return ""
}

// LayerIndex returns the place of a recorded layer in its stack, from 0. It is -1 for any other case.
func (c *Case) LayerIndex() int {
	_, number, _ := strings.Cut(c.WeightsPrefix, ".layers.")
	if index, err := strconv.Atoi(number); err == nil {
		return index
	}
	return -1
}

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
