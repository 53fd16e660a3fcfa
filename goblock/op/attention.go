package op

import (
	"cmp"
	"math"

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
