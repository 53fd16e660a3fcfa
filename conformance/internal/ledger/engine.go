// Package ledger stands between a review's engine and the block. Every case is sent through a [Ledger], which says
// how it ended, and the verdict is derived from the ledger alone.
package ledger

import (
	"context"

	"github.com/torchparity/torchparity/conformance/internal/judge"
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
