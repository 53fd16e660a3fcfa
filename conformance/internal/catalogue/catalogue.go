// Package catalogue is the engine that reviews a block against the spec and PyTorch's fixtures. It names faults from
// the catalogue, and needs no Python.
package catalogue

import (
	"context"
	"fmt"
	"maps"

	"github.com/torchparity/torchparity/conformance/internal/diagnose"
	"github.com/torchparity/torchparity/conformance/internal/fault"
	"github.com/torchparity/torchparity/conformance/internal/judge"
	"github.com/torchparity/torchparity/conformance/internal/ledger"
	"github.com/torchparity/torchparity/conformance/internal/list"
	"github.com/torchparity/torchparity/conformance/suite"
)

// review is one review of one block.
type review struct {
	ledger.Request
	cases       []*suite.Case
	reference   string
	environment suite.Environment
	inquiry     *diagnose.Inquiry
	untold      bool // the block has its own weights, though the caller did not say so

	book    *ledger.Ledger
	entries map[*suite.Case]*ledger.Entry
	*diagnose.Result
}

// New chooses the cases.
func New(request ledger.Request) (ledger.Engine, error) { return newReview(request, false) }

// Plan implements ledger.Engine.
func (r *review) Plan() []*suite.Case { return r.inquiry.Everything(r.cases) }

// Examine implements ledger.Engine.
func (r *review) Examine(ctx context.Context, book *ledger.Ledger) (account ledger.Account, err error) {
	r.book, r.entries = book, map[*suite.Case]*ledger.Entry{}
	r.inquiry.Ask = func(cases []*suite.Case) ([]diagnose.Reply, error) { return r.ask(ctx, cases) }
	if r.Result, err = r.inquiry.Run(ctx, r.cases); err != nil {
		return account, err
	}
	if r.IgnoresWeights && r.inquiry.Recorded && !r.untold {
		return r.examineUntold(ctx)
	}
	for _, o := range r.Counted {
		book.Counted = append(book.Counted, r.judged(o))
	}
	account = ledger.Account{
		Reference: r.reference, Name: "PyTorch", Environment: r.environment, Expected: Label(book.Counted),
		Findings: r.findings(), Checklist: r.checklist(), Notes: r.maskedRowNotes(),
	}
	for _, cause := range r.Causes {
		if cause.Changes == nil && cause.Family != fault.ReducedPrecision && cause.Family != fault.ScoresOverflow {
			account.Unproved = append(account.Unproved, cause.Family.ID)
		}
	}
	for _, family := range r.Unseen {
		account.Unseen = append(account.Unseen, family.ID)
	}
	if r.Unstretched {
		account.Untried = []string{ledger.Unstretched}
	}
	if r.Module != nil {
		r.describeClass(&account)
	}
	return account, nil
}

func (r *review) ask(ctx context.Context, cases []*suite.Case) ([]diagnose.Reply, error) {
	entries, err := r.book.Ask(ctx, cases)
	replies := make([]diagnose.Reply, len(cases))
	for i, e := range entries {
		if r.entries[e.Case] = e; e.Answer.Err != nil {
			replies[i].Failure = e.Answer.Err.Error()
		} else {
			replies[i] = diagnose.Reply{Tensors: e.Answer.Tensors, Others: e.Answer.Others, Skipped: e.Answer.Skip != ""}
		}
	}
	return replies, err
}

// judged returns an observation's entry, judged by its output and gradients but for what fully masked rows reach.
func (r *review) judged(o *diagnose.Observation) *ledger.Entry {
	e, c := r.entries[o.Case], *o.Case
	switch c.Expected = o.Want; {
	case e.Answer.Skip != "":
	case o.Excuse != "":
		e.Skip(judge.Excused, o.Excuse)
	case o.Skipped && o.HasTag(suite.FullyMaskedRows):
		e.Skip(judge.Excused, "fully masked rows leave nothing to compare")
	case o.Skipped && !o.HasTag(suite.Extreme):
		e.Skip(judge.Limited, "the block fails on a probe, which these fixtures do not ask it to take")
	case o.Unjudged != nil:
		e.Answer.Tensors = maps.Clone(e.Answer.Tensors)
		e.Answer.Tensors[suite.Output] = o.Judged()
	}
	e.Result, e.Causes = judge.Compare(&c, e.Answer), nil
	for _, cause := range r.Causes {
		if o.Has(cause) || o.Differs && o.Failure != "" && !o.StrayError && !o.Reproduced {
			e.Causes = append(e.Causes, cause.Family.ID)
		}
	}
	e.Reproduced, e.MatchedTo, e.MatchedWithin = o.Reproduced, o.MatchedTo, o.MatchedWithin
	return e
}

func (r *review) maskedRowNotes() []string {
	count := len(list.Keep(r.Counted, func(o *diagnose.Observation) bool { return o.Unjudged != nil && !o.Differs }))
	if count == 0 {
		return nil
	}
	return []string{fmt.Sprintf("In %d cases with a fully masked row, the block does not give that row zero attention weights. "+
		"PyTorch's own paths disagree there, so what such rows reach is not judged.", count)}
}
