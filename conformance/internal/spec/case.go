package spec

import (
	"github.com/torchparity/torchparity/conformance/internal/list"
	"github.com/torchparity/torchparity/conformance/internal/tolerance"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/arch"
)

// Case is a case with its tensors in memory.
type Case struct {
	Config          suite.Config
	Model           *arch.Model
	Weights, Inputs map[string]*Array
}

// Expect runs a case, and measures the spec's own rounding error on each tensor as PyTorch's is measured.
// One measurement can be small by luck, so it takes several, unless quick is set or the tensors are large. In half
// precision each token is measured by itself, so large tensors are no help.
func Expect(c *Case, options Options, quick bool) ([]suite.Expected, error) {
	exact, err := Run(c, options)
	if err != nil {
		return nil, err
	}
	roundings := []float64{1, 1.1, 1.3, 1.7}
	if quick || exact.Work > LargeWork && !c.Config.IsHalf() {
		roundings = roundings[:1]
	}
	rough := make([]*Result, len(roundings))
	for i, rounding := range roundings {
		options.Rounding = rounding
		if rough[i], err = Run(c, options); err != nil {
			return nil, err
		}
	}
	if c.Config.IsHalf() {
		return expectInHalf(c, options, exact, rough)
	}
	expected := make([]suite.Expected, len(exact.Names))
	for i, name := range exact.Names {
		value := exact.Tensors[name]
		if expected[i] = (suite.Expected{Name: name, Value: value}); c.Config.Generate > 0 {
			continue
		}
		others := valuesIn(rough, name)
		gaps := list.Map(others, func(other []float64) float64 { return tolerance.Gap(other, value.Data) })
		expected[i].OwnError = tolerance.OwnError(c.Config.DType, value.Data, gaps[0], gaps[1:]...)
		expected[i].Tighten(c.Config.DType, others...)
	}
	return expected, nil
}

func valuesIn(results []*Result, name string) [][]float64 {
	return list.Map(results, func(r *Result) []float64 { return r.Tensors[name].Data })
}

// LargeWork is the Work of a pass above which it has so many values that one measurement of rounding is enough.
const LargeWork = 2_000_000
