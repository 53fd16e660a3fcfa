package goblock

import (
	"errors"
	"fmt"
	"slices"

	"github.com/torchparity/torchparity/goblock/arch"
	"github.com/torchparity/torchparity/goblock/op"
	"github.com/torchparity/torchparity/goblock/tensor"
)

// Generate continues each prompt by the likeliest token, count times, with a cache. It returns the
// new tokens: (batch, count) for a prompt of (batch, length), and (count) for one of (length).
// A Seq2Seq encodes the prompt, and decodes from token 0; GenerateUntil takes another start.
func (m *Model[T]) Generate(prompt tensor.Tensor[int64], count int) (tensor.Tensor[int64], error) {
	p := m.borrow()
	defer m.passes.Put(p)
	return m.GenerateOn(p, prompt, count)
}

// GenerateOn is Generate on a pass of the caller's.
func (m *Model[T]) GenerateOn(p *op.Pass[T], prompt tensor.Tensor[int64], count int) (tensor.Tensor[int64], error) {
	return m.generate(p, prompt, count, Stop{})
}

// Stop says where sequences end. The zero value ends none.
type Stop struct {
	Tokens []int64 // any of these is the last of its sequence
	Pad    int64   // follows it, while others of the batch go on
	Start  int64   // is what a Seq2Seq's decoder begins with
}

// GenerateUntil is Generate that ends once every sequence has stopped, as the transformers library does.
// So it returns at most count tokens for each, and the context needs room only for those.
func (m *Model[T]) GenerateUntil(prompt tensor.Tensor[int64], count int, stop Stop) (tensor.Tensor[int64], error) {
	p := m.borrow()
	defer m.passes.Put(p)
	return m.generate(p, prompt, count, stop)
}

func (m *Model[T]) generate(p *op.Pass[T], prompt tensor.Tensor[int64], count int, stop Stop) (tensor.Tensor[int64], error) {
	var none tensor.Tensor[int64]
	if m.head == nil || m.embedding == nil || !m.arch.Body.Causal {
		return none, errors.New("only a GPT generates, and one with no head gives no logits to generate from")
	}
	if count < 0 || count > arch.MaxSize {
		return none, fmt.Errorf("cannot generate %d tokens", count)
	}
	in := Input[T]{Tokens: prompt, Cache: new(Cache[T])}
	layout, err := m.tokenLayout(prompt, in.TokenTypes, 0)
	if err != nil {
		return none, err
	}
	latest, fed := tensor.New[int64](layout.Batch, 1), &in.Tokens
	if m.decodes {
		in.Tokens.Shape, fed, layout.Length = tensor.Shape{layout.Batch, layout.Length}, &in.TgtTokens, 1
		in.TgtTokens = tensor.Of(slices.Repeat([]int64{stop.Start}, layout.Batch), layout.Batch, 1)
	}
	if err := m.checkContext(layout.Length + count - 1); err != nil && len(stop.Tokens) == 0 {
		return none, err
	}

	rows := make([][]int64, layout.Batch)
	ended := make([]bool, layout.Batch)
	for len(rows[0]) < count && slices.Contains(ended, false) {
		x, err := m.hidden(p, &in)
		if err != nil {
			return none, err
		}
		logits := m.head.Apply(p, p.Last(x))
		for example := range layout.Batch {
			token := argmax(logits.Data[example*logits.Width:][:logits.Width])
			if latest.Data[example] = token; ended[example] {
				token = stop.Pad // which need not be in the vocabulary, so it is not fed back
			}
			rows[example] = append(rows[example], token)
			ended[example] = ended[example] || slices.Contains(stop.Tokens, token)
		}
		*fed = latest
	}
	tokens := tensor.New[int64](layout.Batch, len(rows[0]))
	copy(tokens.Data, slices.Concat(rows...))
	tokens.Shape = tokens.Shape[2-len(prompt.Shape):]
	return tokens, nil
}

// argmax returns the first of the largest, as torch.argmax does.
func argmax[T tensor.Float](values []T) int64 {
	best, largest := 0, values[0]
	for i, value := range values {
		if value > largest {
			best, largest = i, value
		}
	}
	return int64(best)
}
