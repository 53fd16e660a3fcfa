package suite_test

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/tensor"
)

func TestAHugeTokenDoesNotLoosenTheOthers(t *testing.T) {
	values := slices.Repeat([]float64{30}, 8*16)
	values[0] = 3000
	want := suite.Expected{Name: suite.Output, Value: tensor.Of(values, 1, 8, 16), OwnError: 1e-3}
	passes := func(offset int, diff float64) bool {
		got := slices.Clone(values)
		got[offset] += diff
		_, diff, threshold := want.Worst(got)
		return diff <= threshold
	}
	assert.True(t, passes(100, 1e-2))

	want.Tighten(suite.Float32, values)
	assert.False(t, passes(100, 1e-2))
	assert.True(t, passes(100, 3e-4), "ordinary tokens keep the tensor's relative precision")
	assert.True(t, passes(1, 1e-2), "the huge token keeps its threshold")
	assert.False(t, passes(1, 4e-2), "and no threshold grows")

	rough := slices.Clone(values)
	rough[50] += 5e-4
	want.Tighten(suite.Float32, rough)
	assert.True(t, passes(100, 1e-2), "a gap in one ordinary token counts for all")
}
