package goblock

import (
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"

	"github.com/torchparity/torchparity/goblock/arch"
	"github.com/torchparity/torchparity/goblock/op"
	"github.com/torchparity/torchparity/goblock/tensor"
	"github.com/torchparity/torchparity/goblock/tensorfile"
)

// Weights hands layers their tensors by PyTorch's dotted paths, and remembers what it handed out.
// Constructors return no errors: build all the layers, then check Err once.
type Weights[T tensor.Float] struct {
	prefix string
	*ledger[T]
}

type ledger[T tensor.Float] struct {
	// params returns a tensor's parts, or nil if only the shapes are wanted.
	params func(request) ([]*op.Param[T], error)
	// leftOver reports what the source of the values holds that nothing asked for.
	leftOver func() []error

	entries  []entry[T]
	byName   map[string]int // the place of each entry
	problems []error
}

// Parameter describes one tensor of a state dict.
type Parameter struct {
	Name  string
	Shape tensor.Shape
}

// entry is a tensor of the state dict, and the parameters that its rows were split into.
type entry[T tensor.Float] struct {
	Parameter
	parts []*op.Param[T]
}

// request is a layer's call for one tensor.
type request struct {
	Parameter
	rows []int // how its rows split into parameters: in_proj into q, k and v
	init initialiser
}

func newWeights[T tensor.Float](params func(request) ([]*op.Param[T], error), leftOver func() []error) Weights[T] {
	return Weights[T]{ledger: &ledger[T]{params: params, leftOver: leftOver, byName: map[string]int{}}}
}

// At returns the weights of a submodule.
func (w Weights[T]) At(name string) Weights[T] { return Weights[T]{w.path(name), w.ledger} }

// path returns the whole dotted path of a weight, stage or dropout site.
func (w Weights[T]) path(name string) string { return arch.Join(w.prefix, name) }

// maxProblems keeps the error about a wholly wrong file readable.
const maxProblems = 8

// Err reports bad configurations, and tensors that are missing, misshapen or unread.
func (w Weights[T]) Err() error {
	problems := slices.Concat(w.problems, w.leftOver())
	if more := len(problems) - maxProblems; more > 1 {
		problems = append(problems[:maxProblems], fmt.Errorf("and %d more", more))
	}
	return errors.Join(problems...)
}

// describe returns the model that c stands for. In place of a bad c it returns one that is harmless to go on with.
func (w Weights[T]) describe(c Config) *arch.Model {
	c, err := c.Resolve()
	if err != nil {
		w.problems = append(w.problems, err)
		c = Config{Kind: BERT, DModel: 1, Heads: 1, FeedForward: 1, Layers: 1, Vocab: 1, Context: 1}
	}
	return c.Model()
}

func (w Weights[T]) param(name string, init initialiser, shape ...int) *op.Param[T] {
	return w.split(name, init, shape[:1], shape[1:]...)[0]
}

// split asks for a tensor whose rows are several parameters, one above the other. One path is one tensor.
func (w Weights[T]) split(name string, init initialiser, rows []int, rest ...int) []*op.Param[T] {
	shape := append(tensor.Shape{0}, rest...)
	for _, count := range rows {
		shape[0] += count
	}
	e := entry[T]{Parameter{w.path(name), shape}, make([]*op.Param[T], len(rows))}
	if i, tied := w.byName[e.Name]; tied && w.entries[i].Shape.Equal(shape) && len(w.entries[i].parts) == len(rows) {
		return w.entries[i].parts
	}
	w.byName[e.Name], w.entries = len(w.entries), append(w.entries, e)
	if slices.Min(shape) < 1 {
		w.problems = append(w.problems, fmt.Errorf("%s cannot have the shape %v", e.Name, shape))
		return e.parts
	}
	if int64(shape[0])*int64(tensor.Shape(rest).Len()) > math.MaxInt/16 { // as can happen on 32 bits
		w.problems = append(w.problems, fmt.Errorf("%s, of shape %v, is too large for this machine", e.Name, shape))
		return e.parts
	}
	parts, err := w.params(request{e.Parameter, rows, init})
	if err != nil {
		w.problems = append(w.problems, err)
	}
	copy(e.parts, parts)
	return e.parts
}

// cut makes a parameter of each run of rows.
func cut[T tensor.Float](data []T, r request) (parts []*op.Param[T]) {
	for _, rows := range r.rows {
		part := append(tensor.Shape{rows}, r.Shape[1:]...)
		parts, data = append(parts, op.NewParam(tensor.Of(data[:part.Len()], part...))), data[part.Len():]
	}
	return parts
}

// Parameters describes the tensors handed out so far, in order. A tied weight stands once.
func (w Weights[T]) Parameters() []Parameter {
	list := make([]Parameter, len(w.entries))
	for i, e := range w.entries {
		list[i] = Parameter{e.Name, slices.Clone(e.Shape)}
	}
	return list
}

// Count returns the number of learned values.
func (w Weights[T]) Count() int {
	count := 0
	for _, e := range w.entries {
		count += e.Shape.Len()
	}
	return count
}

// StateDict returns a copy of the present values, under PyTorch's names and in its shapes.
func (w Weights[T]) StateDict() map[string]tensor.Tensor[T] { return w.collect((*op.Param[T]).Tensor) }

// Gradients returns a copy of the gradients that p.Backward found, named and shaped as in StateDict.
func (w Weights[T]) Gradients(p *op.Pass[T]) map[string]tensor.Tensor[T] {
	return w.collect(p.Gradient)
}

func (w Weights[T]) collect(read func(*op.Param[T]) tensor.Tensor[T]) map[string]tensor.Tensor[T] {
	tensors := make(map[string]tensor.Tensor[T], len(w.entries))
	for _, e := range w.entries {
		data := read(e.parts[0]).Data
		for _, part := range e.parts[1:] {
			data = append(data, read(part).Data...)
		}
		tensors[e.Name] = tensor.Of(data, e.Shape...)
	}
	return tensors
}

// Save writes the state dict as a safetensors file, atomically.
func (w Weights[T]) Save(path string) error {
	tensors := tensorfile.Tensors{}
	for name, t := range w.StateDict() {
		tensors[name] = tensorfile.From(t)
	}
	return tensorfile.Save(path, tensors)
}

// initialiser draws one fresh value of a parameter.
type initialiser func(*rand.Rand) float64

func constant(value float64) initialiser { return func(*rand.Rand) float64 { return value } }

func uniform(bound float64) initialiser {
	return func(r *rand.Rand) float64 { return bound * (2*r.Float64() - 1) }
}

// normalButRow is nn.Embedding's default, which zeroes the padding token's row. Values are drawn in order.
func normalButRow(row, width int) initialiser {
	drawn := -1
	return func(r *rand.Rand) float64 {
		if drawn++; drawn/width == row {
			return 0
		}
		return r.NormFloat64()
	}
}

// fanIn is nn.Linear's default, for its weight and its bias alike.
func fanIn(in int) initialiser { return uniform(1 / math.Sqrt(float64(in))) }

func xavier(in, out int) initialiser { return uniform(math.Sqrt(6 / float64(in+out))) }

// Random returns fresh weights, distributed as PyTorch's default initialisation is.
// Unlike nn.TransformerEncoder, which clones one layer, it draws each layer anew.
func Random[T tensor.Float](seed uint64) Weights[T] { return random[T](seed, false) }

// random can draw every matrix as nn.Transformer does, which overrides its layers' defaults.
func random[T tensor.Float](seed uint64, allXavier bool) Weights[T] {
	generator := rand.New(rand.NewPCG(seed, 0))
	return made(func(r request) ([]T, error) {
		if allXavier && len(r.Shape) == 2 {
			r.init = xavier(r.Shape[1], r.Shape[0])
		}
		data := make([]T, r.Shape.Len())
		for i := range data {
			data[i] = T(r.init(generator))
		}
		return data, nil
	})
}

// Filled returns weights whose values come from a function, in row-major order.
func Filled[T tensor.Float](values func(Parameter) []T) Weights[T] {
	return made(func(r request) ([]T, error) {
		if values == nil {
			return nil, fmt.Errorf("%s has no values: the function is nil", r.Name)
		}
		data := values(r.Parameter)
		if len(data) != r.Shape.Len() {
			return nil, fmt.Errorf("%s has shape %v, and got %d values", r.Name, r.Shape, len(data))
		}
		return data, nil
	})
}

// made returns weights whose values are made on demand, so that none is ever left over.
func made[T tensor.Float](values func(request) ([]T, error)) Weights[T] {
	return newWeights(func(r request) ([]*op.Param[T], error) {
		data, err := values(r)
		if err != nil {
			return nil, err
		}
		return cut(data, r), nil
	}, func() []error { return nil })
}

// Parameters describes the state dict of a configuration, without making its values.
func Parameters(c Config) ([]Parameter, error) {
	c, err := c.Resolve()
	if err != nil {
		return nil, err
	}
	var list []Parameter
	for _, p := range c.Model().Params() {
		list = append(list, Parameter{p.Path, p.Shape})
	}
	return list, nil
}
