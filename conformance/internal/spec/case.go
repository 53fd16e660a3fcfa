package spec

import (
	"fmt"
	"sync"

	"github.com/torchparity/torchparity/conformance/internal/tolerance"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/arch"
	"github.com/torchparity/torchparity/goblock/tensorfile"
)

// Case is a case with its tensors in memory.
type Case struct {
	Config          suite.Config
	Model           *arch.Model
	Weights, Inputs map[string]*Array
}

// Loader reads cases, and reads only once a weight that they share. It is safe for concurrent use.
type Loader struct{ weights sync.Map }

type arrayKey struct {
	stored     *tensorfile.Tensor
	mayCompact bool
}

// Load reads a case's weights and inputs.
func (l *Loader) Load(c *suite.Case) (_ *Case, err error) {
	loaded := &Case{Config: c.Config, Model: c.Config.Model(), Weights: map[string]*Array{}, Inputs: map[string]*Array{}}
	differentiated := c.Config.Gradients || c.Config.Optimizer != ""
	tables := map[string]bool{}
	for _, p := range loaded.Model.Params() {
		tables[p.Path] = p.Role.IsTable()
	}
	for name, stored := range c.Weights {
		key := arrayKey{stored, !differentiated && !tables[name]}
		load, _ := l.weights.LoadOrStore(key, sync.OnceValues(key.load))
		if loaded.Weights[name], err = load.(func() (*Array, error))(); err != nil {
			return nil, fmt.Errorf("%s: %s: %w", c.ID(), name, err)
		}
	}
	for name, stored := range c.Inputs {
		if loaded.Inputs[name], err = (arrayKey{stored: stored}).load(); err != nil {
			return nil, fmt.Errorf("%s: %s: %w", c.ID(), name, err)
		}
	}
	return loaded, nil
}

func (k arrayKey) load() (*Array, error) {
	a := &Array{Shape: k.stored.Shape}
	if len(a.Shape) == 0 || a.Shape.Len() == 0 {
		return nil, fmt.Errorf("a tensor cannot have shape %v", a.Shape)
	}
	if k.stored.DType == tensorfile.Bool {
		values, err := tensorfile.Values[bool](k.stored)
		a.bools = values.Data
		return a, err
	}
	values, err := tensorfile.Values[float64](k.stored)
	if a.Data = values.Data; k.mayCompact && err == nil {
		a = compacted(a)
	}
	return a, err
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
		var gaps []float64
		var others [][]float64
		for _, r := range rough {
			gaps, others = append(gaps, tolerance.Gap(r.Tensors[name].Data, value.Data)), append(others, r.Tensors[name].Data)
		}
		expected[i].OwnError = tolerance.OwnError(c.Config.DType, value.Data, gaps[0], gaps[1:]...)
		expected[i].Tighten(c.Config.DType, others...)
	}
	return expected, nil
}

// LargeWork is the Work of a pass above which it has so many values that one measurement of rounding is enough.
const LargeWork = 2_000_000
