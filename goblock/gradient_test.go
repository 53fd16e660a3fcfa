package goblock_test

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gonum.org/v1/gonum/floats"

	"github.com/torchparity/torchparity/goblock"
	"github.com/torchparity/torchparity/goblock/op"
	"github.com/torchparity/torchparity/goblock/tensor"
)

// Each gradient is checked along a random direction, in training mode, with dropout's draws repeated.
func TestGradientsAgreeWithFiniteDifferences(t *testing.T) {
	const step, tolerance = 1e-6, 1e-7
	for name, s := range scenarios(2, 6, 8) {
		p := newPass[float64](t, op.Options{})
		p.Training, p.Record = true, true
		loss := func(in goblock.Input[float64], change func(string, []float64)) (float64, goblock.Weights[float64]) {
			model, err := goblock.Build(randomWeights(change), s.config)
			require.NoError(t, err)
			p.Seed(1)
			y, err := model.Apply(p, in)
			require.NoError(t, err)
			if s.config.Kind == goblock.GPT {
				y, err = p.CrossEntropy(y, tokens(5, y.Rows()).Data, 0.1, 3)
				require.NoError(t, err)
			}
			grad := normal[float64](7, len(y.Data)).Data
			p.Backward(y, grad)
			return floats.Dot(y.Data, grad), model.Weights()
		}
		_, weights := loss(s.in, nil)
		gradients := weights.Gradients(p)
		for _, input := range []string{"src", "tgt", "memory"} {
			if gradient := p.InputGradient(input); !gradient.Absent() {
				gradients[input] = gradient
			}
		}

		for moved, gradient := range gradients {
			direction := normal[float64](8, gradient.Shape...).Data
			at := func(distance float64) float64 {
				move := func(name string, values []float64) {
					if name == moved {
						floats.AddScaled(values, distance, direction)
					}
				}
				in := s.in
				for name, x := range map[string]*tensor.Tensor[float64]{"src": &in.Src, "tgt": &in.Tgt, "memory": &in.Memory} {
					x.Data = slices.Clone(x.Data)
					move(name, x.Data)
				}
				value, _ := loss(in, move)
				return value
			}
			assert.InDelta(t, (at(step)-at(-step))/(2*step), floats.Dot(gradient.Data, direction), tolerance, "%s: %s", name, moved)
		}
	}
}
