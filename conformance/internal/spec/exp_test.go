package spec

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestExponentiateAgreesWithTheStandardLibrary(t *testing.T) {
	random, xs := rand.New(rand.NewPCG(1, 2)), []float64{0, -1e-300, -700, -745, -750, -1e9, Hidden}
	for range 100_000 {
		xs = append(xs, -math.Exp(random.Float64()*20-13))
	}
	got := slices.Clone(xs)
	exponentiate(got)
	for i, x := range xs {
		want := math.Exp(x)
		require.LessOrEqual(t, math.Abs(got[i]-want), 3*(math.Nextafter(want, 2)-want), "exp(%g)", x)
	}

	notANumber := []float64{math.NaN()}
	exponentiate(notANumber)
	require.True(t, math.IsNaN(notANumber[0]))
}
