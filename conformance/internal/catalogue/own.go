package catalogue

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/torchparity/torchparity/conformance/internal/judge"
	"github.com/torchparity/torchparity/conformance/internal/ledger"
	"github.com/torchparity/torchparity/conformance/internal/list"
	"github.com/torchparity/torchparity/conformance/suite"
)

// This file is for a block that loads its own weights, whether or not the review was told so.

// keepToOwnWeights readies a review with OwnWeights, before its cases are chosen.
func (r *review) keepToOwnWeights() error {
	switch {
	case !r.OwnWeights && len(r.Exported) > 0 && r.Exported[0].Weights == nil:
		return errors.New("the cases were exported for a block with its own weights, so they must be judged as such too")
	case !r.OwnWeights:
		return nil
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

// examineUntold reviews again, for a block that turned out to ignore the weights that it was sent. Its answers to the
// recorded cases stand. It is still sent weights, and nothing that an adapter may not know.
func (r *review) examineUntold(ctx context.Context) (account ledger.Account, err error) {
	recorded := list.Drop(r.cases, func(c *suite.Case) bool { return len(c.Expected) == 0 })
	isLayer := func(c *suite.Case) bool { return c.LayerPath() != "" }
	answered := func(c *suite.Case) bool { return r.entries[c].Answer.Skip == "" }

	// A block that was not told which layer a case is can be right in one layer by luck, but not in two.
	right := map[string]bool{}
	for _, c := range recorded {
		if isLayer(c) && judge.Compare(c, r.entries[c].Answer).Status == judge.Passed {
			right[c.WeightsPrefix] = true
		}
	}
	note := "Two sets of weights got one answer, so the block has its own. It was judged as holding the fixtures' weights, and only its inputs were varied."
	if len(right) < 2 && slices.ContainsFunc(recorded, func(c *suite.Case) bool { return isLayer(c) && answered(c) }) {
		note += " Its answers to single layers were left out: a case says which layer it is only in a review that was asked for own weights."
		for i, c := range recorded {
			if isLayer(c) {
				recorded[i] = new(*c)
				r.entries[recorded[i]] = &ledger.Entry{Answer: judge.Answer{Skip: "the block has its own weights, and was not told which layer this is"}}
			}
		}
	}
	if !slices.ContainsFunc(recorded, answered) {
		return account, errors.New("two sets of weights got one answer, so the block has its own, and it answered no whole model; " +
			"ask for a review with own weights, in which a layer's case says which layer it is")
	}

	request := r.Request
	request.Cases, request.OwnWeights, request.Exported = recorded, true, nil
	again, err := newReview(request, true)
	if err != nil {
		return account, err
	}
	again.inquiry.Closed, r.book.Block = r.inquiry.Closed, remembering{r.book.Block, r.entries}
	account, err = again.Examine(ctx, r.book)
	account.Notes = append(account.Notes, note)
	return account, err
}

// remembering is an implementation that is not asked again for the cases that it has answered.
type remembering struct {
	judge.Implementation
	entries map[*suite.Case]*ledger.Entry
}

func (m remembering) Run(ctx context.Context, cases []*suite.Case) ([]judge.Answer, error) {
	answers := make([]judge.Answer, len(cases))
	for i, c := range cases {
		if m.entries[c] == nil {
			return m.Implementation.Run(ctx, cases)
		}
		answers[i] = m.entries[c].Answer
	}
	return answers, nil
}

// ignoredWeights is the finding for a block that has its own weights, in a review that does not.
func ignoredWeights(f judge.Finding) judge.Finding {
	f.Summary = "the block ignores the weights that it is sent: two sets of them get one answer"
	f.Fix = "Load the weights of each case. If the block loads a checkpoint by itself, review it with own weights, against fixtures of that checkpoint or against the model."
	return f
}
