package goblock

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/torchparity/torchparity/goblock/op"
	"github.com/torchparity/torchparity/goblock/tensor"
)

// Input holds the arguments of PyTorch's forward. Leave out what the model does not take:
//
//	EncoderLayer, Encoder   Src, SrcMask, SrcPadding
//	DecoderLayer, Decoder   Tgt, Memory, TgtMask, TgtPadding, MemoryMask, MemoryPadding
//	Transformer             Src, Tgt and all six masks
//	GPT, BERT               Tokens, SrcMask, SrcPadding; for BERT, TokenTypes
//	Seq2Seq                 Tokens for the encoder, TgtTokens for the decoder, and all six masks
type Input[T tensor.Float] struct {
	// These are (length, batch, DModel), with BatchFirst (batch, length, DModel), or (length, DModel).
	Src, Tgt, Memory tensor.Tensor[T]
	// These are (batch, length) or (length).
	Tokens, TokenTypes, TgtTokens tensor.Tensor[int64]
	// These are (queries, keys) or (batch·Heads, queries, keys).
	SrcMask, TgtMask, MemoryMask op.Mask[T]
	// The key padding masks are (batch, keys), or (keys) for one sequence.
	SrcPadding, TgtPadding, MemoryPadding op.Mask[T]

	// Causal hides later tokens from self-attention (the decoder's, in a Transformer). Unlike
	// PyTorch's is_causal it is no hint: it needs no mask, and applies on top of any. A GPT is always causal.
	Causal bool
	// Cache, if set, holds the earlier tokens of the sequences. Masks then count those among the keys.
	Cache *Cache[T]
}

// memory returns the input that cross-attention's keys and values come from.
func (m *Model[T]) memory(in *Input[T]) tensor.Tensor[T] {
	if m.encoder != nil {
		return in.Src
	}
	return in.Memory
}

func (m *Model[T]) unbatched(in *Input[T]) bool {
	return len(in.Tokens.Shape) == 1 || len(in.TgtTokens.Shape) == 1 || len(in.Tgt.Shape) == 2 || len(in.Src.Shape) == 2
}

// check returns the layouts of the main input and of the memory, or what is wrong with in.
func (m *Model[T]) check(in *Input[T], recording bool) (layout, memory op.Layout, err error) {
	if err := m.checkUnused(in); err != nil {
		return layout, memory, err
	}
	switch {
	case m.embedding != nil && m.decodes:
		layout, err = m.tokenLayout(in.TgtTokens, in.TokenTypes, in.Cache.Len())
	case m.embedding != nil:
		layout, err = m.tokenLayout(in.Tokens, in.TokenTypes, in.Cache.Len())
	case m.decodes:
		layout, err = m.layout("tgt", in.Tgt)
	default:
		layout, err = m.layout("src", in.Src)
	}
	if err == nil && in.Cache != nil {
		err = in.Cache.check(m, in, layout, recording)
	}
	if err != nil {
		return layout, memory, err
	}
	keys := in.Cache.Len() + layout.Length
	if !m.decodes {
		return layout, memory, m.checkMasks("src", in.SrcMask, in.SrcPadding, layout, keys)
	}

	if memory, err = m.memoryLayout(in, layout); err != nil {
		return layout, memory, err
	}
	return layout, memory, cmp.Or(
		m.checkMasks("src", in.SrcMask, in.SrcPadding, memory, memory.Length),
		m.checkMasks("tgt", in.TgtMask, in.TgtPadding, layout, keys),
		m.checkMasks("memory", in.MemoryMask, in.MemoryPadding, layout, memory.Length),
	)
}

// memoryLayout returns the layout of what the decoder attends to, which must have the decoder's batch.
func (m *Model[T]) memoryLayout(in *Input[T], own op.Layout) (memory op.Layout, err error) {
	name, source, tokens := "memory", m.memory(in), in.Tokens
	if in.Cache.Len() > 0 {
		source, tokens = in.Cache.memory, in.Cache.source
	}
	if m.embedding != nil {
		if memory, err = m.tokenLayout(tokens, in.TokenTypes, 0); err == nil && (memory.Batch != own.Batch || len(tokens.Shape) != len(in.TgtTokens.Shape)) {
			err = fmt.Errorf("the encoder's tokens have shape %v and the decoder's %v: their batches differ", tokens.Shape, in.TgtTokens.Shape)
		}
		return memory, err
	}
	if m.encoder != nil {
		name = "src"
	}
	if memory, err = m.layout(name, source); err == nil && (memory.Batch != own.Batch || len(source.Shape) != len(in.Tgt.Shape)) {
		err = fmt.Errorf("%s has shape %v and tgt has shape %v: with BatchFirst %t, their batches differ",
			name, source.Shape, in.Tgt.Shape, m.arch.BatchFirst)
	}
	return memory, err
}

func (m *Model[T]) checkUnused(in *Input[T]) error {
	encodes, tokens := !m.decodes || m.encoder != nil, m.embedding != nil
	for _, field := range [...]struct {
		name          string
		absent, taken bool
	}{
		{"Src", in.Src.Absent(), encodes && !tokens},
		{"SrcMask or SrcPadding", in.SrcMask.Absent() && in.SrcPadding.Absent(), encodes},
		{"Tgt", in.Tgt.Absent(), m.decodes && !tokens},
		{"TgtTokens", in.TgtTokens.Absent(), m.decodes && tokens},
		{"TgtMask or TgtPadding", in.TgtMask.Absent() && in.TgtPadding.Absent(), m.decodes},
		{"Memory", in.Memory.Absent(), !encodes},
		{"MemoryMask or MemoryPadding", in.MemoryMask.Absent() && in.MemoryPadding.Absent(), m.decodes},
		{"Tokens", in.Tokens.Absent(), tokens},
		{"TokenTypes", in.TokenTypes.Absent(), tokens && m.embedding.types != nil},
	} {
		if !field.absent && !field.taken {
			return fmt.Errorf("this model takes no %s", field.name)
		}
	}
	return nil
}

func (m *Model[T]) layout(name string, t tensor.Tensor[T]) (op.Layout, error) {
	l, c, rank := op.Layout{Batch: 1, BatchFirst: m.arch.BatchFirst}, m.arch, len(t.Shape)
	if rank < 2 || rank > 3 || t.Shape[rank-1] != c.Width || slices.Min(t.Shape) < 1 {
		order := "length, batch"
		if c.BatchFirst {
			order = "batch, length"
		}
		return l, fmt.Errorf("%s has shape %v, and the model needs [%s, %d] or [length, %[4]d], with no size 0", name, t.Shape, order, c.Width)
	}
	if err := t.Validate(); err != nil {
		return l, fmt.Errorf("%s: %w", name, err)
	}
	switch {
	case rank == 2:
		l.Length = t.Shape[0]
	case c.BatchFirst:
		l.Batch, l.Length = t.Shape[0], t.Shape[1]
	default:
		l.Length, l.Batch = t.Shape[0], t.Shape[1]
	}
	return l, nil
}

// tokenLayout checks tokens that follow some earlier ones.
func (m *Model[T]) tokenLayout(ids, types tensor.Tensor[int64], earlier int) (op.Layout, error) {
	if rank := len(ids.Shape); rank < 1 || rank > 2 || len(ids.Data) == 0 {
		return op.Layout{}, fmt.Errorf("tokens have shape %v, and the model needs [batch, length] or [length], with no size 0", ids.Shape)
	}
	if err := checkIDs("tokens", ids, m.arch.Embedding.Tokens.Rows); err != nil {
		return op.Layout{}, err
	}
	length := ids.Shape[len(ids.Shape)-1]
	l := op.Layout{Batch: len(ids.Data) / length, Length: length, BatchFirst: true}
	if !types.Absent() {
		if !types.Shape.Equal(ids.Shape) {
			return l, fmt.Errorf("token types have shape %v, and the tokens %v", types.Shape, ids.Shape)
		}
		if err := checkIDs("token types", types, m.arch.Embedding.Types.Rows); err != nil {
			return l, err
		}
	}
	return l, m.checkContext(earlier + length)
}

func (m *Model[T]) checkContext(length int) error {
	if m.arch.Embedding.Context > 0 && length > m.arch.Embedding.Context {
		return fmt.Errorf("the sequence has %d tokens, and the model's context is %d", length, m.arch.Embedding.Context)
	}
	return nil
}

func checkIDs(name string, ids tensor.Tensor[int64], limit int) error {
	if err := ids.Validate(); err != nil {
		return fmt.Errorf("%s: %w", name, err)
	}
	for i, id := range ids.Data {
		if id < 0 || id >= int64(limit) {
			return fmt.Errorf("%s%v is %d, and the model knows 0 to %d", name, ids.Shape.Index(i), id, limit-1)
		}
	}
	return nil
}

func (m *Model[T]) checkMasks(name string, mask, padding op.Mask[T], queries op.Layout, keys int) error {
	batch, length, planes := queries.Batch, queries.Length, queries.Batch*m.heads
	if !mask.Absent() && !fits(mask, length, keys) && !fits(mask, planes, length, keys) {
		return maskError(name+"_mask", mask, fmt.Sprintf("%v or %v", tensor.Shape{length, keys}, tensor.Shape{planes, length, keys}))
	}
	if !padding.Absent() && !fits(padding, batch, keys) && (batch > 1 || !fits(padding, keys)) {
		return maskError(name+"_key_padding_mask", padding, tensor.Shape{batch, keys}.String())
	}
	return nil
}

func fits[T tensor.Float](mask op.Mask[T], shape ...int) bool {
	return mask.Shape().Equal(shape) && mask.Len() == mask.Shape().Len()
}

func maskError[T tensor.Float](name string, mask op.Mask[T], want string) error {
	return fmt.Errorf("%s has shape %v and %d values, and the model needs %s", name, mask.Shape(), mask.Len(), want)
}
