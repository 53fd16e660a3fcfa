package goblock

import (
	"errors"
	"sync"

	"github.com/torchparity/torchparity/goblock/arch"
	"github.com/torchparity/torchparity/goblock/op"
	"github.com/torchparity/torchparity/goblock/tensor"
)

// Model is a layer, a stack or a whole model that checks its inputs.
// Any number of goroutines may use it at once, except during an optimiser step.
type Model[T tensor.Float] struct {
	config  Config
	arch    *arch.Model
	weights Weights[T]
	passes  sync.Pool
	calls   sync.Pool

	embedding *Embedding[T]
	encoder   *Stack[T] // makes a Transformer's memory
	body      *Stack[T]
	head      *head[T]

	decodes      bool
	heads        int // of the first layer
	layerWeights int // in an average layer
}

var (
	errNoPass    = errors.New("the pass is nil: make one with op.NewPass")
	errNoWeights = errors.New("the weights are the zero value: take them from a model, Stored, Random or Filled")
)

// New returns a model with fresh weights, distributed as PyTorch initialises them.
func New[T tensor.Float](c Config, seed uint64) (*Model[T], error) {
	return Build(random[T](seed, c.Kind == Transformer), c)
}

// Build returns the model that c describes, with tensors from w.
func Build[T tensor.Float](w Weights[T], c Config) (*Model[T], error) {
	c, err := c.Resolve()
	if err != nil {
		return nil, err
	}
	return assemble(w, c.Model(), c)
}

// Assemble is Build for any description, such as one whose layers differ. It must not change afterwards.
func Assemble[T tensor.Float](w Weights[T], description *arch.Model) (*Model[T], error) {
	if description == nil {
		return nil, errors.New("the description is nil")
	}
	if err := description.Validate(); err != nil {
		return nil, err
	}
	return assemble(w, description, Config{})
}

func assemble[T tensor.Float](w Weights[T], n *arch.Model, c Config) (*Model[T], error) {
	if w.ledger == nil {
		return nil, errNoWeights
	}
	first := &n.Body.Blocks[0]
	m := &Model[T]{config: c, arch: n, weights: w, decodes: first.Decodes()}
	if n.Embedding != nil {
		m.embedding = newEmbedding(w, n)
	}
	before := w.Count()
	if n.Encoder != nil {
		m.encoder = newStack(w, n, n.Encoder)
	}
	m.body = newStack(w, n, &n.Body)
	m.layerWeights = (w.Count() - before) / len(n.Blocks())
	if self := first.Branch(arch.SelfAttention); self != nil {
		m.heads = self.Attention.Heads
	}
	if n.Head != nil {
		m.head = newHead(w, n)
	}
	if err := w.Err(); err != nil {
		return nil, err
	}
	return m, nil
}

// Config returns the configuration that the model was built from, with the defaults filled in. It is the zero
// Config for a model from Assemble.
func (m *Model[T]) Config() Config { return m.config }

// Architecture returns the model's description, which must not be changed.
func (m *Model[T]) Architecture() *arch.Model { return m.arch }

// Weights returns the model's weights, to count, save or train them.
func (m *Model[T]) Weights() Weights[T] { return m.weights }

// Forward runs the model in eval mode. The result has the shape of Src, or of Tgt where there is a
// decoder. A GPT gives the logits, (batch, length, Vocab); with NoHead, or as a BERT, (batch, length, DModel).
func (m *Model[T]) Forward(in Input[T]) (tensor.Tensor[T], error) {
	var out tensor.Tensor[T]
	err := m.ForwardInto(&out, in)
	return out, err
}

// ForwardInto is Forward that reuses the memory of out. In steady state it allocates nothing.
func (m *Model[T]) ForwardInto(out *tensor.Tensor[T], in Input[T]) error {
	if out == nil {
		return errors.New("the tensor for the output is nil")
	}
	p := m.borrow()
	defer m.passes.Put(p)
	y, err := m.Apply(p, in)
	if err != nil {
		return err
	}
	dims := y.Dims()
	shape := dims[:]
	if m.unbatched(&in) {
		dims[0], dims[1] = y.Batch, y.Length
		shape = dims[1:]
	}
	out.Shape, out.Data = append(out.Shape[:0], shape...), append(out.Data[:0], y.Data...)
	return nil
}

// Trace runs the model in eval mode and returns the stages that want picks, in the order computed,
// and then "output". A nil want picks all. Attention weights are stages such as "self_attn.weights".
func (m *Model[T]) Trace(in Input[T], want func(stage string) bool) ([]op.Stage[T], error) {
	p := m.borrow()
	defer m.passes.Put(p)
	if p.Trace = want; want == nil {
		p.Trace = func(string) bool { return true }
	}
	y, err := m.Apply(p, in)
	if err != nil {
		return nil, err
	}
	return append(p.Stages(), op.Stage[T]{Name: "output", Tensor: y.Tensor()}), nil
}

// Apply resets p and runs the model on it, in p's mode. The result belongs to p. For p.InputGradient,
// the inputs are named src, tgt and memory.
func (m *Model[T]) Apply(p *op.Pass[T], in Input[T]) (*op.Value[T], error) {
	x, err := m.hidden(p, &in)
	if err != nil || m.head == nil {
		return x, err
	}
	return m.head.Apply(p, x), nil
}

// hidden runs all but the head.
func (m *Model[T]) hidden(p *op.Pass[T], in *Input[T]) (*op.Value[T], error) {
	if p == nil {
		return nil, errNoPass
	}
	layout, memoryLayout, err := m.check(in, p.Record)
	if err != nil {
		return nil, err
	}
	p.Reset()
	source := op.Masks[T]{Attention: in.SrcMask, Padding: in.SrcPadding}
	c := Context[T]{Self: source, Cache: in.Cache}
	var x *op.Value[T]
	switch {
	case m.embedding != nil && m.decodes:
		x = p.Stage("decoder.embed", m.embedding.embed(p, layout, in.TgtTokens.Data, nil, in.Cache.Len()))
	case m.embedding != nil:
		x = m.embedding.Apply(p, layout, in.Tokens.Data, in.TokenTypes.Data, in.Cache.Len())
	case m.decodes:
		x = p.Input("tgt", layout, in.Tgt.Data)
	default:
		x = p.Input("src", layout, in.Src.Data)
	}
	if m.decodes {
		c.Self = op.Masks[T]{Attention: in.TgtMask, Padding: in.TgtPadding}
		c.Cross = op.Masks[T]{Attention: in.MemoryMask, Padding: in.MemoryPadding}
	}
	c.Self.Causal = in.Causal || m.arch.Body.Causal

	switch {
	case !m.decodes || in.Cache.Len() > 0: // no memory, or the cache has it
	case m.encoder == nil:
		c.Memory = p.Input("memory", memoryLayout, in.Memory.Data)
	default:
		if m.embedding != nil {
			c.Memory = p.Stage("encoder.embed", m.embedding.embed(p, memoryLayout, in.Tokens.Data, nil, 0))
		} else {
			c.Memory = p.Input("src", memoryLayout, in.Src.Data)
		}
		c.Memory = p.Stage("encoder", m.run(m.encoder, p, c.Memory, Context[T]{Self: source}))
	}
	x = m.run(m.body, p, x, c)
	if m.encoder != nil {
		p.Stage("decoder", x)
	}
	if in.Cache != nil {
		in.Cache.advance(m, layout, in, p.Err())
	}
	return x, p.Err()
}

// borrow returns a pass in eval mode, to be put back in m.passes.
func (m *Model[T]) borrow() *op.Pass[T] {
	p, ok := m.passes.Get().(*op.Pass[T])
	if !ok {
		p, _ = op.NewPass[T](op.Options{}) // the default kernels always exist
	}
	p.Trace = nil
	return p
}

// Config describes a model whose layers follow one pattern. DModel and Heads are required, and package arch
// documents the rest. For any other model, see [Assemble].
type Config = arch.Config

type (
	// Kind says which model a Config builds.
	Kind = arch.Kind
	// Activation is the feed-forward network's nonlinearity.
	Activation = arch.Activation
	// RoPE says which features rotary embeddings turn together.
	RoPE = arch.RoPE
	// Positions is what is added to token embeddings.
	Positions = arch.Positions
	// LayerScale is a learned factor on each branch.
	LayerScale = arch.LayerScale
	// Variants are the ways in which today's models depart from torch.nn's layer.
	Variants = arch.Variants
)

// The values of those types.
const (
	EncoderLayer  = arch.EncoderLayer
	DecoderLayer  = arch.DecoderLayer
	Encoder       = arch.Encoder
	Decoder       = arch.Decoder
	Transformer   = arch.Transformer
	GPT           = arch.GPT
	BERT          = arch.BERT
	Seq2Seq       = arch.Seq2Seq
	AttentionOnly = arch.AttentionOnly

	ReLU        = arch.ReLU
	GELU        = arch.GELU
	GELUTanh    = arch.GELUTanh
	SwiGLU      = arch.SwiGLU
	SiLU        = arch.SiLU
	ReLUSquared = arch.ReLUSquared
	GeGLU       = arch.GeGLU
	GeGLUTanh   = arch.GeGLUTanh
	ReGLU       = arch.ReGLU
	Halves      = arch.Halves
	Neighbours  = arch.Neighbours
	Learned     = arch.Learned
	Sinusoidal  = arch.Sinusoidal
	NoPositions = arch.NoPositions
	PerChannel  = arch.PerChannel
	Scalar      = arch.Scalar
)
