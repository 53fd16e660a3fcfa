package goblock

import (
	"strconv"

	"github.com/torchparity/torchparity/goblock/arch"
	"github.com/torchparity/torchparity/goblock/op"
	"github.com/torchparity/torchparity/goblock/tensor"
)

var activations = map[arch.Function]op.Activation{"relu": op.ReLU, "gelu": op.GELU, "gelu_tanh": op.GELUTanh, "silu": op.SiLU}

// FeedForward is linear2(dropout(activation(linear1(x)))).
type FeedForward[T tensor.Float] struct {
	gate, linear1, linear2       *Linear[T] // the gate is SwiGLU's
	activation                   op.Activation
	activationStage, dropoutSite string
	dropout                      float64
}

// NewFeedForward takes linear1, linear2 and, for SwiGLU, linear_gate.
func NewFeedForward[T tensor.Float](w Weights[T], c Config) *FeedForward[T] {
	c.Experts, c.ExpertsPerToken = 0, 0
	m := w.describe(c)
	return newFeedForward(w, m, m.Body.Blocks[0].Branch(arch.FeedForward).MLP)
}

func newFeedForward[T tensor.Float](w Weights[T], m *arch.Model, n *arch.MLP) *FeedForward[T] {
	f := &FeedForward[T]{
		activation: activations[n.Activation], activationStage: w.path(n.Path),
		dropout: m.Dropout, dropoutSite: w.path(n.Dropout.Path),
	}
	if n.Gate != nil {
		f.gate = newLinear(w, *n.Gate, fanIn(n.Gate.In))
	}
	f.linear1, f.linear2 = newLinear(w, n.Up, fanIn(n.Up.In)), newLinear(w, n.Down, fanIn(n.Down.In))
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

func newMixture[T tensor.Float](w Weights[T], m *arch.Model, n *arch.Mixture) *mixture[T] {
	experts := w.At(n.Path)
	x := &mixture[T]{path: experts.prefix, router: newLinear(w, n.Router, fanIn(n.Router.In)), perToken: n.PerToken}
	for i := range n.Router.Out {
		x.experts = append(x.experts, newFeedForward(experts.At(strconv.Itoa(i)), m, &n.Expert))
	}
	return x
}

func (m *mixture[T]) Apply(p *op.Pass[T], x *op.Value[T]) *op.Value[T] {
	return p.Stage(m.path, p.Mixture(x, m.router.Apply(p, x), m.perToken, m.experts))
}
