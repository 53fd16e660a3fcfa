package kernel

import (
	"math"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/torchparity/torchparity/goblock/tensor"
)

// exactGELU is x·Φ(x) with the rounding of x/√2 made good, which math.Erfc would amplify in the tail.
func exactGELU(x float64) float64 {
	const root, rootRest = 0.7071067811865476, -4.833646656726457e-17 // of 1/√2
	z := -x * root
	lost := math.FMA(-x, root, -z) - x*rootRest
	return x * (math.Erfc(z)/2 - lost*math.Exp(-z*z)/math.SqrtPi)
}

func TestSpecialFunctionsAreWithinAFewUlps(t *testing.T) {
	checkAccuracy[float32](t, 86, 12.5)
	checkAccuracy[float64](t, 700, 37)
}

// The limits are where results stop being normal numbers.
func checkAccuracy[T tensor.Float](t *testing.T, expLimit, geluLimit float64) {
	for _, set := range Sets[T]() {
		if set.peak == nil && sizeOf[T]() == 8 { // these are package math's own
			continue
		}
		for _, f := range []struct {
			name            string
			kernel          Map[T]
			exact           func(float64) float64
			low, high, ulps float64
		}{
			{"exp", set.ExpLess, math.Exp, -expLimit, 0, 2},
			{"gelu", set.GELU, exactGELU, -geluLimit, geluLimit, 8},
			{"silu", set.SiLU, func(x float64) float64 { return x * logistic(x) }, -expLimit, expLimit, 4},
		} {
			random, x, y := rand.New(rand.NewPCG(1, 2)), make([]T, 200_000), make([]T, 200_000)
			for i := range x { // at every scale
				x[i] = T(math.Ldexp(f.low+(f.high-f.low)*random.Float64(), -random.IntN(1+i%24)))
			}
			f.kernel(1, len(x), Repeated(y), Repeated(x), Matrix[T]{}, Matrix[T]{}, 0)
			worst := 0.0
			for i := range x {
				want := f.exact(float64(x[i]))
				worst = max(worst, math.Abs(float64(y[i])-want)/math.Ldexp(epsilon[T](), math.Ilogb(want)))
			}
			t.Logf("%s %T %s: %.1f ulps", set.Name, x[0], f.name, worst)
			assert.LessOrEqual(t, worst, f.ulps, "%s %T %s", set.Name, x[0], f.name)
		}
	}
}

func TestExtremes(t *testing.T) {
	checkExtremes[float32](t)
	checkExtremes[float64](t)
}

func checkExtremes[T tensor.Float](t *testing.T) {
	for _, set := range Sets[T]() {
		got := make([]T, 4)
		set.Exp(got, []T{0, -1000, lowest[T](), T(math.Inf(-1))}, 0)
		assert.Equal(t, []T{1, 0, 0, 0}, got, set.Name)
		for _, f := range []Map[T]{set.ReLU, set.GELU, set.GELUTanh, set.SiLU} {
			f(1, 4, Repeated(got), Repeated([]T{0, -1e30, 1e30, 1e3}), Matrix[T]{}, Matrix[T]{}, 0)
			assert.Equal(t, []T{0, 0, 1e30, 1e3}, got, set.Name)
		}
	}
}
