package goblock

import (
	"errors"
	"fmt"
	"slices"

	"github.com/torchparity/torchparity/goblock/op"
	"github.com/torchparity/torchparity/goblock/tensor"
)

// Cache holds the keys and values of the tokens so far, so that a causal model can take a batch of
// sequences piece by piece and give the result of one pass. It holds cross-attention's too: Memory,
// or a Transformer's Src, is needed only the first time.
//
// The zero Cache is empty and ready. It serves one model, and one goroutine at a time.
// Once it is in use, a copy of it is an error: to fork a sequence, call Clone.
type Cache[T tensor.Float] struct {
	held          map[*Attention[T]]*op.KV[T]
	model         *Model[T]
	batch, length int
	memory        tensor.Tensor[T]
	source        tensor.Tensor[int64] // the tokens of a Seq2Seq's encoder
	broken        error

	// A copy shares what is held, and is known by its address or by a length that has fallen behind.
	self   *Cache[T]
	latest *int
}

var errCopied = errors.New("the cache was copied by value, and shares its keys with another: use Clone")

func (c *Cache[T]) isCopy() bool { return c.self != nil && (c.self != c || *c.latest != c.length) }

// Clone returns a cache that holds the same tokens and goes on by itself, as each beam of a search must.
func (c *Cache[T]) Clone() *Cache[T] {
	if c == nil {
		return nil
	}
	clone := &Cache[T]{model: c.model, batch: c.batch, length: c.length, memory: c.memory, source: c.source, broken: c.broken}
	if c.isCopy() {
		clone.self, clone.latest = c.self, c.latest // so it is refused, as c is
		return clone
	}
	for a, kv := range c.held {
		*clone.of(a) = *kv.Clone()
	}
	return clone
}

// Len returns the number of tokens of each sequence that a Model has put in. A nil Cache has none.
func (c *Cache[T]) Len() int {
	if c == nil {
		return 0
	}
	return c.length
}

func (c *Cache[T]) of(a *Attention[T]) *op.KV[T] {
	if c == nil {
		return nil
	}
	if c.held == nil {
		c.held, c.self, c.latest = map[*Attention[T]]*op.KV[T]{}, c, new(c.length)
	} else if c.isCopy() {
		panic(errCopied) // a Model has returned it by now
	}
	if c.held[a] == nil {
		c.held[a] = new(op.KV[T])
	}
	return c.held[a]
}

func (c *Cache[T]) check(m *Model[T], in *Input[T], layout op.Layout, recording bool) error {
	switch memory := m.memory(in); {
	case recording:
		return errors.New("gradients cannot be taken through a cache")
	case !in.Causal && !m.arch.Body.Causal:
		return errors.New("a cache needs Causal: otherwise new tokens would change the earlier ones")
	case c.isCopy():
		return errCopied
	case c.broken != nil:
		return fmt.Errorf("the cache was filled by a call that failed: %w", c.broken)
	case c.length == 0:
		return nil
	case c.model != m:
		return errors.New("the cache belongs to another model")
	case c.batch != layout.Batch:
		return fmt.Errorf("the input is a batch of %d, and the cache holds a batch of %d", layout.Batch, c.batch)
	case !memory.Absent() && (!memory.Shape.Equal(c.memory.Shape) || !slices.Equal(memory.Data, c.memory.Data)),
		m.encoder != nil && !in.Tokens.Absent() && !slices.Equal(in.Tokens.Data, c.source.Data):
		return errors.New("the cache holds the keys of another memory: start a new one")
	}
	return nil
}

func (c *Cache[T]) advance(m *Model[T], layout op.Layout, in *Input[T], err error) {
	if c.length == 0 {
		c.model, c.batch, c.memory = m, layout.Batch, m.memory(in).Clone()
		if m.encoder != nil {
			c.source = in.Tokens.Clone()
		}
	}
	c.length += layout.Length
	*c.latest = c.length
	c.broken = err
}
