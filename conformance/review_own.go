package conformance

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/torchparity/torchparity/conformance/suite"
)

// This file is for a block that loads its own weights, whether or not the review was told so.

var errClassHasOwnWeights = errors.New("a class is given the review's weights, so it cannot keep its own")

// keepToOwnWeights readies a review with OwnWeights, before its cases are chosen.
func (r *review) keepToOwnWeights() error {
	switch {
	case !r.OwnWeights && len(r.Exported) > 0 && r.Exported[0].Weights == nil:
		return errors.New("the cases were exported for a block with its own weights, so they must be judged as such too")
	case !r.OwnWeights:
		return nil
	case r.Module != nil:
		return errClassHasOwnWeights
	case r.Cases == nil:
		return errors.New("a block with its own weights needs a reference that has them too: fixtures that were recorded from its checkpoint, or that model itself")
	}
	r.inquiry.OwnWeights, r.inquiry.Untold = true, r.untold

	// An exported probe has no weights file, and the spec needs the weights.
	r.Exported = slices.Clone(r.Exported)
	for i, exported := range r.Exported {
		if exported.Weights != nil {
			return fmt.Errorf("%s was exported with weights, so it is no case for a block that has its own", exported.ID())
		}
		for _, c := range r.Cases {
			if c.WeightsPrefix == exported.WeightsPrefix && c.Config.DType == exported.Config.DType {
				r.Exported[i] = new(*exported)
				r.Exported[i].Weights = c.Weights
			}
		}
	}
	return nil
}

// asSent returns the cases as the block gets them.
func (r *review) asSent(cases []*suite.Case) []*suite.Case {
	return asSent(cases, r.OwnWeights && !r.untold)
}

func asSent(cases []*suite.Case, hasOwnWeights bool) []*suite.Case {
	if !hasOwnWeights {
		return cases
	}
	sent := make([]*suite.Case, len(cases))
	for i, c := range cases {
		sent[i] = new(*c)
		sent[i].Weights = nil
	}
	return sent
}

// reviewUntold reviews again, for a block that turned out to ignore the weights that it was sent. Its answers to the
// recorded cases stand. It is still sent weights, and nothing that an adapter may not know.
func (r *review) reviewUntold(ctx context.Context, impl Implementation) (*Report, error) {
	recorded := slices.DeleteFunc(slices.Clone(r.cases), func(c *suite.Case) bool { return len(c.Expected) == 0 })
	isLayer := func(c *suite.Case) bool { return c.LayerPath() != "" }
	answered := func(c *suite.Case) bool { return r.answers[c].Skip == "" }

	// A block that was not told which layer a case is can be right in one layer by luck, but not in two.
	right := map[string]bool{}
	for _, c := range recorded {
		if isLayer(c) && Compare(c, r.answers[c]).Status == Passed {
			right[c.WeightsPrefix] = true
		}
	}
	note := "Two sets of weights got one answer, so the block has its own. It was judged as holding the fixtures' weights, and only its inputs were varied."
	if len(right) < 2 && slices.ContainsFunc(recorded, func(c *suite.Case) bool { return isLayer(c) && answered(c) }) {
		note += " Its answers to single layers were left out: a case says which layer it is only in a review that was asked for own weights."
		for i, c := range recorded {
			if isLayer(c) {
				recorded[i] = new(*c)
				r.answers[recorded[i]] = Answer{Skip: "the block has its own weights, and was not told which layer this is"}
			}
		}
	}
	if !slices.ContainsFunc(recorded, answered) {
		return nil, errors.New("two sets of weights got one answer, so the block has its own, and it answered no whole model; " +
			"ask for a review with own weights, in which a layer's case says which layer it is")
	}

	options := r.ReviewOptions
	options.Cases, options.OwnWeights, options.Exported, options.untold = recorded, true, nil, true
	again, err := newReview(options)
	if err != nil {
		return nil, err
	}
	again.inquiry.Closed = r.inquiry.Closed
	if err := again.inquire(ctx, remembering{impl, r.answers}); err != nil {
		return nil, err
	}
	report, err := again.report()
	if err == nil {
		report.Notes = append(report.Notes, note)
	}
	return report, err
}

// remembering is an implementation that is not asked again for the cases that it has answered.
type remembering struct {
	Implementation
	answers map[*suite.Case]Answer
}

func (m remembering) Run(ctx context.Context, cases []*suite.Case) ([]Answer, error) {
	answers := make([]Answer, len(cases))
	for i, c := range cases {
		var known bool
		if answers[i], known = m.answers[c]; !known {
			return m.Implementation.Run(ctx, cases)
		}
	}
	return answers, nil
}

// ignoredWeights is the finding for a block that has its own weights, in a review that does not.
func ignoredWeights(f Finding) Finding {
	f.Summary = "the block ignores the weights that it is sent: two sets of them get one answer"
	f.Fix = "Load the weights of each case. If the block loads a checkpoint by itself, review it with own weights, against fixtures of that checkpoint or against the model."
	return f
}
