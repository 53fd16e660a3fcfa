package goblock_test

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/goblock/op"
	"github.com/torchparity/torchparity/goblock/tensor"
)

func TestDropoutKeepsItsShareAndScales(t *testing.T) {
	const count = 200_000
	p := newPass[float64](t, op.Options{})
	p.Training = true
	p.Seed(1)
	for _, rate := range []float64{0, 0.1, 0.5, 0.9, 1} {
		x := p.Input("x", op.Layout{Batch: 10, Length: 10}, slices.Repeat([]float64{3}, count))
		first, second := p.Dropout("", x, rate).Data, p.Dropout("", x, rate).Data
		var kept, keptTwice, keptWithNext float64
		for i, value := range first {
			if value == 0 {
				continue
			}
			if kept++; value != 3*(1/(1-rate)) {
				t.Fatalf("rate %v turned 3 into %v", rate, value)
			}
			keptTwice += min(second[i], 1)
			keptWithNext += min(first[(i+1)%count], 1)
		}
		const fiveSigma = 0.006
		assert.InDelta(t, 1-rate, kept/count, fiveSigma)
		assert.InDelta(t, (1-rate)*(1-rate), keptTwice/count, fiveSigma, "two calls are independent")
		assert.InDelta(t, (1-rate)*(1-rate), keptWithNext/count, fiveSigma, "neighbours are independent")
	}
}

func TestOnlyTrainingIsRandom(t *testing.T) {
	s := scenarios(2, 5, 8)["encoder"]
	model, p := s.build(t), newPass[float64](t, op.Options{})
	run := func() tensor.Tensor[float64] {
		y, err := model.Apply(p, s.in)
		require.NoError(t, err)
		return y.Tensor()
	}
	eval := run()
	assert.Equal(t, eval, run())
	p.Training = true
	p.Seed(1)
	first := run()
	assert.NotEqual(t, eval, first)
	assert.NotEqual(t, first, run())
	p.Seed(1)
	assert.Equal(t, first, run())
}

func TestKeepMasksMustFit(t *testing.T) {
	s := scenarios(2, 5, 8)["encoder"]
	model, p := s.build(t), newPass[float64](t, op.Options{})
	p.Training, p.Keep = true, map[string]tensor.Tensor[bool]{"self_attn": tensor.New[bool](8, 5, 5)}
	_, err := model.Apply(p, s.in)
	assert.ErrorContains(t, err, "self_attn has shape [8, 5, 5] and 200 values, and needs shape [2, 4, 5, 5]")
	p.Keep["self_attn"] = tensor.New[bool](2, 4, 5, 5)
	_, err = model.Apply(p, s.in)
	assert.ErrorContains(t, err, "no keep-mask for dropout1, which needs one of shape [2, 5, 8]")
}
