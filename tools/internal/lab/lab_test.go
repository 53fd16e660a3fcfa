package lab

import (
	"bytes"
	"context"
	"encoding/xml"
	"flag"
	"image/png"
	"math"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gonum.org/v1/gonum/floats"

	"github.com/torchparity/torchparity/goblock"
	"github.com/torchparity/torchparity/goblock/op"
	"github.com/torchparity/torchparity/goblock/tensor"
	"github.com/torchparity/torchparity/tools/testenv"
)

var deep = flag.Bool("deep", false, "train the 24-layer stacks of lab prepost, which takes minutes")

func noProgress(int64) {}

func TestShapesAreThoseOfTheRealModel(t *testing.T) {
	const sizes = ",batch=2,seq=3,d_model=16,nhead=4,dim_feedforward=16"
	x, ids := tensor.New[float32], tensor.New[int64](2, 3)
	for set, in := range map[string]goblock.Input[float32]{
		"layer=encoder": {Src: x(2, 3, 16)},
		"layer=decoder,batch_first=false,memory_seq=4,num_kv_heads=1,head_dim=2": {Tgt: x(3, 2, 16), Memory: x(4, 2, 16)},
		"layer=transformer,memory_seq=6,activation=swiglu":                       {Src: x(2, 6, 16), Tgt: x(2, 3, 16)},
		"layer=gpt,vocab_size=50,num_experts=3,rope=halves":                      {Tokens: ids},
		"layer=bert,vocab_size=5":                                                {Tokens: ids},
	} {
		shapes, err := NewShapes(set + sizes)
		require.NoError(t, err)
		model, err := goblock.New[float32](shapes.Config.Short(), 1)
		require.NoError(t, err)
		traced, err := model.Trace(in, nil)
		require.NoError(t, err)
		for i, got := range shapes.Stages[len(shapes.Stages)-len(traced):] {
			assert.Equal(t, traced[i].Name, got.Name, set)
			assert.Equal(t, traced[i].Shape, got.Shape, "%s: %s", set, got.Name)
		}
	}
}

func TestShapesOfAModelTooLargeToRun(t *testing.T) {
	shapes, err := NewShapes("d_model=65536,nhead=64,seq=1000000,num_layers=96")
	require.NoError(t, err)
	var text strings.Builder
	shapes.Print(&text)
	assert.Regexp(t, `layers.0.self_attn.weights +\[2, 64, 1000000, 1000000\] +batch, nhead, seq, seq`, text.String())
}

func TestGradientsShowTheKnownPattern(t *testing.T) {
	g, err := NewGradients("")
	require.NoError(t, err)
	var done atomic.Int64
	result, err := g.Run(t.Context(), func(n int64) { done.Add(n) })
	require.NoError(t, err)
	assert.EqualValues(t, g.Work(), done.Load())

	atInput := func(std float64, name string) Range {
		return result.Flows[slices.IndexFunc(result.Flows, func(f Flow) bool { return f.Std == std && f.Name == name })].Norms[0]
	}
	between := func(low, value, high float64) {
		assert.True(t, low < value && value < high, "%g < %g < %g", low, value, high)
	}
	between(7, atInput(0.1, "both").Median, 9)
	between(6, atInput(0.25, "both").Median, 14)
	between(1e12, atInput(0.25, "residual alone").Median, 1e14)
	// Only its order is known, and seeds spread over three of them.
	vanished := atInput(0.1, "neither")
	between(vanished.Min, 1e-53, vanished.Max)
	assert.Less(t, vanished.Max, 1e-45, "below every float32")
}

// With nothing taken away, the hand-made stack must be goblock's own, which is held to PyTorch's autograd.
func TestTheUnablatedStackIsTheProductionOne(t *testing.T) {
	g, err := NewGradients("num_layers=3,batch=2")
	require.NoError(t, err)
	p, err := op.NewPass[float64](op.Options{})
	require.NoError(t, err)
	p.Record = true
	w, input, direction := g.draw(0.3, 0)
	norms, err := g.measure(p, ablations[0], w, input, direction)
	require.NoError(t, err)

	state, config := w.StateDict(), g.stack()
	config.NoBias, config.NormFirst, config.FinalNorm = true, true, true
	model, err := goblock.Build(goblock.Filled(func(p goblock.Parameter) []float64 { return state[p.Name].Data }), config)
	require.NoError(t, err)
	y, err := model.Apply(p, goblock.Input[float64]{Src: tensor.Of(input, g.Batch, g.Seq, g.DModel)})
	require.NoError(t, err)
	p.Backward(y, direction)
	assert.InEpsilon(t, floats.Norm(p.InputGradient("src").Data, 2), norms[0], 1e-12)
}

const shallow = "num_layers=1,d_model=32,dim_feedforward=32,seq=4,batch=16,steps=120,warmup=40,seeds=2,lr=0.01"

func prePost(t *testing.T, set string) *PrePostResult {
	t.Helper()
	e, err := NewPrePost(set)
	require.NoError(t, err)
	result, err := e.Run(t.Context(), noProgress)
	require.NoError(t, err)
	return result
}

func TestEveryArmLearnsToSortAtLowDepth(t *testing.T) {
	result := prePost(t, shallow)
	require.Len(t, result.Runs, 8)
	finals := map[float64]bool{}
	for _, run := range result.Runs {
		assert.Less(t, run.FinalLoss, math.Log(10)/2, run.Arm)
		finals[run.FinalLoss] = true
	}
	assert.Len(t, finals, 8, "each arm and seed is a run of its own")
	assert.Equal(t, result, prePost(t, shallow), "and repeats exactly")
}

func TestDeepPostNormNeedsWarmup(t *testing.T) {
	if !*deep {
		t.Skip("pass -deep")
	}
	for _, s := range prePost(t, "").Summary {
		if s.Arm == (Arm{}) {
			assert.InDelta(t, math.Log(10), s.FinalLoss.Min, 0.02)
		} else {
			assert.Less(t, s.FinalLoss.Median, 1.0, s.Arm)
		}
	}
}

func TestThePyTorchTwinDoesTheSameRun(t *testing.T) {
	e, err := NewPrePost("num_layers=2,steps=8")
	require.NoError(t, err)
	race, err := e.Race(t.Context(), testenv.Python(t), noProgress)
	require.NoError(t, err)
	assert.True(t, race.Agree)
	assert.InEpsilon(t, race.Results[1].FinalLoss, race.Results[0].FinalLoss, 1e-3)
}

func TestFiguresSurviveOverflowAndUnderflow(t *testing.T) {
	figures := []Figure{prePost(t, "num_layers=1,steps=1,seeds=1").Figure(), prePost(t, "num_layers=1,steps=5,seeds=1,lr=1e30").Figure()}
	for _, set := range []string{"num_layers=1,seeds=2", "std=1e30,seeds=1", "std=1e-30,seeds=1"} {
		g, err := NewGradients(set)
		require.NoError(t, err)
		result, err := g.Run(t.Context(), noProgress)
		require.NoError(t, err)
		figures = append(figures, result.Figure())
	}
	for _, figure := range figures {
		svg, err := figure.Draw("svg")
		require.NoError(t, err)
		require.NoError(t, xml.Unmarshal(svg, new(struct{})))
		assert.NotContains(t, string(svg), "NaN")
	}
	picture, err := figures[0].Draw("png")
	require.NoError(t, err)
	_, err = png.Decode(bytes.NewReader(picture))
	assert.NoError(t, err)
}

func TestADivergedSeedIsNotHidden(t *testing.T) {
	assert.Equal(t, Range{2.5, 1, 9}, rangeOf([]float64{9, 1, 3, 2}))
	assert.True(t, math.IsNaN(rangeOf([]float64{1, math.NaN(), 2}).Median))
}

func TestBadSettings(t *testing.T) {
	for set, problem := range map[string]string{
		"norm_first=true": `no key "norm_first"`,
		"seeds=0":         "seeds is 0",
		"steps=many":      "steps",
		"lr=0":            "must be above 0",
		"nhead=5":         "5 heads",
		"batch=60000":     "the limit is",
	} {
		_, err := NewPrePost(set)
		assert.ErrorContains(t, err, problem, set)
	}
}

func TestARunCanBeCancelled(t *testing.T) {
	e, err := NewPrePost("")
	require.NoError(t, err)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	_, err = e.Run(ctx, func(int64) { cancel() })
	assert.ErrorIs(t, err, context.Canceled)
}
