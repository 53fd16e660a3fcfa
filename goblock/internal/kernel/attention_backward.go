package kernel

import "github.com/torchparity/torchparity/goblock/tensor"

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
