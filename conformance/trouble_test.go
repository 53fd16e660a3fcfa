package conformance_test

import (
	"context"
	"errors"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/internal/probe"
	"github.com/torchparity/torchparity/conformance/suite"
)

// sized keeps the widths small, and leaves the lengths and the batch free.
const sized = narrow + ",d_model=8,nhead=2,dim_feedforward=8,dtype=float32"

var errStopped = errors.New("it stopped")

// troubled is a correct block but for the cases that it gets wrong, stops on, or fails after.
type troubled struct {
	isWrong, stopsOn, abortsAfter func(*suite.Case) bool
	stops                         int
}

func (b *troubled) Run(ctx context.Context, cases []*suite.Case) ([]conformance.Answer, error) {
	holds := func(is func(*suite.Case) bool) func(*suite.Case) bool {
		return func(c *suite.Case) bool { return is != nil && is(c) }
	}
	var stop error
	if at := slices.IndexFunc(cases, holds(b.stopsOn)); at >= 0 {
		cases, stop, b.stops = cases[:at], errStopped, b.stops+1
	} else if slices.ContainsFunc(cases, holds(b.abortsAfter)) {
		stop = errStopped
	}
	answers, err := (&imitator{after: func(c *suite.Case, answer *conformance.Answer) {
		if holds(b.isWrong)(c) {
			answer.Tensors[suite.Output].Data[0]++
		}
	}}).Run(ctx, cases)
	return answers, errors.Join(err, stop)
}

func longerThan(length int) func(*suite.Case) bool {
	return func(c *suite.Case) bool { return probe.SizeOf(c).Length > length }
}

func endings(report *conformance.Report) map[conformance.Ending]int {
	counts := map[conformance.Ending]int{}
	for _, c := range report.Cases {
		counts[c.Ending]++
	}
	return counts
}

func TestTroubleNeverHidesAWrongAnswer(t *testing.T) {
	largeBatch := func(c *suite.Case) bool { return probe.SizeOf(c).Batch > 30 }
	masked := func(c *suite.Case) bool { return c.Inputs["src_key_padding_mask"] != nil }
	for name, block := range map[string]*troubled{
		"it aborts after its last answer":  {isWrong: longerThan(200), abortsAfter: longerThan(200)},
		"it stops on a longer case":        {isWrong: longerThan(200), stopsOn: longerThan(2000)},
		"it stops on an earlier extreme":   {isWrong: longerThan(200), stopsOn: largeBatch},
		"it stops on a later ordinary one": {isWrong: longerThan(0), stopsOn: masked},
	} {
		t.Run(name, func(t *testing.T) {
			report := review(t, block, sized)
			assert.Equal(t, conformance.VerdictFail, report.Verdict)
			assert.NotContains(t, endings(report), conformance.Ending(""))
		})
	}
}

func TestRightAnswersAndThenTroubleGiveNoVerdict(t *testing.T) {
	masked := func(c *suite.Case) bool { return c.Inputs["src_key_padding_mask"] != nil }
	for _, block := range []*troubled{{abortsAfter: longerThan(200)}, {stopsOn: masked}} {
		_, err := conformance.Review(t.Context(), block, options(t, sized))
		assert.ErrorIs(t, err, errStopped)
	}
}

func TestAStopOnAnExtremeCaseIsALimit(t *testing.T) {
	report := review(t, &troubled{stopsOn: longerThan(600)}, sized)
	require.Equal(t, conformance.VerdictPass, report.Verdict)
	assert.Positive(t, endings(report)[conformance.Limited])
	assert.Less(t, report.Scope.MaxLength, 600)
	assert.Greater(t, report.Scope.MaxLength, 200)
	assert.Contains(t, report.Scope.Limits[0], "lengths above")
	assert.NotEmpty(t, report.Environment.Torch)
}

func TestABlockThatStopsOnEveryExtremeIsNotAskedForEver(t *testing.T) {
	block := &troubled{stopsOn: func(c *suite.Case) bool { return c.HasTag(suite.Extreme) }}
	report := review(t, block, sized)
	assert.Equal(t, conformance.VerdictPass, report.Verdict)
	assert.NotEmpty(t, report.Scope.Limits)
	assert.LessOrEqual(t, block.stops, 6)
	assert.Greater(t, endings(report)[conformance.Limited], 6)
}
