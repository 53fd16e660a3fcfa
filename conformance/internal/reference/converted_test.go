package reference

import (
	"math"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/torchparity/torchparity/conformance/internal/judge"
	"github.com/torchparity/torchparity/conformance/internal/ledger"
	"github.com/torchparity/torchparity/conformance/internal/tolerance"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/tensor"
)

func TestAStepIsHeldToTheRoundingThatAFileStates(t *testing.T) {
	const f16, q8, q4, q2 = 9e-5, 2.3e-3, 0.034, 0.088
	for _, test := range []struct {
		format, err float64
		part, want  string
	}{
		{f16, 0.02, "products", tolerance.Wrong},
		{q8, 0.02, "products", tolerance.EightBits},
		{q8, 0.1, "products", tolerance.Wrong},
		{q4, 0.1, "products", tolerance.FourBits},
		{q4, 0.02, "attention", tolerance.Wrong},
		{q4, 0.3, "products", tolerance.Wrong},
		{q2, 0.3, "products", tolerance.FourBits},
	} {
		step := Followed{Part: test.part, Left: test.err, Own: map[string]float64{tolerance.Float16: 3e-4, tolerance.EightBits: 0.01, tolerance.FourBits: 0.1}}
		f := &following{steps: map[string][]Followed{"case": {step}}}
		f.holdTo([]StoredTensor{{Own: test.format}})
		assert.Equal(t, test.want, f.steps["case"][0].Precision, "%+v", test)
	}
}

func TestOnlyAWholeKindOfTensorCanHaveBeenRewritten(t *testing.T) {
	stored := func(name string, usual, worst float64) StoredTensor {
		return StoredTensor{Name: name, Own: 0.002, Expected: &Likeness{Usual: usual, Worst: worst}}
	}
	for name, test := range map[string]struct {
		tensors []StoredTensor
		accused int
	}{
		"all reordered":        {[]StoredTensor{stored("blk.0.qkv", 0.5, 0.9), stored("blk.1.qkv", 0.5, 0.9)}, 0},
		"all partly reordered": {[]StoredTensor{stored("blk.0.qkv", 0.002, 0.9), stored("blk.1.qkv", 0.002, 0.9)}, 0},
		"one reordered":        {[]StoredTensor{stored("blk.0.qkv", 0.5, 0.9), stored("blk.1.qkv", 0.002, 0.003)}, 1},
		"all fine-tuned":       {[]StoredTensor{stored("blk.0.qkv", 0.01, 0.03), stored("blk.1.qkv", 0.01, 0.03)}, 2},
		"a damaged table":      {[]StoredTensor{stored("token_embd", 0.002, 0.9)}, 1},
	} {
		f := &following{against: &against{}}
		f.reportTensors(test.tensors)
		assert.Len(t, f.account.Findings, test.accused, name)
		assert.Equal(t, test.accused == 0, len(f.account.Untried) == 1, name)
	}
}

func TestPredictions(t *testing.T) {
	// The reference says (3/4, 1/4) twice. The file agrees up to a shift, and then says (1/4, 3/4).
	three := math.Log(3)
	c := &suite.Case{Expected: []suite.Expected{{Value: tensor.Of([]float64{three, 0, three, 0}, 1, 2, 2)}}}
	answer := judge.Answer{Tensors: map[string]tensor.Tensor[float64]{suite.Output: tensor.Of([]float64{three + 5, 5, 0, three}, 1, 2, 2)}}
	got := predictionsOf([]*trial{{Entry: &ledger.Entry{Case: c, Answer: answer}}})
	assert.InDelta(t, three/4, float64(got.KLDivergence), 1e-12)
	assert.InDelta(t, 0.5, got.SameTopToken, 0)
}
