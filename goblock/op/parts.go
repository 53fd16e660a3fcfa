package op

import (
	"github.com/torchparity/torchparity/goblock/internal/kernel"
	"github.com/torchparity/torchparity/goblock/tensor"
)

// Examples is a run of Count examples, from First on, in a batch of Batch.
type Examples struct{ First, Count, Batch int }

// Batched is a computation in which no example affects another, and which keeps its input's shape.
type Batched[T tensor.Float] interface {
	// Part computes the result for some examples, with Slice and Masks.Slice to get their inputs.
	Part(p *Pass[T], e Examples) *Value[T]
}

// split is the job of ByExample. Each worker has a pass of its own, with one thread.
type split[T tensor.Float] struct {
	f      Batched[T]
	y      *Value[T]
	count  int // examples in a task
	passes []*Pass[T]
}

const (
	partRows = 256 // enough tokens to pay for reading the weights again, and few enough to stay in cache
	// With fewer weights than this in a layer, each core keeps all of them at hand.
	cachedWeights = 256 << 10
)

// ByExample runs f on x's batch. Where that is faster, each thread takes whole examples through all
// of f, and the threads meet once instead of at every operation. The result is the same either way.
// weights is the number of parameters in one of f's layers.
func (p *Pass[T]) ByExample(x *Value[T], weights int, f Batched[T]) *Value[T] {
	threads := p.Threads()
	count := min(max(partRows/x.Length, 1), (x.Batch+threads-1)/threads)
	tasks := (x.Batch + count - 1) / count
	// The busiest thread's share, against an even one.
	uneven := float64((tasks+threads-1)/threads*count*threads) / float64(x.Batch)
	pays := weights <= cachedWeights && x.Length <= partRows && uneven < 1.4 || tasks >= 4*threads && uneven < 1.05
	if !pays || threads == 1 || tasks == 1 || !p.infers() {
		return f.Part(p, Examples{Count: x.Batch, Batch: x.Batch})
	}
	s := &p.split
	for len(s.passes) < threads {
		s.passes = append(s.passes, &Pass[T]{engine: kernel.NewEngine(p.engine.Set, 1)})
	}
	s.f, s.y, s.count = f, p.like(x), count
	p.engine.Run(s, tasks, x.Rows()*weights)
	return s.y
}

func (s *split[T]) Do(task, worker int) {
	p, e := s.passes[worker], Examples{First: task * s.count, Batch: s.y.Batch}
	p.used, e.Count = 0, min(s.count, e.Batch-e.First)
	part := s.f.Part(p, e)
	eachToken(part, s.y, e, func(inPart, inWhole []T) { copy(inWhole, inPart) })
}

// Slice returns some examples of x, which may be nil or belong to another pass.
func (p *Pass[T]) Slice(x *Value[T], e Examples) *Value[T] {
	if x == nil || e.Count == e.Batch {
		return x
	}
	require(!p.Record, "a pass that records cannot slice")
	layout := Layout{Batch: e.Count, Length: x.Length, BatchFirst: x.BatchFirst}
	if x.BatchFirst {
		return p.Input("", layout, cut(x.Data, e))
	}
	part := p.value(layout, x.Width)
	eachToken(part, x, e, func(inPart, inWhole []T) { copy(inPart, inWhole) })
	return part
}

func eachToken[T tensor.Float](part, whole *Value[T], e Examples, visit func(inPart, inWhole []T)) {
	for example := range e.Count {
		for position := range part.Length {
			visit(part.row(part.Data, part.Layout.row(example, position)),
				whole.row(whole.Data, whole.Layout.row(e.First+example, position)))
		}
	}
}

// Slice returns the masks of some examples.
func (m Masks[T]) Slice(e Examples) Masks[T] {
	if len(m.Attention.shape) == 3 {
		m.Attention.values = cutMask(m.Attention.values, e)
	}
	m.Padding.values = cutMask(m.Padding.values, e)
	return m
}

func cutMask[T tensor.Float](m kernel.Mask[T], e Examples) kernel.Mask[T] {
	return kernel.Mask[T]{Hide: cut(m.Hide, e), Add: cut(m.Add, e)}
}

// cut returns some examples' part of data whose outermost dimension is the batch.
func cut[E any](data []E, e Examples) []E {
	each := len(data) / e.Batch
	return data[e.First*each:][:e.Count*each]
}

// Last returns the last token of each sequence.
func (p *Pass[T]) Last(x *Value[T]) *Value[T] {
	p.routes.rows = p.routes.rows[:0]
	for example := range x.Batch {
		p.routes.rows = append(p.routes.rows, x.Layout.row(example, x.Length-1))
	}
	return p.pick(x, Layout{Batch: x.Batch, Length: 1, BatchFirst: x.BatchFirst}, p.routes.rows)
}

// pieceRows is how many tokens each thread gets of one piece.
const pieceRows = 384

// ByToken returns f(x), for an f that treats each token on its own and keeps the width. A long input goes
// through f in pieces, so that f's wide hidden layer takes a bounded amount of memory and stays in cache.
func (p *Pass[T]) ByToken(x *Value[T], f func(*Value[T]) *Value[T]) *Value[T] {
	pieces := x.Rows() / (pieceRows * p.Threads())
	if pieces < 2 || !p.infers() {
		return f(x)
	}
	y := p.like(x)
	mark := p.Mark()
	for piece := range pieces {
		first, end := piece*x.Rows()/pieces, (piece+1)*x.Rows()/pieces
		part := f(p.Input("", Layout{Batch: 1, Length: end - first}, x.Data[first*x.Width:end*x.Width]))
		require(part.Width == x.Width, "ByToken needs a function that keeps the width")
		to, from := kernel.Rows(y.Data, y.Width).At(first, 0), kernel.Rows(part.Data, y.Width)
		p.engine.Apply(p.engine.Scale, end-first, y.Width, to, from, kernel.Matrix[T]{})
		p.Release(mark, y)
	}
	return y
}

// pick returns some distinct rows of x.
func (p *Pass[T]) pick(x *Value[T], layout Layout, rows []int) *Value[T] {
	y := p.value(layout, x.Width)
	for i, row := range rows {
		copy(y.row(y.Data, i), x.row(x.Data, row))
	}
	if p.Record {
		saved := append([]int(nil), rows...)
		p.record(y, func(grad []T) {
			dx := p.like(x).Data
			clear(dx)
			for i, row := range saved {
				copy(x.row(dx, row), y.row(grad, i))
			}
			p.accumulate(x, dx)
		})
	}
	return y
}
