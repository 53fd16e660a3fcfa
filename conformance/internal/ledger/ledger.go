// Package ledger stands between a review's engine and the block. Every case is sent through a [Ledger], which says
// how it ended, and the verdict is derived from the ledger alone.
package ledger

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/torchparity/torchparity/conformance/internal/judge"
	"github.com/torchparity/torchparity/conformance/internal/list"
	"github.com/torchparity/torchparity/conformance/internal/probe"
	"github.com/torchparity/torchparity/conformance/suite"
)

// Engine supplies a review's cases, and the causes of those that fail. It reaches no verdict.
type Engine interface {
	// Plan returns all the cases that a block may be sent, as far as that is known beforehand.
	Plan() []*suite.Case
	// Examine sends its cases through the ledger, counts there each one that decides the verdict, and explains them.
	Examine(ctx context.Context, l *Ledger) (Account, error)
}

// Request is what a review was asked for. conformance.ReviewOptions describes each field.
type Request struct {
	Cases, Exported []*suite.Case
	Settings        suite.Settings
	Only            suite.Filter
	Allow           []string
	Module          *judge.Module
	OwnWeights      bool
	Progress        func(doing string)
}

// Account is what an engine has to say beside the ledger's entries.
type Account struct {
	// Reference says where the expected values came from, and Name is what a sentence calls that.
	Reference, Name string
	Environment     suite.Environment
	Findings        []judge.Finding
	// Unproved are the ids of those findings that rest on a sign. Nothing reproduces them, so they cannot be allowed.
	Unproved     []string
	Checklist    []judge.ChecklistLine
	ErrorByLayer []judge.LayerError
	Predictions  *Predictions
	// Steps are those of one case, and Precision says in a line how they are rounded, unless all are float32.
	Steps     []judge.Step
	Precision string
	Design    *judge.Design
	Config    *suite.Config
	// Expected are the kinds of case that the scope lists as untried unless one was judged. Untried are listed anyway.
	Expected, Untried []string
	// Unseen are the faults that no case could show, and Excused the cases that the reference itself fails.
	Unseen, Excused []string
	Notes           []string
}

// Predictions compares a language model's next tokens with the reference's. Each figure is a mean over Tokens positions.
type Predictions struct {
	Tokens       int          `json:"tokens"`
	KLDivergence judge.Number `json:"kl_divergence"`
	SameTopToken float64      `json:"same_top_token"`
}

// Unstretched is what a review did not try if the block failed at small sizes.
const Unstretched = "real sizes (they follow once the causes are fixed)"

// AsSent returns the cases as a block gets them.
func AsSent(cases []*suite.Case, hasOwnWeights bool) []*suite.Case {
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

// SizesOf returns the sizes of a case of either engine.
func SizesOf(c *suite.Case) suite.Sizes {
	if c.Module != nil {
		return c.Module.Sizes
	}
	size := probe.SizeOf(c)
	return suite.Sizes{
		Batch: size.Batch, Length: size.Length, DModel: c.Config.DModel,
		Heads: c.Config.NHead, HeadWidth: c.Config.HeadWidth(), FeedForward: c.Config.DimFeedforward,
	}
}

// Entry is one case, and what came of it.
type Entry struct {
	*suite.Case
	// Answer has the reason as its Skip, unless the case was judged or raised.
	Answer judge.Answer
	Ending judge.Ending

	// The engine sets the rest. Kinds are the scope's words for what the case tries.
	Result judge.CaseResult
	Kinds  []string
	// Causes are the ids of the findings that a failing case has. If they account for all that is wrong with it,
	// it is Reproduced: to MatchedTo, of a threshold of MatchedWithin, where there are numbers to match.
	Causes                   []string
	Reproduced               bool
	MatchedTo, MatchedWithin float64
}

// Skip ends a case unjudged.
func (e *Entry) Skip(ending judge.Ending, reason string) {
	e.Ending, e.Answer = ending, judge.Answer{Skip: reason}
}

// Fails reports whether the case failed, whatever is allowed.
func (e *Entry) Fails() bool { return e.Result.Status == judge.Failed }

// Ledger sends a block its cases, and keeps those that decide the verdict.
type Ledger struct {
	Request
	Block judge.Implementation
	// Counted are the entries that decide the verdict.
	Counted []*Entry
	// Trouble is the first thing that went wrong outside any one case. A review that has some cannot pass.
	Trouble error

	asked  []*Entry
	halted bool  // the block stopped on an ordinary case
	stops  []int // for each stop on extreme cases, the length of the one to blame, or 0
}

// Each stop may take a whole time-out, so a block that has had this many is sent no more extreme cases.
const mostStops = 6

// Up to this length, a case is not extreme for its length.
const short = 64

// Ask has the block answer some cases. Its error is for a block that cannot run at all.
func (l *Ledger) Ask(ctx context.Context, cases []*suite.Case) ([]*Entry, error) {
	entries := list.Map(cases, func(c *suite.Case) *Entry { return &Entry{Case: c} })
	left, err := l.run(ctx, entries)
	// A stop on one case must not hide what the block makes of the others.
	slices.SortStableFunc(left, func(a, b *Entry) int { return SizesOf(a.Case).Length - SizesOf(b.Case).Length })
	for i := 0; err == nil && i < len(left); i++ {
		_, err = l.run(ctx, left[i:i+1])
	}
	return entries, err
}

// run runs the block once, and returns the cases that a stop kept it from reaching.
func (l *Ledger) run(ctx context.Context, entries []*Entry) (left []*Entry, err error) {
	entries = list.Drop(entries, l.withholds)
	cases := list.Map(entries, func(e *Entry) *suite.Case { return e.Case })
	if len(cases) == 0 {
		return nil, nil
	}
	l.Progress("running " + judge.Plural(len(cases), "case"))
	answers, stop := l.Block.Run(ctx, AsSent(cases, l.OwnWeights))
	if stop == nil {
		err = CheckCount(answers, cases)
	}
	if err = cmp.Or(context.Cause(ctx), err); err != nil {
		return nil, err
	}
	l.Progress("comparing " + judge.Plural(len(cases), "answer"))

	var blamed *Entry
	for i, e := range entries {
		switch {
		case stop != nil && (i >= len(answers) || !answers[i].IsGiven()):
			left = append(left, e)
		case stop != nil && errors.Is(answers[i].Err, stop):
			left, blamed = append(left, e), e
		default:
			e.Answer = answers[i]
			l.settle(e)
		}
	}
	isOrdinary := func(e *Entry) bool { return !e.HasTag(suite.Extreme) }
	switch {
	case stop == nil:
	case len(l.asked) == 0:
		return nil, stop
	case len(left) == 0 || l.Exported != nil || slices.ContainsFunc(left, isOrdinary):
		l.Trouble, l.halted = cmp.Or(l.Trouble, stop), len(left) > 0
	case blamed == nil && len(left) > 1:
		l.stops = append(l.stops, 0)
	default:
		blamed = cmp.Or(blamed, left[0])
		blamed.Skip(judge.Limited, pastLimits+judge.Gist(stop.Error()))
		l.stops = append(l.stops, SizesOf(blamed.Case).Length)
	}
	return slices.DeleteFunc(left, func(e *Entry) bool { return e.Ending != "" }), nil
}

const pastLimits = "past the block's limits: "

// withholds ends a case that is not worth sending after the stops so far.
func (l *Ledger) withholds(e *Entry) bool {
	shorter := list.Keep(l.stops, func(length int) bool { return length > short && length < SizesOf(e.Case).Length })
	switch {
	case l.halted:
		e.Skip(judge.Unsent, "the block had stopped")
	case e.HasTag(suite.Extreme) && len(shorter) >= 2:
		e.Skip(judge.Limited, pastLimits+"it stopped on two shorter cases")
	case e.HasTag(suite.Extreme) && len(l.stops) >= mostStops:
		e.Skip(judge.Limited, pastLimits+"it had stopped "+judge.Plural(mostStops, "time"))
	}
	return e.Ending != ""
}

// settle says how a case ended that the block reached.
func (l *Ledger) settle(e *Entry) {
	switch err := e.Answer.Err; {
	case err == nil && e.Answer.Skip == "":
		e.Ending = judge.Judged
	case err == nil:
		e.Ending = judge.Declined
	case e.Answer.Sign == judge.Stated:
		e.Skip(judge.Declined, "the class refuses it: "+err.Error())
	case l.marksLimit(e):
		e.Skip(judge.Limited, pastLimits+judge.Gist(err.Error()))
	default:
		e.Ending = judge.Raised
	}
	l.asked = append(l.asked, e)
}

// marksLimit reports whether an error is one that a correct block may have.
func (l *Ledger) marksLimit(e *Entry) bool {
	isExtreme := e.HasTag(suite.Extreme)
	if l.Module == nil {
		// A program can tell no more of its error. Against a module, it need not have known that float64 would come.
		ranInFloat32 := func(other *Entry) bool { return other.Name == e.Name && other.Ending == judge.Judged }
		return isExtreme || e.Module != nil && slices.ContainsFunc(l.asked, ranInFloat32)
	}
	switch e.Answer.Sign {
	case judge.OfDType:
		return !l.Settings.Has("dtype")
	case judge.InBackward:
		return !l.Settings.Has("gradients")
	case judge.OfLength:
		return !l.Settings.Has("seq")
	case judge.OfBatch:
		return isExtreme && !l.Settings.Has("batch")
	case judge.OfMask: // the forms that ordinary and long cases have were seen to run
		return isExtreme && SizesOf(e.Case).Length <= short
	case judge.OutOfMemory, judge.OfBuild:
		return isExtreme
	}
	return false
}

// Accepts reports whether a failing case is reproduced by allowed findings alone.
func (l *Ledger) Accepts(e *Entry) bool {
	isBarred := func(id string) bool { return !slices.Contains(l.Allow, id) }
	return e.Fails() && e.Reproduced && e.Changed == nil && !slices.ContainsFunc(e.Causes, isBarred)
}

// CheckCount returns an error unless there is one answer to each case.
func CheckCount(answers []judge.Answer, cases []*suite.Case) error {
	if len(answers) == len(cases) {
		return nil
	}
	return fmt.Errorf("the implementation must give one answer to each case, and gave %d answers to %d cases", len(answers), len(cases))
}
