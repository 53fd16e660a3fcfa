package spec

import (
	"fmt"
	"strings"
	"sync"

	"github.com/torchparity/torchparity/conformance/internal/tolerance"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/tensorfile"
)

// Case is a case with its tensors in memory.
type Case struct {
	Config          suite.Config
	Weights, Inputs map[string]*Array

	// bools holds the values of the bool inputs, whose arrays have only a shape. Masks grow with the square
	// of the length, and would take eight times the memory as numbers.
	bools map[string][]bool
}

// Loader reads cases, and reads only once a weight that they share. It is safe for concurrent use.
type Loader struct{ weights sync.Map }

type weightKey struct {
	stored     *tensorfile.Tensor
	mayCompact bool
}

// Load reads a case's weights and inputs.
func (l *Loader) Load(c *suite.Case) (*Case, error) {
	loaded := &Case{Config: c.Config, Weights: map[string]*Array{}, Inputs: map[string]*Array{}, bools: map[string][]bool{}}
	differentiated := c.Config.Gradients || c.Config.Optimizer != ""
	for name, stored := range c.Weights {
		key := weightKey{stored, !differentiated && !strings.HasPrefix(name, "embed_")}
		load, _ := l.weights.LoadOrStore(key, sync.OnceValues(key.load))
		w, err := load.(func() (*Array, error))()
		if err != nil {
			return nil, fmt.Errorf("%s: %s: %w", c.ID(), name, err)
		}
		loaded.Weights[name] = w
	}
	for name, stored := range c.Inputs {
		if err := loaded.loadInput(name, stored); err != nil {
			return nil, fmt.Errorf("%s: %s: %w", c.ID(), name, err)
		}
	}
	return loaded, nil
}

func (c *Case) loadInput(name string, stored *tensorfile.Tensor) error {
	if stored.DType == tensorfile.Bool {
		values, err := tensorfile.Values[bool](stored)
		c.Inputs[name], c.bools[name] = &Array{Shape: values.Shape}, values.Data
		return err
	}
	values, err := tensorfile.Values[float64](stored)
	c.Inputs[name] = &Array{Shape: values.Shape, Data: values.Data}
	return err
}

// reader returns the function that copies an input's values from an offset on. A true is read as truth.
func (c *Case) reader(name string, truth float64) func(to []float64, offset int) {
	bools, isBool := c.bools[name]
	if !isBool {
		numbers := c.Inputs[name].Data
		return func(to []float64, offset int) { copy(to, numbers[offset:]) }
	}
	return func(to []float64, offset int) {
		for i, set := range bools[offset:][:len(to)] {
			if to[i] = 0; set {
				to[i] = truth
			}
		}
	}
}

func (k weightKey) load() (*Array, error) {
	values, err := tensorfile.Values[float64](k.stored)
	if err != nil {
		return nil, err
	}
	if len(values.Shape) == 0 || len(values.Data) == 0 {
		return nil, fmt.Errorf("a weight cannot have shape %v", values.Shape)
	}
	w := &Array{Shape: values.Shape, Data: values.Data}
	if k.mayCompact {
		w = compacted(w)
	}
	return w, nil
}

// Expect runs a case, and measures the spec's own rounding error on each tensor as PyTorch's is measured.
// One measurement can be small by luck, so it takes several, unless quick is set or the tensors are large.
func Expect(c *Case, options Options, quick bool) ([]suite.Expected, error) {
	exact, err := Run(c, options)
	if err != nil {
		return nil, err
	}
	roundings := []float64{1, 1.1, 1.3, 1.7}
	if quick || exact.Work > LargeWork {
		roundings = roundings[:1]
	}
	rough := make([]*Result, len(roundings))
	for i, rounding := range roundings {
		options.Rounding = rounding
		if rough[i], err = Run(c, options); err != nil {
			return nil, err
		}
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
