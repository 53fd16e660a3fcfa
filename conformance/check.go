package conformance

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/torchparity/torchparity/conformance/suite"
)

// Check runs the cases and judges each by its output, and by any gradients that it asks for.
// Stages that an answer holds only say where a failing case first diverges, since a correct block
// is free to, say, scale its queries early. An error means that the check could not run.
func Check(ctx context.Context, impl Implementation, cases []*suite.Case) (*Report, error) {
	return check(ctx, impl, cases, false)
}

// CheckStages is Check for an implementation that claims PyTorch's stages too: a recorded stage
// that is missing or differs fails the case, even if the output is right.
func CheckStages(ctx context.Context, impl Implementation, cases []*suite.Case) (*Report, error) {
	return check(ctx, impl, cases, true)
}

func check(ctx context.Context, impl Implementation, cases []*suite.Case, stagesCount bool) (*Report, error) {
	if len(cases) == 0 {
		return nil, errors.New("there is no case to check")
	}
	if isOfModule(cases) {
		return nil, errors.New("these cases are those of a reference module, which only a review can judge")
	}
	answers, err := ask(ctx, impl, cases)
	if err != nil {
		return nil, err
	}
	report := &Report{Cases: make([]CaseResult, len(cases))}
	var judged []*suite.Case
	for i, c := range cases {
		if report.Cases[i] = compare(c, answers[i], stagesCount); report.Cases[i].Status != Skipped {
			judged = append(judged, c)
		}
	}
	report.Scope = scopeOf(judged, cases)
	report.Tally()
	return report, nil
}

// errMiscounted is never taken for one of the block's limits.
var errMiscounted = errors.New("the implementation must give one answer to each case")

func ask(ctx context.Context, impl Implementation, cases []*suite.Case) ([]Answer, error) {
	answers, err := impl.Run(ctx, cases)
	if err == nil && len(answers) != len(cases) {
		return nil, fmt.Errorf("%w, and gave %d answers to %d cases", errMiscounted, len(answers), len(cases))
	}
	return answers, err
}

// askPastLimits is ask for cases that may be too much for the block. Running out of time or memory is then its answer.
func askPastLimits(ctx context.Context, impl Implementation, cases []*suite.Case) ([]Answer, error) {
	answers, err := ask(ctx, impl, cases)
	if err != nil && ctx.Err() == nil && !errors.Is(err, errMiscounted) {
		return slices.Repeat([]Answer{{Err: err}}, len(cases)), nil
	}
	return answers, err
}
