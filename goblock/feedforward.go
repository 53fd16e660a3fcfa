package goblock

import (
	"cmp"
	"strconv"

	"github.com/torchparity/torchparity/goblock/arch"
	"github.com/torchparity/torchparity/goblock/op"
	"github.com/torchparity/torchparity/goblock/tensor"
)

var activations = map[arch.Function]op.Activation{"relu": op.ReLU, "gelu": op.GELU, "gelu_tanh": op.GELUTanh, "silu": op.SiLU, squared: op.ReLU}

const squared arch.Function = "relu_squared"

// FeedForward is linear2(dropout(activation(linear1(x)))).
type FeedForward[T tensor.Float] struct {
	gate, linear1, linear2       *Linear[T] // the gate may be nil
	activation                   op.Activation
	squares                      bool
	activationStage, dropoutSite string
	dropout                      float64
}

// NewFeedForward takes linear1, linear2 and, for a gated activation, linear_gate.
func NewFeedForward[T tensor.Float](w Weights[T], c Config) *FeedForward[T] {
	if c.Experts, c.ExpertsPerToken, c.Routing = 0, 0, ""; c.Kind == AttentionOnly {
		c.Kind = EncoderLayer
	}
	m := w.describe(c)
	return newFeedForward(w, m, m.Body.Blocks[0].Branch(arch.FeedForward).MLP)
}

func newFeedForward[T tensor.Float](w Weights[T], m *arch.Model, n *arch.MLP) *FeedForward[T] {
	f := &FeedForward[T]{
		activation: activations[n.Activation], squares: n.Activation == squared, activationStage: w.path(n.Path),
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
	first := cmp.Or(f.gate, f.linear1)
	hidden := p.Activated(first.path, x, first.weight, first.bias, f.activation)
	if f.squares {
		hidden = p.Mul(hidden, hidden)
	}
	if f.gate != nil {
		hidden = p.Mul(hidden, f.linear1.Apply(p, x))
	}
	return f.linear2.Apply(p, p.Dropout(f.dropoutSite, p.Stage(f.activationStage, hidden), f.dropout))
}

// mixture is a feed-forward network for each expert, and a router that picks a few for each token.
type mixture[T tensor.Float] struct {
	path     string
	router   *Linear[T]
	experts  []op.Layer[T]
	perToken int
	plain    bool
}

func newMixture[T tensor.Float](w Weights[T], m *arch.Model, n *arch.Mixture) *mixture[T] {
	experts := w.At(n.Path)
	x := &mixture[T]{path: experts.prefix, router: newLinear(w, n.Router, fanIn(n.Router.In)), perToken: n.PerToken, plain: n.Plain}
	for i := range n.Router.Out {
		x.experts = append(x.experts, newFeedForward(experts.At(strconv.Itoa(i)), m, &n.Expert))
	}
	return x
}

func (m *mixture[T]) Apply(p *op.Pass[T], x *op.Value[T]) *op.Value[T] {
	if m.plain {
		return p.Stage(m.path, p.PlainMixture(x, m.router.Apply(p, x), m.perToken, m.experts))
	}
	return p.Stage(m.path, p.Mixture(x, m.router.Apply(p, x), m.perToken, m.experts))
}
