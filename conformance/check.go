// Package conformance checks an implementation of Transformer blocks against PyTorch's recorded
// results. Check runs the cases, compares the answers and finds the first stage that diverges;
// Review goes on to name the cause. Both return a Report.
package conformance

import (
	"cmp"
	"context"
	"errors"

	"github.com/torchparity/torchparity/conformance/internal/catalogue"
	"github.com/torchparity/torchparity/conformance/internal/judge"
	"github.com/torchparity/torchparity/conformance/internal/ledger"
	"github.com/torchparity/torchparity/conformance/suite"
)

// Check runs the cases and judges each by its output, and by any gradients that it asks for.
// Stages that an answer holds only say where a failing case first diverges, since a correct block
// is free to, say, scale its queries early. An error means that the check could not run.
func Check(ctx context.Context, impl Implementation, cases []*suite.Case) (*Report, error) {
	return check(ctx, impl, cases, judge.Compare)
}

// CheckStages is Check for an implementation that claims PyTorch's stages too: a recorded stage
// that is missing or differs fails the case, even if the output is right.
func CheckStages(ctx context.Context, impl Implementation, cases []*suite.Case) (*Report, error) {
	return check(ctx, impl, cases, judge.CompareStages)
}

// Compare judges one answer, as Check does.
func Compare(c *suite.Case, answer Answer) CaseResult { return judge.Compare(c, answer) }

func check(ctx context.Context, impl Implementation, cases []*suite.Case, compare func(*suite.Case, Answer) CaseResult) (*Report, error) {
	if len(cases) == 0 {
		return nil, errors.New("there is no case to check")
	}
	if isOfModule(cases) {
		return nil, errors.New("these cases are those of a reference module, which only a review can judge")
	}
	answers, err := impl.Run(ctx, cases)
	if err = cmp.Or(err, ledger.CheckCount(answers, cases)); err != nil {
		return nil, err
	}
	report := &Report{}
	var entries []*ledger.Entry
	for i, c := range cases {
		e := &ledger.Entry{Case: c, Ending: Judged, Result: compare(c, answers[i])}
		if e.Result.Status == Skipped {
			e.Ending = Declined
		}
		report.Cases, entries = append(report.Cases, e.Result), append(entries, e)
	}
	report.Scope = scopeOf(entries, ledger.Account{Expected: catalogue.Label(entries)}, &Module{})
	report.Tally()
	return report, nil
}
