package op

import (
	"github.com/torchparity/torchparity/goblock/internal/kernel"
	"github.com/torchparity/torchparity/goblock/tensor"
)

// KV holds the keys and values that one attention has seen. The zero KV is empty and ready.
type KV[T tensor.Float] struct {
	k, v             kernel.Heads[T]
	shape            [3]int // batch, heads, width
	length, capacity int
}

// Len returns the number of positions held. A nil KV holds none.
func (c *KV[T]) Len() int {
	if c == nil {
		return 0
	}
	return c.length
}

// Clone returns a KV with the same content in memory of its own.
func (c *KV[T]) Clone() *KV[T] {
	clone := *c
	for _, heads := range []*kernel.Heads[T]{&clone.k, &clone.v} {
		data := kernel.Alloc[T](len(heads.Data))
		copy(data, heads.Data)
		heads.Data = data
	}
	return &clone
}

// extend appends a's keys and values, if it has any, and points a at all that are held.
func (c *KV[T]) extend(e *kernel.Engine[T], a *kernel.Attention[T]) {
	shape := [3]int{a.Batch, a.KVHeads, a.Width}
	require(c.length == 0 || c.shape == shape, "the cache holds another shape")
	c.shape = shape
	if needed := c.length + a.Keys; needed > c.capacity {
		c.capacity = needed + needed/2 + 16
		c.k, c.v = c.moved(e, c.k), c.moved(e, c.v)
	}
	if a.Keys > 0 {
		e.CopyHeads(c.k.From(c.length), a.K, a.Batch, a.KVHeads, a.Keys, a.Width)
		e.CopyHeads(c.v.From(c.length), a.V, a.Batch, a.KVHeads, a.Keys, a.Width)
		c.length += a.Keys
	}
	a.K, a.V, a.Keys = c.k, c.v, c.length
}

// moved returns old's rows in new memory of the present capacity.
func (c *KV[T]) moved(e *kernel.Engine[T], old kernel.Heads[T]) kernel.Heads[T] {
	batch, heads, width := c.shape[0], c.shape[1], c.shape[2]
	larger := kernel.Dense(kernel.Alloc[T](batch*heads*c.capacity*width), heads, c.capacity, width)
	e.CopyHeads(larger, old, batch, heads, c.length, width)
	return larger
}
