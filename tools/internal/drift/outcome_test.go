package drift

import (
	"math"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/torchparity/torchparity/goblock/tensor"
)

func TestCompare(t *testing.T) {
	nan, inf := math.NaN(), math.Inf(1)
	for name, c := range map[string]struct {
		older, newer *outcome
		want         level
	}{
		"NaN and infinity in the same places": {result(nan, inf, 1), result(nan, inf, 1), same},
		"a change beside a shared NaN":        {result(nan, 1), result(nan, 2), behaviour},
		"rounding beside a shared infinity":   {result(inf, 1), result(inf, 1+testError), rounding},
		"NaN moves":                           {result(nan, 1), result(1, nan), behaviour},
		"infinity changes sign":               {result(inf), result(-inf), behaviour},
		"a number overflows":                  {result(1), result(inf), behaviour},
		"zero changes sign":                   {result(0), result(math.Copysign(0, -1)), rounding},
		"an error is reworded":                {raisedOutcome("a"), raisedOutcome("b"), same},
		"a further tensor":                    {result(1), &outcome{results: []value{measured("output", 1), measured("loss", 1)}}, behaviour},
		"a stage alone":                       {result(1), &outcome{results: result(1).results, stages: []value{measured("norm1", 5)}}, same},
	} {
		assert.Equal(t, c.want, compare(c.older, c.newer).level, name)
		assert.Equal(t, c.want, compare(c.newer, c.older).level, name+", reversed")
	}
}

func TestALargeOwnErrorCountsOnlyIfFloat64ConfirmsIt(t *testing.T) {
	const off, widening = 1e-4, 0x1p29
	version := func(output, wide, ownError float64) *outcome {
		o := result(output)
		o.results[0].ownError, o.results[0].wide, o.results[0].widening = ownError, tensor.Of([]float64{wide}, 1), widening
		return o
	}
	exact := version(1, 1, testError)
	assert.Equal(t, rounding, compare(exact, version(1+off, 1+off/widening, off)).level, "a formula that cancels in both dtypes")
	assert.Equal(t, behaviour, compare(exact, version(1+off, 1, off)).level, "wrong in float32 alone")
	assert.Equal(t, behaviour, compare(exact, version(1+off, 1+off, off)).level, "half precision inside both dtypes")
	assert.Equal(t, behaviour, compareTrials(version(1, 1, off), version(1+off, 1, off)).level, "noise")
}

func TestFaintCasesJoinTheCauseThatMostPointTo(t *testing.T) {
	staged := func(norm, linear, output float64) *outcome {
		o := result(output)
		o.stages = []value{measured("norm1", norm), measured("linear1", linear)}
		return o
	}
	const nearly = 1 + 20*testError
	before := []*outcome{staged(1, 1, 1), staged(1, 1, 1), staged(1, 1, 1), staged(1, 1, 1)}
	after := []*outcome{staged(2, 2, 2), staged(2, 2, 2), staged(nearly, 2, 2), staged(1+testError, 2, 2)}
	s := &bisection{subjects: make([]subject, len(before)), sought: behaviour, columns: make([]*column, 2), compared: map[[3]int]change{}}
	for i, outcomes := range [][]*outcome{before, after} {
		s.columns[i] = &column{outcomes: outcomes, staged: outcomes, noise: make([]level, len(outcomes))}
	}
	var stages [][]string
	for _, cause := range s.causes(s.spans()) {
		var ofCause []string
		for _, effect := range cause.effects {
			ofCause = append(ofCause, effect.stage)
		}
		stages = append(stages, ofCause)
	}
	assert.Equal(t, [][]string{{"norm1", "norm1", "norm1"}, {"linear1"}}, stages)
}
