package pyclass

import (
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/conformance"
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
