package tolerance

import (
	"math"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/goblock/tensor"
	"github.com/torchparity/torchparity/goblock/tensorfile"
)

func TestOwnError(t *testing.T) {
	for _, tc := range []struct {
		name   string
		dtype  string
		values []float64
		gaps   []float64
		want   float64
	}{
		{"is the gap", "float32", []float64{1}, []float64{1e-6}, 1e-6},
		{"is at least an ulp of the largest value", "float32", []float64{0.1, -3}, []float64{0}, 0x1p-22},
		{"an ulp doubles at a power of two", "float32", []float64{4}, []float64{0}, 0x1p-21},
		{"a lucky gap rises to the mean of those nearby", "float32", []float64{1}, []float64{0, 0x1p-10, 0x3p-10}, 0x2p-10},
		{"small gaps nearby lower nothing", "float32", []float64{1}, []float64{1e-3, 0, 0}, 1e-3},
		{"float64 has 29 more bits", "float64", []float64{1}, []float64{0}, 0x1p-52},
		{"values that are not finite widen nothing", "float32", []float64{1, math.Inf(1), math.NaN()}, []float64{0}, 0x1p-23},
		{"zeros must stay zeros", "float32", []float64{0}, []float64{0}, 0x1p-126},
	} {
		assert.Equal(t, tc.want, OwnError(tc.dtype, tc.values, tc.gaps[0], tc.gaps[1:]...), tc.name)
	}
}

func TestMarginIsAtMost32(t *testing.T) {
	assert.LessOrEqual(t, Threshold(1), 32.0)
}

func TestGapSkipsWhatIsNotFinite(t *testing.T) {
	assert.Equal(t, 0.5, Gap([]float64{math.NaN(), 1, math.Inf(1), 2}, []float64{0, 1.5, 0, 2.25}))
}

func TestPrecisionsAreThoseOfTheMachine(t *testing.T) {
	assert.Equal(t, float64(math.Nextafter32(1, 2)-1)/2, Of(Float32).Roundoff)
	assert.Equal(t, (math.Nextafter(1, 2)-1)/2, Of(Float64).Roundoff)
	assert.Equal(t, 1/Of(Float64).Rule(1), Of(Float64).FinerThan(Float32))
	assert.Equal(t, []string{Float64, Float32, Float16, BFloat16}, FinestFirst())
	assert.Equal(t, []string{Float32, Float64}, Names(), "no half precision is sent unasked")
}

func TestRoundingIsThatOfTheFiles(t *testing.T) {
	values := []float32{0, 257, 259, 2049, 2051, 65504, 3e-8, 2e-8, 1e-5, float32(math.Inf(-1))}
	for i := range 1000 {
		values = append(values, float32(math.Sin(float64(i))*math.Pow(1.02, float64(500-i))))
	}
	for _, dtype := range []string{BFloat16, Float16} {
		p := Of(dtype)
		stored, err := tensorfile.Values[float64](tensorfile.From(tensor.Of(values, len(values))).As(tensorfile.DType(dtype)))
		require.NoError(t, err)
		for i, value := range values {
			require.Equal(t, stored.Data[i], p.Round(float64(value)), "%v in %s", value, dtype)
		}
	}
}

func TestHalfLike(t *testing.T) {
	for gap, want := range map[float64]string{3e-5: "", 3e-4: Float16, 4e-3: Float16, 3e-2: BFloat16, 1: "", math.Inf(1): ""} {
		assert.Equal(t, want, HalfLike(gap, 5e-7), gap)
	}
}
