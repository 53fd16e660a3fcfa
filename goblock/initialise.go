package goblock

import (
	"fmt"
	"math"
	"math/rand/v2"

	"github.com/torchparity/torchparity/goblock/op"
	"github.com/torchparity/torchparity/goblock/tensor"
)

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
