package spec

import (
	"fmt"
	"io"
	"sync"
	"weak"

	"github.com/torchparity/torchparity/conformance/internal/list"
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

// Loader reads cases, and reads only once a weight that they share. It is safe for concurrent use.
type Loader struct{ weights sync.Map }

type arrayKey struct {
	stored     *tensorfile.Tensor
	mayCompact bool
}

// sharedWeight is a weight that has been read. A huge one lasts only while some case holds it.
type sharedWeight struct {
	sync.Mutex
	array weak.Pointer[Array]
	kept  *Array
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
		if loaded.Weights[name], err = l.weight(arrayKey{stored, !differentiated && !tables[name]}, tables[name]); err != nil {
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

func (l *Loader) weight(key arrayKey, isTable bool) (a *Array, err error) {
	const mostKept = 1 << 23
	found, _ := l.weights.LoadOrStore(key, &sharedWeight{})
	w := found.(*sharedWeight)
	w.Lock()
	defer w.Unlock()
	if a = w.array.Value(); a != nil {
		return a, nil
	}
	if a, err = key.load(); err != nil {
		return nil, err
	}
	if w.array = weak.Make(a); len(a.Data) <= mostKept || isTable {
		w.kept = a
	}
	return a, nil
}

func (k arrayKey) load() (*Array, error) {
	const fewestToCompact = 1024
	a := &Array{Shape: k.stored.Shape}
	if len(a.Shape) == 0 || a.Shape.Len() == 0 {
		return nil, fmt.Errorf("a tensor cannot have shape %v", a.Shape)
	}
	if k.stored.DType == tensorfile.Bool {
		values, err := tensorfile.Values[bool](k.stored)
		a.bools = values.Data
		return a, err
	}
	if k.mayCompact && len(a.Shape) == 2 && a.Shape.Len() >= fewestToCompact {
		if compact, err := compacted(k.stored); compact != nil || err != nil {
			return compact, err
		}
	}
	values, err := tensorfile.Values[float64](k.stored)
	a.Data = values.Data
	return a, err
}

// compacted reads a matrix as entries, a row at a time. It returns nil if there are many.
func compacted(stored *tensorfile.Tensor) (*Array, error) {
	const sparsest, mostPerRow = 8, 64
	r, err := stored.Reader()
	if err != nil {
		return nil, err
	}
	rows, width := stored.Shape[0], stored.Shape[1]
	raw, values := make([]byte, stored.Bytes()/int64(rows)), make([]float64, width)
	compact, most := &Array{Shape: stored.Shape}, rows*min(width, sparsest*mostPerRow)/sparsest
	for row := range rows {
		if _, err := io.ReadFull(r, raw); err != nil {
			return nil, err
		}
		if err := tensorfile.Decode(values, raw, stored.DType); err != nil {
			return nil, err
		}
		for column, value := range values {
			if value != 0 {
				compact.entries = append(compact.entries, entry{row, column, value})
			}
		}
		if len(compact.entries) > most {
			return nil, nil
		}
	}
	return compact, nil
}
