package suite_test

import (
	"math"
	"math/rand/v2"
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

func TestInHalfPrecisionNoFaultHidesInAMean(t *testing.T) {
	const tokens, width, own = 200, 64, 0.01
	random := rand.New(rand.NewPCG(1, 2))
	truth := tensor.New[float64](1, tokens, width)
	answer := func(errorAt func(token, feature int) float64) []float64 {
		got := slices.Clone(truth.Data)
		for i := range got {
			got[i] += own * errorAt(i/width, i%width) * float64(2*random.IntN(2)-1)
		}
		return got
	}
	rough := answer(func(int, int) float64 { return 1 })
	rough[0] = math.NaN() // the reference may overflow
	want := suite.InHalf(suite.Output, suite.BFloat16, truth, rough)
	for name, test := range map[string]struct {
		at     func(token, feature int) bool
		passes float64
	}{
		"all":     {func(int, int) bool { return true }, 3},
		"token":   {func(token, _ int) bool { return token == 7 }, 6},
		"feature": {func(_, feature int) bool { return feature == 7 }, 6},
		"element": {func(token, feature int) bool { return token == 7 && feature == 7 }, 16},
	} {
		for factor, passes := range map[float64]bool{0.95: true, 1.05: false, math.NaN(): false, math.Inf(1): false} {
			_, diff, threshold := want.Worst(answer(func(token, feature int) float64 {
				if test.at(token, feature) {
					return factor * test.passes
				}
				return 1
			}))
			assert.Equal(t, passes, diff <= threshold, "%s at %v of its limit", name, factor)
		}
	}
}
