package goblock_test

import (
	"math"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/goblock"
	"github.com/torchparity/torchparity/goblock/op"
	"github.com/torchparity/torchparity/goblock/pretrained"
	"github.com/torchparity/torchparity/goblock/tensor"
	"github.com/torchparity/torchparity/goblock/tensorfile"
)

func TestAdamRefusesWhatPyTorchDoes(t *testing.T) {
	model, p := newModel[float32](t, tinyGPT), newPass[float32](t, op.Options{})
	p.Record = true
	logits, err := model.Apply(p, goblock.Input[float32]{Tokens: tensor.New[int64](2)})
	require.NoError(t, err)
	p.Backward(logits, normal[float32](1, len(logits.Data)).Data)
	before := model.Weights().StateDict()
	for i, spoil := range []func(*goblock.Adam[float32]){
		func(a *goblock.Adam[float32]) { a.Beta1 = 1 },
		func(a *goblock.Adam[float32]) { a.Beta2 = 1 },
		func(a *goblock.Adam[float32]) { a.Beta1 = -0.1 },
		func(a *goblock.Adam[float32]) { a.Eps = -1 },
		func(a *goblock.Adam[float32]) { a.Rate = math.NaN() },
		func(a *goblock.Adam[float32]) { a.Schedule = nil },
	} {
		adam := goblock.NewAdam(model.Weights(), 0.1)
		spoil(adam)
		assert.Error(t, adam.Step(p), i)
	}
	assert.Equal(t, before, model.Weights().StateDict())
}

func TestNilArgumentsAreErrors(t *testing.T) {
	model, p := newModel[float32](t, tinyGPT), newPass[float32](t, op.Options{})
	in := goblock.Input[float32]{Tokens: tensor.New[int64](2)}
	second := func(_ any, err error) error { return err }
	for i, err := range []error{
		model.ForwardInto(nil, in),
		second(model.Apply(nil, in)),
		second(model.GenerateOn(nil, in.Tokens, 1)),
		second(p.CrossEntropy(nil, nil, 0, op.IgnoreIndex)),
		goblock.NewAdam(model.Weights(), 0.1).Step(nil),
		goblock.NewAdam(goblock.Weights[float32]{}, 0.1).Step(p),
		second(goblock.Build(goblock.Weights[float32]{}, tinyGPT)),
		second(goblock.Build(goblock.Filled[float32](nil), tinyGPT)),
		second(goblock.Load[float32](tensorfile.Tensors{"weight": nil}, tinyGPT)),
		second(tensorfile.OpenFS(nil, "a")),
		second(pretrained.ReadFS(nil, "a")),
		second(pretrained.Load[float32](nil)),
	} {
		assert.Error(t, err, i)
	}
}
