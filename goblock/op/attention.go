package op

import (
	"cmp"
	"math"
	"math/bits"

	"github.com/torchparity/torchparity/goblock/internal/kernel"
	"github.com/torchparity/torchparity/goblock/tensor"
)

// Attention holds the settings of one call of Attend.
type Attention[T tensor.Float] struct {
	// Path is the dropout site, and names the stages Path.q, .k, .v, .weights and .context.
	Path           string
	Heads, KVHeads int
	Dropout        float64
	Masks[T]
	// Scale multiplies the scores, and 0 means 1/√width. Cap, if not 0, then turns each into cap·tanh(score/cap).
	Scale, Cap float64
	Distances[T]
	// Cache, if set, gains the keys and values, and the queries attend to all that it holds.
	Cache *KV[T]
}

// gatherFrom is the number of queries from which it pays to copy each head's keys and values
// together first. Left in place, a head's rows are far apart and crowd into a few cache sets.
const gatherFrom = 192

// Attend returns softmax(q·kᵀ/√width + masks)·v for each head, with the heads side by side.
// k and v may be nil if the cache holds all of them.
func (p *Pass[T]) Attend(s Attention[T], q, k, v *Value[T]) *Value[T] {
	require(s.Heads > 0 && s.KVHeads > 0 && q.Width%s.Heads == 0 && s.Heads%s.KVHeads == 0, "the heads do not divide")
	width, y := q.Width/s.Heads, p.like(q)
	a := kernel.Attention[T]{
		Batch: q.Batch, Heads: s.Heads, KVHeads: s.KVHeads, Queries: q.Length, Width: width,
		Q: q.heads(q.Data, width), Out: y.heads(y.Data, width), ScoreScale: T(cmp.Or(s.Scale, 1/math.Sqrt(float64(width)))),
		Cap: T(s.Cap), Window: s.Window,
		Causal: s.Causal, Mask: s.Attention.values, Padding: s.Padding.values,
	}
	if k != nil {
		require(k.Dims() == v.Dims() && k.Layout == v.Layout && k.Batch == q.Batch && k.Width == s.KVHeads*width,
			"the keys and values do not fit the queries")
		a.K, a.V, a.Keys = k.heads(k.Data, width), v.heads(v.Data, width), k.Length
	}
	if s.Cache != nil {
		require(!p.Record, "a pass that records cannot use a cache")
		s.Cache.extend(p.engine, &a)
	} else if a.Queries >= gatherFrom {
		a.K, a.V = p.gather(&a, a.K), p.gather(&a, a.V)
	}
	scores, mask, padding := a.Queries*a.Keys, a.Mask.Len(), a.Padding.Len()
	require(a.Keys > 0 && (!a.Causal || a.Keys >= a.Queries), "there are too few keys")
	require(mask == 0 || mask == scores || mask == a.Batch*a.Heads*scores, "the attention mask has the wrong size")
	require(padding == 0 || padding == a.Batch*a.Keys, "the padding mask has the wrong size")

	a.ByDistance = p.byDistance(&s.Distances, a.Heads, a.Queries, a.Keys)
	a.Dropout = p.dropout(s.Path, s.Dropout, tensor.Shape{a.Batch, a.Heads, a.Queries, a.Keys})
	if p.Record || p.Trace != nil {
		a.Normalisers = p.scratch(2 * q.Rows() * a.Heads)
	}
	p.engine.Attend(a)
	if p.Trace != nil {
		p.traceAttention(s.Path, a)
	}
	if p.Record {
		p.recordAttention(a, s.Distances, y, q, k, v)
	}
	return y
}

// heads views data of x's shape as heads of the given width.
func (x *Value[T]) heads(data []T, width int) kernel.Heads[T] {
	return kernel.Heads[T]{Data: data, BatchStride: x.Layout.row(1, 0) * x.Width, HeadStride: width, RowStride: x.Layout.row(0, 1) * x.Width}
}

func (p *Pass[T]) gather(a *kernel.Attention[T], from kernel.Heads[T]) kernel.Heads[T] {
	dense := kernel.Dense(p.scratch(a.Batch*a.KVHeads*a.Keys*a.Width), a.KVHeads, a.Keys, a.Width)
	p.engine.CopyHeads(dense, from, a.Batch, a.KVHeads, a.Keys, a.Width)
	return dense
}

func (p *Pass[T]) recordAttention(a kernel.Attention[T], d Distances[T], y, q, k, v *Value[T]) {
	p.record(y, func(grad []T) {
		dq, dk, dv := p.like(q).Data, p.like(k).Data, p.like(v).Data
		var dDistances []T
		if d.Table != nil {
			dDistances = p.scratch(a.Batch * len(a.ByDistance))
			clear(dDistances)
		}
		p.engine.AttendBackward(a, kernel.AttentionGradients[T]{
			Out: y.heads(grad, a.Width), Q: q.heads(dq, a.Width), K: k.heads(dk, a.Width), V: v.heads(dv, a.Width),
			ByDistance: dDistances,
		})
		p.accumulateTable(&d, dDistances, a.Heads, a.Queries, a.Keys)
		p.accumulate(q, dq)
		p.accumulate(k, dk)
		p.accumulate(v, dv)
	})
}

func (p *Pass[T]) traceAttention(path string, a kernel.Attention[T]) {
	stage := func(name string, heads, length, width int, fill func([]T)) {
		if name = path + "." + name; p.Trace(name) {
			t := tensor.New[T](a.Batch, heads, length, width)
			fill(t.Data)
			p.stages = append(p.stages, Stage[T]{name, t})
		}
	}
	copyOf := func(name string, from kernel.Heads[T], heads, length int) {
		stage(name, heads, length, a.Width, func(data []T) {
			p.engine.CopyHeads(kernel.Dense(data, heads, length, a.Width), from, a.Batch, heads, length, a.Width)
		})
	}
	copyOf("q", a.Q, a.Heads, a.Queries)
	copyOf("k", a.K, a.KVHeads, a.Keys)
	copyOf("v", a.V, a.KVHeads, a.Keys)
	stage("weights", a.Heads, a.Queries, a.Keys, func(data []T) { p.engine.Weights(data, a) })
	copyOf("context", a.Out, a.Heads, a.Queries)
}

// Mask is an attention or key padding mask, as PyTorch means it. The zero Mask is no mask.
type Mask[T tensor.Float] struct {
	shape  tensor.Shape
	values kernel.Mask[T]
}

// BoolMask hides the keys where hide is true.
func BoolMask[T tensor.Float](hide tensor.Tensor[bool]) Mask[T] {
	return Mask[T]{hide.Shape, kernel.Mask[T]{Hide: hide.Data}}
}

// FloatMask adds its values to the attention scores. -Inf hides a key.
func FloatMask[T tensor.Float](add tensor.Tensor[T]) Mask[T] {
	return Mask[T]{add.Shape, kernel.Mask[T]{Add: add.Data}}
}

// Shape returns the mask's shape.
func (m Mask[T]) Shape() tensor.Shape { return m.shape }

// Len returns the number of values that the mask holds.
func (m Mask[T]) Len() int { return m.values.Len() }

// Absent reports whether m is the zero Mask.
func (m Mask[T]) Absent() bool { return m.shape == nil && m.Len() == 0 }

// Masks are all that limits one attention. They apply together. A query that is left with no key
// gets zero weights, as on the plain path of PyTorch 2.5 and later.
type Masks[T tensor.Float] struct {
	Attention Mask[T] // (queries, keys) or (batch·heads, queries, keys)
	Padding   Mask[T] // (batch, keys)
	Causal    bool    // the queries are the last of the keys, and each sees none after itself
}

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

// Distances is what self-attention does by how far a key is from a query. The zero value does nothing.
type Distances[T tensor.Float] struct {
	// Window, if not 0, hides the keys that are this many positions away, or more. Their tiles are skipped.
	Window int
	// ALiBi lowers each score by its head's slope times the distance.
	ALiBi bool
	// Table, if not nil, is T5's relative bias, shaped (buckets, heads). Its buckets reach out to Reach, and are
	// all for the past if PastOnly is set.
	Table    *Param[T]
	Reach    int
	PastOnly bool
}

// byDistance returns the kernel's addends, or nil. Entry i of a head is for a key i - queries + 1 positions back.
func (p *Pass[T]) byDistance(d *Distances[T], heads, queries, keys int) []T {
	if !d.ALiBi && d.Table == nil {
		return nil
	}
	span := queries + keys - 1
	addends, row := p.scratch(heads*span), p.scratch(heads)
	clear(addends)
	for head := 0; d.ALiBi && head < heads; head++ {
		slope := alibiSlope(head, heads)
		for i := range span {
			addends[head*span+i] = T(-slope * math.Abs(float64(i-queries+1)))
		}
	}
	for i := 0; d.Table != nil && i < span; i++ {
		require(d.Table.shape[1] == heads, "the relative bias does not fit the heads")
		d.Table.matrix().Row(row, d.bucket(i-queries+1), 1)
		for head, value := range row {
			addends[head*span+i] += value
		}
	}
	return addends
}

// accumulateTable adds the gradients of each example's addends to that of the table, if there is one.
func (p *Pass[T]) accumulateTable(d *Distances[T], gradients []T, heads, queries, keys int) {
	if d.Table == nil {
		return
	}
	span, row, dTable := queries+keys-1, p.scratch(heads), d.Table.packed(p.runningGradient(d.Table))
	for i := range span {
		clear(row)
		for slice := range len(gradients) / span {
			row[slice%heads] += gradients[slice*span+i]
		}
		dTable.AddToRow(d.bucket(i-queries+1), row, 1)
	}
}

// alibiSlope is geometric for a power of two of heads. Further heads take every other slope of the next power.
func alibiSlope(head, heads int) float64 {
	power := 1 << (bits.Len(uint(heads)) - 1)
	if head < power {
		return math.Exp2(-8 * float64(head+1) / float64(power))
	}
	return math.Exp2(-4 * float64(2*(head-power)+1) / float64(power))
}

// bucket returns the row of the table for a key that many positions back. Half of a direction's buckets hold one
// distance each, and the others grow geometrically.
func (d *Distances[T]) bucket(back int) int {
	buckets, first := d.Table.shape[0], 0
	if !d.PastOnly {
		if buckets /= 2; back < 0 {
			first, back = buckets, -back
		}
	}
	exact := buckets / 2
	if back < exact {
		return first + max(back, 0)
	}
	// The small addend puts a distance that lies exactly on a boundary, such as 16, into the upper bucket.
	steps := math.Log(float64(back)/float64(exact))/math.Log(float64(d.Reach)/float64(exact))*float64(buckets-exact) + 1e-9
	return first + min(exact+int(steps), buckets-1)
}
