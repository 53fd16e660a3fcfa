package goblock

import (
	"strconv"

	"github.com/torchparity/torchparity/goblock/op"
	"github.com/torchparity/torchparity/goblock/tensor"
)

var activations = map[Activation]op.Activation{ReLU: op.ReLU, GELU: op.GELU, GELUTanh: op.GELUTanh, SwiGLU: op.SiLU}

// FeedForward is linear2(dropout(activation(linear1(x)))).
type FeedForward[T tensor.Float] struct {
	gate, linear1, linear2       *Linear[T] // the gate is SwiGLU's
	activation                   op.Activation
	activationStage, dropoutSite string
	dropout                      float64
}

// NewFeedForward takes linear1, linear2 and, for SwiGLU, linear_gate.
func NewFeedForward[T tensor.Float](w Weights[T], c Config) *FeedForward[T] {
	c = w.resolve(c)
	f := &FeedForward[T]{
		activation: activations[c.Activation], activationStage: w.path("activation"),
		dropout: c.Dropout, dropoutSite: w.path("dropout"),
	}
	if c.Activation == SwiGLU {
		f.gate = NewLinear(w.At("linear_gate"), c.DModel, c.FeedForward, !c.NoBias)
	}
	f.linear1 = NewLinear(w.At("linear1"), c.DModel, c.FeedForward, !c.NoBias)
	f.linear2 = NewLinear(w.At("linear2"), c.FeedForward, c.DModel, !c.NoBias)
	return f
}

// Apply transforms each token on its own.
func (f *FeedForward[T]) Apply(p *op.Pass[T], x *op.Value[T]) *op.Value[T] {
	return p.ByToken(x, func(x *op.Value[T]) *op.Value[T] { return f.apply(p, x) })
}

func (f *FeedForward[T]) apply(p *op.Pass[T], x *op.Value[T]) *op.Value[T] {
	var hidden *op.Value[T]
	if f.gate != nil {
		hidden = p.Mul(f.gate.activated(p, x, f.activation), f.linear1.Apply(p, x))
	} else {
		hidden = f.linear1.activated(p, x, f.activation)
	}
	return f.linear2.Apply(p, p.Dropout(f.dropoutSite, p.Stage(f.activationStage, hidden), f.dropout))
}

// mixture is a feed-forward network for each expert, and a router that picks a few for each token.
type mixture[T tensor.Float] struct {
	path     string
	router   *Linear[T]
	experts  []op.Layer[T]
	perToken int
}

func newMixture[T tensor.Float](w Weights[T], c Config) *mixture[T] {
	experts := w.At("experts")
	m := &mixture[T]{path: experts.prefix, router: NewLinear(w.At("router"), c.DModel, c.Experts, false), perToken: c.ExpertsPerToken}
	for i := range c.Experts {
		m.experts = append(m.experts, NewFeedForward(experts.At(strconv.Itoa(i)), c))
	}
	return m
}

func (m *mixture[T]) Apply(p *op.Pass[T], x *op.Value[T]) *op.Value[T] {
	return p.Stage(m.path, p.Mixture(x, m.router.Apply(p, x), m.perToken, m.experts))
}
