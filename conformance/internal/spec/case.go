package spec

import (
	"fmt"
	"strings"
	"sync"

	"github.com/torchparity/torchparity/conformance/internal/tolerance"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/tensorfile"
)

// Case is a case with its tensors in memory. A bool mask is held as 0 and Hidden, and a keep-mask as 0 and 1.
type Case struct {
	Config          suite.Config
	Weights, Inputs map[string]*Array

	bools map[string]bool // the inputs that were given as bool
}

// Loader reads cases, and reads only once a weight that they share. It is safe for concurrent use.
type Loader struct{ weights sync.Map }

type weightKey struct {
	stored     *tensorfile.Tensor
	mayCompact bool
}

// Load reads a case's weights and inputs.
func (l *Loader) Load(c *suite.Case) (*Case, error) {
	loaded := &Case{Config: c.Config, Weights: map[string]*Array{}, Inputs: map[string]*Array{}, bools: map[string]bool{}}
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
		values, err := tensorfile.Values[float64](stored)
		if err != nil {
			return nil, fmt.Errorf("%s: %s: %w", c.ID(), name, err)
		}
		if stored.DType == tensorfile.Bool && !strings.HasPrefix(name, "keep.") {
			loaded.bools[name] = true
			for i, hides := range values.Data {
				if hides != 0 {
					values.Data[i] = Hidden
				}
			}
		}
		loaded.Inputs[name] = &Array{Shape: values.Shape, Data: values.Data}
	}
	return loaded, nil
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
	const large = 2_000_000
	roundings := []float64{1, 1.1, 1.3, 1.7}
	if quick || exact.Work > large {
		roundings = roundings[:1]
	}
	gaps := map[string][]float64{}
	for _, options.Rounding = range roundings {
		rough, err := Run(c, options)
		if err != nil {
			return nil, err
		}
		for name, value := range exact.Tensors {
			gaps[name] = append(gaps[name], tolerance.Gap(rough.Tensors[name].Data, value.Data))
		}
	}
	expected := make([]suite.Expected, len(exact.Names))
	for i, name := range exact.Names {
		value := exact.Tensors[name]
		expected[i] = suite.Expected{Name: name, Value: value}
		if c.Config.Generate == 0 {
			expected[i].OwnError = tolerance.OwnError(c.Config.DType, value.Data, gaps[name][0], gaps[name][1:]...)
		}
	}
	return expected, nil
}
