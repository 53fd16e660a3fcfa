package pyclass

import (
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/suite"
)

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
