package goblock

import (
	"errors"
	"math"

	"github.com/torchparity/torchparity/goblock/op"
	"github.com/torchparity/torchparity/goblock/tensor"
)

// Schedule returns the factor on the learning rate at a step, counted from 1.
type Schedule func(step int) float64

// LinearWarmup rises to 1 over the first warmup steps, and stays there.
func LinearWarmup(warmup int) Schedule {
	return func(step int) float64 { return min(1, float64(step)/float64(max(warmup, 1))) }
}

// InverseSqrt rises to 1 over the first warmup steps, and then falls as 1/√step.
func InverseSqrt(warmup int) Schedule {
	return func(step int) float64 {
		progress := float64(step) / float64(max(warmup, 1))
		return min(progress, 1/math.Sqrt(progress))
	}
}

// Adam is torch.optim.Adam, or AdamW if Decoupled is set. Change its settings before any step.
type Adam[T tensor.Float] struct {
	op.Update
	Schedule Schedule

	weights Weights[T]
	moments map[*op.Param[T]]*op.Moments[T]
	steps   int
}

// NewAdam returns Adam for all of w, with PyTorch's defaults and a constant rate.
func NewAdam[T tensor.Float](w Weights[T], rate float64) *Adam[T] {
	return &Adam[T]{
		Update:   op.Update{Rate: rate, Beta1: 0.9, Beta2: 0.999, Eps: 1e-8},
		Schedule: LinearWarmup(0), weights: w, moments: map[*op.Param[T]]*op.Moments[T]{},
	}
}

// NewAdamW returns AdamW for all of w, with PyTorch's defaults and a constant rate.
func NewAdamW[T tensor.Float](w Weights[T], rate float64) *Adam[T] {
	a := NewAdam(w, rate)
	a.Decoupled, a.WeightDecay = true, 0.01
	return a
}

// Step updates the weights by the gradients that p.Backward found. Nothing else may be using them.
// After an error nothing has changed.
func (a *Adam[T]) Step(p *op.Pass[T]) error {
	switch {
	case p == nil:
		return errNoPass
	case a.weights.ledger == nil:
		return errNoWeights
	case a.Schedule == nil:
		return errors.New("adam: the schedule is nil; LinearWarmup(0) is a constant one")
	}
	update := a.Update
	update.Rate *= a.Schedule(a.steps + 1)
	if err := update.Validate(); err != nil {
		return err
	}
	a.steps++
	for _, e := range a.weights.entries {
		for _, w := range e.parts {
			if a.moments[w] == nil {
				a.moments[w] = new(op.Moments[T])
			}
			p.Adam(w, a.moments[w], update)
		}
	}
	return nil
}
