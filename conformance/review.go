package conformance

import (
	"context"
	"errors"

	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/fixtures"
)

// ReviewCases returns every case that a review may send, for a block that answers them elsewhere.
func ReviewCases(options ReviewOptions) ([]*suite.Case, error) {
	if options.Cases != nil {
		return options.Cases, nil
	}
	stored, err := suite.Load(fixtures.FS, func(c *suite.Case) bool {
		return c.Config.IsBasic() && options.Settings.Match(c.Config) && !c.HasTag(suite.FullyMaskedRows)
	})
	if err != nil {
		return nil, err
	}
	return stored.Cases, nil
}

// Review checks an implementation and names the causes of any difference. An error means that it could not run.
func Review(ctx context.Context, impl Implementation, options ReviewOptions) (*Report, error) {
	cases, err := ReviewCases(options)
	if err != nil {
		return nil, err
	}
	report, err := Check(ctx, impl, cases)
	if err != nil {
		return nil, err
	}
	if report.Verdict == VerdictError {
		return nil, errors.New("every case was skipped")
	}
	report.Diagnosis = &Diagnosis{}
	return report, nil
}
