package op_test

import (
	"math"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/goblock/op"
)

func TestCrossEntropyAtTheEdges(t *testing.T) {
	p, err := op.NewPass[float64](op.Options{})
	require.NoError(t, err)
	logits := p.Input("", op.Layout{Batch: 1, Length: 1}, []float64{1e4, 1e4, math.Inf(-1)})

	loss, err := p.CrossEntropy(logits, []int64{1}, 0, op.IgnoreIndex)
	require.NoError(t, err)
	assert.InDelta(t, math.Ln2, loss.Data[0], 1e-15)
	loss, err = p.CrossEntropy(logits, []int64{op.IgnoreIndex}, 0, op.IgnoreIndex)
	require.NoError(t, err)
	assert.True(t, math.IsNaN(loss.Data[0]), "the mean of nothing")

	_, err = p.CrossEntropy(logits, []int64{3}, 0, op.IgnoreIndex)
	assert.ErrorContains(t, err, "target 0 is 3, and there are 3 classes")
	_, err = p.CrossEntropy(logits, []int64{0, 0}, 0, op.IgnoreIndex)
	assert.ErrorContains(t, err, "2 targets for 1 tokens")
	_, err = p.CrossEntropy(logits, []int64{0}, 1.5, op.IgnoreIndex)
	assert.ErrorContains(t, err, "label smoothing is 1.5")
}
