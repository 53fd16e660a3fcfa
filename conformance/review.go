package conformance

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/torchparity/torchparity/conformance/internal/catalogue"
	"github.com/torchparity/torchparity/conformance/internal/fault"
	"github.com/torchparity/torchparity/conformance/internal/ledger"
	"github.com/torchparity/torchparity/conformance/internal/list"
	"github.com/torchparity/torchparity/conformance/internal/reference"
	"github.com/torchparity/torchparity/conformance/suite"
)

// ReviewOptions says what a review sends and what it accepts. The zero value sends the embedded encoder
// and decoder cases.
type ReviewOptions struct {
	// Cases replaces the embedded cases.
	Cases []*suite.Case
	// Settings limits the review to cases with these settings, which are made where none is stored.
	Settings suite.Settings
	// Only, if not nil, narrows the review to the cases that it keeps.
	Only suite.Filter
	// Exported, if not nil, are cases that ReviewCases once returned, as they were written out and answered. They
	// are judged in place of those that it would return now.
	Exported []*suite.Case
	// Allow lists the ids of findings that do not fail the review. One that is not needed gets a note.
	Allow []string
	// Module is set when the implementation is a PyTorch class.
	Module *Module
	// Against describes the folder that Cases came from. Without it they are judged all the same.
	Against Against
	// OwnWeights is set when the implementation loads the weights of Cases by itself. It is sent cases whose Weights
	// are nil, and only their inputs vary.
	OwnWeights bool
	// Progress, if not nil, is told what the review is doing, each time that changes.
	Progress func(doing string)
	// SetWith is what the caller's users put before a setting, such as a flag. Advice then spells it so.
	SetWith string
}

// AgainstOf returns what the manifest of a fixture folder says of its reference.
func AgainstOf(m suite.Manifest) Against { return Against{Manifest: m} }

// Review checks an implementation and names the causes of any difference. It calls Run three times for a block
// that conforms, and a few times more for one that does not. An error means that the review could not run,
// that it checked too little, or that an id in Allow is unknown.
func Review(ctx context.Context, impl Implementation, options ReviewOptions) (*Report, error) {
	for _, id := range options.Allow {
		if fault.Lookup(id) == nil {
			ids := list.Map(fault.Catalogue, func(f *fault.Family) string { return f.ID })
			return nil, fmt.Errorf("%q is not the id of a fault, so it cannot be allowed; the ids are %s", id, strings.Join(ids, ", "))
		}
	}
	engine, err := options.engine()
	if err != nil {
		return nil, err
	}
	book := &ledger.Ledger{Request: options.request(), Block: impl}
	account, err := engine.Examine(ctx, book)
	if err != nil {
		return nil, err
	}
	return conclude(book, account, options)
}

// ReviewCases returns the cases and probes that a review sends, for a block that answers them elsewhere.
// The same options always give the same cases. Those made from the spec have no expected values.
func ReviewCases(options ReviewOptions) ([]*suite.Case, error) {
	engine, err := options.engine()
	if err != nil {
		return nil, err
	}
	return ledger.AsSent(engine.Plan(), options.OwnWeights), nil
}

func (o ReviewOptions) engine() (ledger.Engine, error) {
	switch {
	case o.OwnWeights && o.Module != nil:
		return nil, errors.New("a class is given the review's weights, so it cannot keep its own")
	case isOfModule(o.Cases):
		return reference.New(o.request(), o.Against)
	}
	return catalogue.New(o.request())
}

func (o ReviewOptions) request() ledger.Request {
	if o.Progress == nil {
		o.Progress = func(string) {}
	}
	return ledger.Request{
		Cases: o.Cases, Exported: o.Exported, Settings: o.Settings, Only: o.Only,
		Allow: o.Allow, Module: o.Module, OwnWeights: o.OwnWeights, Progress: o.Progress,
	}
}

func isOfModule(cases []*suite.Case) bool { return len(cases) > 0 && cases[0].Module != nil }
