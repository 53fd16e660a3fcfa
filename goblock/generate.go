package goblock

import (
	"fmt"

	"github.com/torchparity/torchparity/goblock/op"
	"github.com/torchparity/torchparity/goblock/tensor"
)

// Generate continues each prompt by the likeliest token, count times, with a cache. It returns the
// new tokens: (batch, count) for a prompt of (batch, length), and (count) for one of (length).
func (m *Model[T]) Generate(prompt tensor.Tensor[int64], count int) (tensor.Tensor[int64], error) {
	p := m.borrow()
	defer m.passes.Put(p)
	return m.GenerateOn(p, prompt, count)
}

// GenerateOn is Generate on a pass of the caller's.
func (m *Model[T]) GenerateOn(p *op.Pass[T], prompt tensor.Tensor[int64], count int) (tensor.Tensor[int64], error) {
	var none tensor.Tensor[int64]
	if m.head == nil {
		return none, fmt.Errorf("only a GPT generates, and this model is of kind %s", m.config.Kind)
	}
	if count < 0 || count > maxSize {
		return none, fmt.Errorf("cannot generate %d tokens", count)
	}
	in := Input[T]{Tokens: prompt, Cache: new(Cache[T])}
	layout, err := m.tokenLayout(&in)
	if err != nil {
		return none, err
	}
	if err := m.checkContext(layout.Length + count - 1); err != nil {
		return none, err
	}

	tokens, latest := tensor.New[int64](layout.Batch, count), tensor.New[int64](layout.Batch, 1)
	for step := range count {
		x, err := m.hidden(p, &in)
		if err != nil {
			return none, err
		}
		logits := m.head.Apply(p, p.Last(x))
		for example := range layout.Batch {
			latest.Data[example] = argmax(logits.Data[example*logits.Width:][:logits.Width])
			tokens.Data[example*count+step] = latest.Data[example]
		}
		in.Tokens = latest
	}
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
