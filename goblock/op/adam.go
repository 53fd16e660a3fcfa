package op

import (
	"fmt"
	"math"

	"github.com/torchparity/torchparity/goblock/internal/kernel"
	"github.com/torchparity/torchparity/goblock/tensor"
)

// Update holds the settings of one step of Adam.
type Update struct {
	Rate, Beta1, Beta2, Eps, WeightDecay float64
	// Decoupled shrinks the weights directly, as AdamW does. Otherwise the decay joins the gradient.
	Decoupled bool
}

// Validate refuses the settings that torch.optim.Adam does. A beta of 1 would make every weight NaN.
func (u Update) Validate() error {
	for _, beta := range []float64{u.Beta1, u.Beta2} {
		if !(beta >= 0 && beta < 1) {
			return fmt.Errorf("adam: a beta is %v, and must be at least 0 and below 1", beta)
		}
	}
	if least := min(u.Rate, u.Eps, u.WeightDecay); !(least >= 0) || math.IsInf(u.Rate+u.Eps+u.WeightDecay, 0) {
		return fmt.Errorf("adam: the rate %v, eps %v and weight decay %v must be finite and at least 0", u.Rate, u.Eps, u.WeightDecay)
	}
	return nil
}

// Moments is Adam's memory of one parameter. The zero value is that of the first step.
type Moments[T tensor.Float] struct {
	mean, square []T
	steps        float64
}

// Adam changes w by the gradient that Backward found, and no other pass may be using w meanwhile.
// As in PyTorch, a parameter that got no gradient is left alone.
func (p *Pass[T]) Adam(w *Param[T], m *Moments[T], u Update) {
	g := p.gradients[w]
	if g == nil || !g.reached {
		return
	}
	require(u.Validate() == nil, "the settings of Adam are out of range")
	w.widen()
	if m.steps++; m.mean == nil {
		m.mean, m.square = kernel.Alloc[T](len(w.data)), kernel.Alloc[T](len(w.data))
	}
	require(len(m.mean) == len(w.data), "the moments are another parameter's")
	f := kernel.AdamFactors{
		Coupled: u.WeightDecay, Kept: 1, Beta1: u.Beta1, Beta2: u.Beta2, Eps: u.Eps,
		Unbias: 1 / math.Sqrt(1-math.Pow(u.Beta2, m.steps)), Rate: u.Rate / (1 - math.Pow(u.Beta1, m.steps)),
	}
	if u.Decoupled {
		f.Coupled, f.Kept = 0, 1-u.Rate*u.WeightDecay
	}
	p.engine.Adam(w.data, g.data, m.mean, m.square, f)
}
