package kernel

import (
	"math"

	"github.com/torchparity/torchparity/goblock/tensor"
)

// keyBlock is how many keys' scores exist at once. Blocks start at multiples of it, so that a query
// sums in the same order whichever other queries come with it.
const keyBlock = 96

// Attention describes softmax(Q·Kᵀ·ScoreScale + masks)·V. A query that sees no key gives zeros.
type Attention[T tensor.Float] struct {
	Batch, Heads, KVHeads, Queries, Keys, Width int

	Q, K, V, Out Heads[T]
	ScoreScale   T
	Causal       bool    // the queries are the last of the keys, and each sees none after itself
	Mask         Mask[T] // (queries, keys) or (batch·heads, queries, keys)
	Padding      Mask[T] // (batch, keys)
	Dropout      Dropout[T]
	// Cap, if not 0, turns a score into Cap·tanh(score/Cap) before anything is added to it.
	Cap T
	// Window, if not 0, hides the keys that are this many positions from a query, or more.
	Window int
	// ByDistance, if set, has a row of Queries + Keys - 1 addends for each head. That of query i and key k is at
	// i - k + Keys - 1.
	ByDistance []T

	// Normalisers, if set, has room for 2 numbers for each query of each head. Attend writes there
	// what Weights and AttendBackward need to get the weights back.
	Normalisers []T
}

// attentionJob works on scores transposed, keys down and a panel of queries across. Then the softmax
// needs no sums across lanes, vectors are full at any head width, and K and V are read in place.
// A task is one block of queries of one head.
type attentionJob[T tensor.Float] struct {
	*Engine[T]
	Attention[T]
	blocks int // of queries
}

// queryBlock is a panel of queries of one head, with the scratch memory that serves it.
type queryBlock[T tensor.Float] struct {
	batch, head, kvHead, first, count int
	keys                              keyRange
	mask                              Matrix[T]
	q, scores                         Matrix[T] // (width, queries) and (keyBlock, queries)
	slopes                            Matrix[T] // of the cap at each score, if a backward pass wants them
	spare                             []T
}

// take cuts a matrix of panel-wide rows from the block's scratch memory.
func (b *queryBlock[T]) take(rows int) Matrix[T] {
	width := panelWidth[T]()
	m := Rows(b.spare[:rows*width], width)
	b.spare = b.spare[rows*width:]
	return m
}

// begin makes a the current attention, with spareRows more panel rows of scratch memory for each block.
func (e *Engine[T]) begin(a Attention[T], spareRows int) (j *attentionJob[T], work int) {
	e.reserve((a.Width + keyBlock + spareRows) * panelWidth[T]())
	e.attention = attentionJob[T]{e, a, ceilDiv(a.Queries, panelWidth[T]())}
	e.masks.prepare(&e.attention)
	return &e.attention, a.Batch * a.Heads * ceilDiv(a.Queries, lineWidth[T]()) * (a.Keys + 16) * (2*a.Width + 20)
}

func (j *attentionJob[T]) block(task, worker int) queryBlock[T] {
	b := queryBlock[T]{batch: task / j.blocks / j.Heads, head: task / j.blocks % j.Heads, spare: j.scratch[worker]}
	b.kvHead, b.first = b.head/(j.Heads/j.KVHeads), task%j.blocks*panelWidth[T]()
	b.count, b.keys = min(panelWidth[T](), j.Queries-b.first), keyRange{0, j.Keys}
	if j.Causal {
		b.keys.end = j.Keys - j.Queries + b.first + b.count
	}
	if position := j.Keys - j.Queries + b.first; j.Window > 0 {
		b.keys = b.keys.and(keyRange{position - j.Window + 1, position + b.count - 1 + j.Window})
	}
	if m := &j.masks; m.planes > 0 {
		index := task % (m.planes * j.blocks)
		b.keys, b.mask = b.keys.and(m.ranges[index]), m.panel(index)
	}
	if j.Padding.Len() > 0 {
		b.keys = b.keys.and(j.masks.unpadded[b.batch])
	}
	b.q, b.scores = b.take(j.Width), b.take(keyBlock)
	j.transpose(b.count, j.Width, b.q, j.Q.at(b.batch, b.head, b.first))
	j.Scale(j.Width, b.count, b.q, b.q, Matrix[T]{}, Matrix[T]{}, j.ScoreScale)
	return b
}

// score fills b.scores for the keys from key to the end of their block, and returns how many those are.
func (j *attentionJob[T]) score(b *queryBlock[T], key int) int {
	keys := min(b.keys.end, key/keyBlock*keyBlock+keyBlock) - key
	k := j.K.at(b.batch, b.kvHead, key)
	if j.Cap == 0 {
		j.tile(keys, b.count, j.Width, b.scores, k, 1, b.q, b.mask.At(key, 0), Repeated(k.Data))
	} else {
		j.tile(keys, b.count, j.Width, b.scores, k, 1, b.q, Matrix[T]{}, Repeated(k.Data))
		j.capScores(b, key, keys)
	}
	if j.ByDistance != nil || j.Window > 0 {
		j.addDistances(b, key, keys)
	}
	if diagonal := j.Keys - j.Queries + b.first - key; j.Causal && diagonal+1 < keys {
		from := max(diagonal+1, 0)
		late := b.scores.At(from, 0)
		j.Add(keys-from, b.count, late, late, j.masks.triangle.At(from-diagonal, 0), Matrix[T]{}, 0)
	}
	if j.Padding.Len() > 0 {
		for i := range keys {
			if addend := j.Padding.addend(b.batch*j.Keys + key + i); addend != 0 {
				for query := range b.count {
					b.scores.Data[i*b.scores.Stride+query] += addend
				}
			}
		}
	}
	return keys
}

// row returns the index of a block's first query among all (batch, heads, queries).
func (j *attentionJob[T]) row(b *queryBlock[T]) int {
	return (b.batch*j.Heads+b.head)*j.Queries + b.first
}

// drop sets dst to the transposed weights of keys keys with dropout applied.
func (j *attentionJob[T]) drop(b *queryBlock[T], key, keys int, dst, weights Matrix[T]) {
	for query := range b.count {
		index := (j.row(b)+query)*j.Keys + key
		for i := range keys {
			dst.Data[i*dst.Stride+query] = weights.Data[i*weights.Stride+query] * j.Dropout.factor(index+i)
		}
	}
}

// normalisers returns the largest score of each query and its sum of exp(score - largest).
func (j *attentionJob[T]) normalisers(b *queryBlock[T]) (top, sum []T) {
	both := j.Normalisers[2*j.row(b):]
	return both[:b.count], both[b.count : 2*b.count]
}

// Attend fills a.Out, with an online softmax, in memory that does not grow with the length.
func (e *Engine[T]) Attend(a Attention[T]) {
	j, work := e.begin(a, a.Width+3)
	e.team.run(j, a.Batch*a.Heads*j.blocks, work)
}

func (j *attentionJob[T]) Do(task, worker int) {
	b := j.block(task, worker)
	out, top, sum, fade := b.take(j.Width), b.take(1), b.take(1), b.take(1)
	fill(top.Data[:b.count], lowest[T]()) // finite, so that a hidden score less top is not NaN
	clear(sum.Data)

	var none, sofar Matrix[T]
	for key := b.keys.first; key < b.keys.end; {
		keys := j.score(&b, key)
		j.softmax(keys, b.count, b.scores, top, sum, fade)
		if j.Dropout.Active() {
			j.drop(&b, key, keys, b.scores, b.scores)
		}
		if sofar.Data != nil {
			j.Mul(j.Width, b.count, out, out, Repeated(fade.Data), none, 0)
		}
		v := j.V.at(b.batch, b.kvHead, key)
		j.tile(j.Width, b.count, keys, out, Rows(v.Data, 1), v.Stride, b.scores, sofar, Repeated(v.Data))
		key, sofar = key+keys, out
	}
	if sofar.Data == nil {
		clear(out.Data)
	}
	for i, total := range sum.Data[:b.count] {
		if total == 0 { // no key was visible
			sum.Data[i] = 1
		}
	}
	j.Div(j.Width, b.count, out, out, Repeated(sum.Data), none, 0)
	j.transpose(j.Width, b.count, j.Out.at(b.batch, b.head, b.first), out)
	if j.Normalisers != nil {
		savedTop, savedSum := j.normalisers(&b)
		copy(savedTop, top.Data)
		copy(savedSum, sum.Data)
	}
}

func lowest[T tensor.Float]() T {
	largest := math.MaxFloat64
	if sizeOf[T]() == 4 {
		largest = math.MaxFloat32
	}
	return T(-largest)
}

// weigh is score followed by the softmax that Attend found.
func (j *attentionJob[T]) weigh(b *queryBlock[T], key int) int {
	keys := j.score(b, key)
	top, sum := j.normalisers(b)
	j.Weight(keys, b.count, b.scores, b.scores, Repeated(top), Repeated(sum), 0)
	return keys
}

// Weights writes the weights of an attention that Attend has run, before dropout, to
// zeroed memory of shape (batch, heads, queries, keys).
func (e *Engine[T]) Weights(dst []T, a Attention[T]) {
	j, work := e.begin(a, 0)
	e.team.run(funcJob(func(task, worker int) {
		b := j.block(task, worker)
		for key := b.keys.first; key < b.keys.end; {
			keys := j.weigh(&b, key)
			j.transpose(keys, b.count, Rows(dst, a.Keys).At(j.row(&b), key), b.scores)
			key += keys
		}
	}), a.Batch*a.Heads*j.blocks, work)
}

// capScores applies the soft cap to b.scores, and then adds any mask.
func (j *attentionJob[T]) capScores(b *queryBlock[T], key, keys int) {
	for i := range keys {
		scores := b.scores.row(i, b.count)
		for query, score := range scores {
			tanh := math.Tanh(float64(score / j.Cap))
			if scores[query] = j.Cap * T(tanh); b.slopes.Data != nil {
				b.slopes.row(i, b.count)[query] = T(1 - tanh*tanh)
			}
		}
	}
	if b.mask.Data != nil {
		j.Add(keys, b.count, b.scores, b.scores, b.mask.At(key, 0), Matrix[T]{}, 0)
	}
}

// distances returns the part of an array shaped as ByDistance that belongs to one key and b's queries.
func (j *attentionJob[T]) distances(all []T, b *queryBlock[T], key int) Matrix[T] {
	return Repeated(all[b.head*(j.Queries+j.Keys-1)+b.first-key+j.Keys-1:])
}

// addDistances adds to b.scores what depends on how far a key is from a query. Most keys that a window hides were
// never scored, and only those at its edges are left.
func (j *attentionJob[T]) addDistances(b *queryBlock[T], key, keys int) {
	for i := range keys {
		row := b.scores.At(i, 0)
		if j.ByDistance != nil {
			j.Add(1, b.count, row, row, j.distances(j.ByDistance, b, key+i), Matrix[T]{}, 0)
		}
		if same := key + i - (j.Keys - j.Queries + b.first); j.Window > 0 { // the query at the key's own position
			fill(row.Data[:min(max(same-j.Window+1, 0), b.count)], T(math.Inf(-1)))
			fill(row.Data[min(max(same+j.Window, 0), b.count):b.count], T(math.Inf(-1)))
		}
	}
}

// AttentionGradients holds the gradient that comes in (Out) and those that go on.
type AttentionGradients[T tensor.Float] struct {
	Out, Q, K, V Heads[T]
	// ByDistance, if set, is zeros shaped as Attention.ByDistance, once for each example.
	ByDistance []T
}

// AttendBackward sets the gradients of the inputs of an attention that Attend has run. It computes
// the weights again, block by block. A task is one head of keys, so no two add to the same place.
func (e *Engine[T]) AttendBackward(a Attention[T], d AttentionGradients[T]) {
	wide := roundUp(a.Width, lineWidth[T]())
	j, work := e.begin(a, 2*a.Width+2*wide+3*keyBlock+1)
	blocks := a.Heads / a.KVHeads * j.blocks
	e.team.run(funcJob(func(task, worker int) {
		dk, dv := d.K.at(task/a.KVHeads, task%a.KVHeads, 0), d.V.at(task/a.KVHeads, task%a.KVHeads, 0)
		for key := range a.Keys {
			clear(dk.row(key, a.Width))
			clear(dv.row(key, a.Width))
		}
		for block := range blocks {
			b := j.block(task*blocks+block, worker)
			each := len(d.ByDistance) / a.Batch
			j.backward(&b, d.Out.at(b.batch, b.head, b.first), d.Q.at(b.batch, b.head, b.first), dk, dv, d.ByDistance[b.batch*each:][:each])
		}
	}), a.Batch*a.KVHeads, 3*work)
}

func (j *attentionJob[T]) backward(b *queryBlock[T], dOut, dq, dk, dv Matrix[T], dDistances []T) {
	var none Matrix[T]
	width, scale := j.Width, j.ScoreScale

	// As right operands, the queries and dOut need rows of whole vectors.
	wide := roundUp(width, lineWidth[T]())
	qRows, dOutRows := Rows(b.take(wide).Data, wide), Rows(b.take(wide).Data, wide)
	j.Scale(b.count, width, qRows, j.Q.at(b.batch, b.head, b.first), none, none, scale)
	j.Scale(b.count, width, dOutRows, dOut, none, none, 1)

	// The softmax's backward subtracts each query's mean gradient, which is dOut·Out.
	dOutT, dqT, mean := b.take(width), b.take(width), Repeated(b.take(1).Data)
	j.transpose(b.count, width, dOutT, dOut)
	j.transpose(b.count, width, dqT, j.Out.at(b.batch, b.head, b.first))
	clear(mean.Data)
	j.MulAdd(width, b.count, mean, dOutT, dqT, mean, 0)
	clear(dqT.Data)

	dScores, dropped, idle := b.take(keyBlock), b.take(keyBlock), Repeated(b.q.Data)
	b.slopes = b.take(keyBlock)
	for key := b.keys.first; key < b.keys.end; {
		keys := j.weigh(b, key)
		k, v, weights := j.K.at(b.batch, b.kvHead, key), j.V.at(b.batch, b.kvHead, key), b.scores
		j.tile(keys, b.count, width, dScores, v, 1, dOutT, none, idle)
		if j.Dropout.Active() {
			j.drop(b, key, keys, dScores, dScores)
			j.drop(b, key, keys, dropped, b.scores)
			weights = dropped
		}
		j.MulDiff(keys, b.count, dScores, b.scores, dScores, mean, 0)
		for i := 0; i < keys && len(dDistances) > 0; i++ {
			sums := j.distances(dDistances, b, key+i)
			j.Add(1, b.count, sums, sums, dScores.At(i, 0), none, 0)
		}
		if j.Cap != 0 {
			j.Mul(keys, b.count, dScores, dScores, b.slopes, none, 0)
		}
		j.tile(keys, width, b.count, dv.At(key, 0), weights, 1, dOutRows, dv.At(key, 0), idle)
		j.tile(keys, width, b.count, dk.At(key, 0), dScores, 1, qRows, dk.At(key, 0), idle)
		j.tile(width, b.count, keys, dqT, Rows(k.Data, 1), k.Stride, dScores, dqT, idle)
		key += keys
	}
	j.Scale(width, b.count, dqT, dqT, none, none, scale)
	j.transpose(width, b.count, dq, dqT)
}
