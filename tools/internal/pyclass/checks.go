package pyclass

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/suite"
)

// checks are what Python measured of a class against itself. They need no reference, so both engines have them.
type checks struct {
	Pieces []pieces `json:"pieces"`
	// IdleCache names an argument for a cache that the class never looks at.
	IdleCache string `json:"idle_cache"`
	// Unfilled names the optional arguments that nothing knew how to fill. A cache may need them.
	Unfilled []string `json:"unfilled"`

	Calls []trainCall `json:"calls"`
	// Drops counts the dropouts that act in train mode: in a first call, and after one in eval mode.
	Drops [2]int `json:"drops"`
	// Unfamiliar names a kind of randomness that has no average to stand in for it. There are then no Calls.
	Unfamiliar  string  `json:"unfamiliar"`
	TrainRaised *raised `json:"train_raised"`

	WritesInput bool `json:"writes_input"`
}

// comparison is two float32 outputs of the class that should be equal.
type comparison struct {
	Gap     float64 `json:"gap"`
	Largest float64 `json:"largest"`
	// Rounding is how far the output moves when each parameter moves by one ulp.
	Rounding float64 `json:"rounding"`
}

func (c comparison) differs() bool {
	return c.Gap > conformance.Threshold(conformance.OwnError(suite.Float32, []float64{c.Largest}, c.Rounding))
}

// size is the gap as a finding's size. Python writes the largest float for what is not finite.
func (c comparison) size() float64 {
	if c.Gap == math.MaxFloat64 {
		return math.NaN()
	}
	return c.Gap
}

// pieces compares one way of feeding a sequence through the cache with the full pass, unless that raised.
type pieces struct {
	Pieces []int `json:"pieces"`
	// Padding is "left", or "right" for the end of the first piece.
	Padding string  `json:"padding"`
	Raised  *raised `json:"raised"`
	comparison
}

func (p pieces) String() string {
	sizes := strings.ReplaceAll(strings.Trim(fmt.Sprint(p.Pieces), "[]"), " ", "+") + " tokens"
	if p.Padding != "" {
		sizes += " of which the first is padded on the " + p.Padding
	}
	return sizes
}

func (p pieces) fails() bool { return p.Raised != nil || p.differs() }

// limit returns what a correct cache may be unable to take of these pieces, or "".
func (p pieces) limit() string {
	switch {
	case p.Padding != "":
		return "a cache with padding"
	case slices.Max(p.Pieces[1:]) > 1:
		return "later pieces of several tokens"
	case p.Pieces[0] > 100:
		return "a long cache"
	}
	return ""
}

// trainCall compares train mode with eval mode under some masks.
type trainCall struct {
	Given      string     `json:"given"`
	Averaged   comparison `json:"averaged"`
	Undropped  comparison `json:"undropped"`   // with dropout taken out, and its scale with it
	SeesFuture [2]bool    `json:"sees_future"` // in eval mode, and in train mode
}

func (t trainCall) fails() bool { return t.Averaged.differs() || !t.SeesFuture[0] && t.SeesFuture[1] }

func (c checks) failsInTraining() bool {
	return c.TrainRaised != nil || c.Drops[0] != c.Drops[1] || slices.ContainsFunc(c.Calls, trainCall.fails)
}

// fails reports whether the reference must be measured too, before the class is accused.
func (c checks) fails() bool {
	return c.failsInTraining() || c.IdleCache != "" || slices.ContainsFunc(c.Pieces, pieces.fails)
}

// excusedBy drops the checks that the reference fails too, and names them.
func (c *checks) excusedBy(reference checks) (excused []string) {
	c.Pieces = slices.DeleteFunc(c.Pieces, func(p pieces) bool {
		isShared := p.fails() && slices.ContainsFunc(reference.Pieces, func(its pieces) bool { return its.fails() && its.String() == p.String() })
		if isShared {
			excused = append(excused, "its cache in pieces of "+p.String())
		}
		return isShared
	})
	if !slices.ContainsFunc(reference.Pieces, func(p pieces) bool { return !p.fails() }) {
		c.IdleCache = "" // the reference's output does not depend on one either
	}
	if c.failsInTraining() && reference.failsInTraining() {
		c.Calls, c.TrainRaised, c.Drops, excused = nil, nil, [2]int{}, append(excused, "train mode against eval mode")
	}
	return excused
}

// addTo gives a module the findings, the scope and the notes of the checks.
func (c checks) addTo(m *conformance.Module) {
	c.addCache(m)
	m.Findings = append(m.Findings, c.inTraining()...)
	switch {
	case c.TrainRaised != nil && c.TrainRaised.Sign == conformance.Stated:
		m.Limits, m.Notes = append(m.Limits, "train"), append(m.Notes, "The class refuses train mode: "+c.TrainRaised.Text)
	case len(c.Calls) > 0:
		m.Modes = append(m.Modes, "train")
	case c.Unfamiliar != "":
		m.Notes = append(m.Notes, "Train mode was not compared with eval mode: the class is random there in a way that is no dropout ("+c.Unfamiliar+").")
	}
	if c.WritesInput {
		m.Notes = append(m.Notes, "The class writes into its input, so a caller that uses that tensor again gets other values.")
	}
}

func (c checks) addCache(m *conformance.Module) {
	var equal []string
	for _, p := range c.Pieces {
		switch {
		case p.Raised == nil && p.differs():
			m.Findings = append(m.Findings, finding("cache-mismatch", "self_attn", p.size(),
				"fed through its cache in pieces of %s, the class differs from its own full pass", p))
		case p.Raised == nil:
			equal = append(equal, p.String())
		case p.Raised.Sign == conformance.Stated || p.limit() != "" || len(c.Unfilled) > 0:
			m.Limits = append(m.Limits, cmp.Or(p.limit(), "cache"))
			m.Notes = append(m.Notes, fmt.Sprintf("Its cache does not take pieces of %s: %s", p, p.Raised.Text))
		default:
			m.Findings = append(m.Findings, p.Raised.finding("fed through its cache in pieces of "+p.String()))
		}
	}
	if slices.ContainsFunc(c.Pieces, func(p pieces) bool { return p.Raised == nil }) {
		m.Modes = append(m.Modes, "cache")
	}
	if equal != nil && !slices.ContainsFunc(c.Pieces, pieces.differs) {
		m.Notes = append(m.Notes, "Through its cache, the class equals its own full pass in pieces of "+some(equal)+".")
	}
}

func (r *raised) finding(when string) conformance.Finding {
	f := finding("raises", "forward", math.NaN(), "%s, the class raises %s", when, r.Text)
	f.Source = r.Source
	return f
}

// inTraining judges train mode against eval mode.
func (c checks) inTraining() (findings []conformance.Finding) {
	add := func(id, stage string, size float64, format string, values ...any) {
		findings = append(findings, finding(id, stage, size, format, values...))
	}
	if c.TrainRaised != nil && c.TrainRaised.Sign != conformance.Stated {
		findings = append(findings, c.TrainRaised.finding("in train mode"))
	}
	if c.Drops[0] != c.Drops[1] {
		add("state-leak", "train mode", math.NaN(), "train mode drops in %d places, and in %d after a call in eval mode", c.Drops[0], c.Drops[1])
	}
	for _, call := range c.Calls {
		switch {
		case !call.SeesFuture[0] && call.SeesFuture[1]:
			add("mask-ignored", "self_attn", call.Averaged.size(), "the future is hidden in eval mode, and not in train mode")
		case !call.Averaged.differs():
		case !call.Undropped.differs():
			add("dropout-unscaled", "dropout", call.Averaged.size(), "kept values are not divided by 1 - p")
		case !slices.ContainsFunc(c.Calls, func(t trainCall) bool { return t.SeesFuture[0] != t.SeesFuture[1] }):
			add("train-mode-differs", "train mode", call.Averaged.size(),
				"with %s, and dropout replaced by its average, train mode differs from eval mode", call.Given)
		}
	}
	return findings
}

// overfitShare is the share of its first loss that a block must get below on one batch.
const overfitShare = 0.1

// training is how the class behaved in training. Error is what it raised, which ended the measuring.
type training struct {
	Dropout         float64   `json:"dropout"`          // the highest rate among its dropout modules
	TrainDifference *float64  `json:"train_difference"` // between two calls in train mode
	WithoutGradient []string  `json:"without_gradient"`
	Frozen          bool      `json:"frozen"` // some parameter asks for no gradient
	Losses          []float64 `json:"losses"`
	Error           string    `json:"error"`
}

func (t training) neverDrops() bool {
	return t.Dropout > 0 && t.TrainDifference != nil && *t.TrainDifference == 0
}

// hasGradients reports whether a backward pass gives gradients to compare.
func (t training) hasGradients() bool {
	return t.WithoutGradient != nil && len(t.WithoutGradient) == 0 && !t.Frozen
}

// checklist returns the lines that training shows. Any of the findings about train mode fails the first.
func (t training) checklist(findings []conformance.Finding) []conformance.ChecklistLine {
	type line = conformance.ChecklistLine
	dropout, flow, overfit := line{ID: conformance.CheckDropout}, line{ID: conformance.CheckGradientFlow}, line{ID: conformance.CheckOverfit}
	dropout.Status, dropout.Measurement = t.dropout(findings)
	flow.Status, flow.Measurement = t.gradientFlow()
	overfit.Status, overfit.Measurement = t.overfit()
	return []line{dropout, flow, overfit}
}

func (t training) dropout(findings []conformance.Finding) (status, measurement string) {
	switch {
	case len(findings) > 0:
		return conformance.CheckFailed, findings[0].Summary
	case t.TrainDifference == nil:
		return conformance.NotChecked, "in train mode it raises " + t.Error
	case *t.TrainDifference > 0:
		return conformance.CheckPassed, fmt.Sprintf("two calls in train mode differ by %.2g", *t.TrainDifference)
	}
	return conformance.NotChecked, "the class has no dropout"
}

func (t training) gradientFlow() (status, measurement string) {
	switch {
	case t.TrainDifference == nil:
		return conformance.NotChecked, "the class does not run in train mode"
	case t.WithoutGradient == nil:
		// A class may be meant for inference alone, and this is no silent fault. With gradients=true its cases fail.
		return conformance.NotChecked, "the backward pass raises " + t.Error
	case len(t.WithoutGradient) > 0:
		return conformance.CheckFailed, "no gradient reaches " + strings.Join(t.WithoutGradient, ", ")
	}
	return conformance.CheckPassed, "one backward pass reaches them all"
}

func (t training) overfit() (status, measurement string) {
	switch {
	case t.WithoutGradient == nil:
		return conformance.NotChecked, "there is no backward pass to train with"
	case len(t.Losses) == 0:
		return conformance.CheckFailed, "training raises " + t.Error
	case t.Losses[0] == math.MaxFloat64:
		return conformance.NotChecked, "the output is not finite"
	}
	first, lowest := t.Losses[0], slices.Min(t.Losses)
	status = conformance.CheckFailed
	if lowest < overfitShare*first {
		status = conformance.CheckPassed
	}
	return status, fmt.Sprintf("the loss goes from %.2g to %.2g in %d steps of Adam", first, lowest, len(t.Losses)-1)
}

// dropout is where a class drops in train mode, and at what rates.
type dropout struct {
	Asked []askedRate `json:"asked"`
	Drops []drop      `json:"drops"`
}

// askedRate is the rate that one argument was given, and the rates at which the class then dropped.
type askedRate struct {
	Argument string    `json:"argument"`
	Rate     float64   `json:"rate"`
	Seen     []float64 `json:"seen"`
}

// drop is one place where the class drops.
type drop struct {
	OnScores bool `json:"on_scores"`
	OnSkip   bool `json:"on_skip"`
	IsFirst  bool `json:"is_first"` // before any matrix product
	IsLast   bool `json:"is_last"`
}

func (d dropout) findings(c suite.Config, t training) []conformance.Finding {
	var findings []conformance.Finding
	add := func(id, stage string, size float64, format string, values ...any) {
		findings = append(findings, finding(id, stage, size, format, values...))
	}
	for _, asked := range d.Asked {
		if asked.Rate > 0 && asked.Rate < 1 && !slices.ContainsFunc(asked.Seen, func(rate float64) bool { return math.Abs(rate-asked.Rate) < 1e-6 }) {
			add("dropout-site-missing", "dropout", math.NaN(), "with %s=%g, nothing is dropped at that rate in train mode", asked.Argument, asked.Rate)
		}
	}
	if t.neverDrops() {
		add("dropout-site-missing", "dropout", math.NaN(), "the class holds a dropout of %g, which never acts", t.Dropout)
	}
	for _, drop := range d.Drops {
		// A stack may drop its embeddings, and its final state. A fault in its layers shows in between.
		atAnEnd := !c.IsLayer() && (drop.IsFirst || drop.IsLast && c.NumLayers > 1)
		if drop.OnScores {
			add("dropout-before-softmax", "self_attn", math.NaN(), "dropout acts on the scores, before the softmax")
		} else if drop.OnSkip && !atAnEnd {
			add("dropout-on-residual", "dropout1", math.NaN(), "dropout acts on the skip: it moves the output when every branch gives 0")
		}
	}
	return findings
}
