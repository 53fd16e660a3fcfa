package kernel

import (
	"math"
	"testing"

	"pgregory.net/rapid"

	"github.com/torchparity/torchparity/goblock/tensor"
)

func TestAttention(t *testing.T) { forEachSet(t, checkAttention[float32], checkAttention[float64]) }

// randomMask hides a band at each end of every row and a few keys between, and sometimes whole rows.
func randomMask[T tensor.Float](t *rapid.T, rows, keys int) Mask[T] {
	random, hide := generator(t), make([]bool, rows*keys)
	first, end := random.IntN(keys), keys-random.IntN(keys/2+1)
	for i := range hide {
		hide[i] = i%keys < first-i/keys%3 || i%keys >= end || random.IntN(8) == 0
	}
	if rapid.Bool().Draw(t, "bool") {
		return Mask[T]{Hide: hide}
	}
	add := normals[T](t, len(hide))
	for i := range add {
		if hide[i] {
			add[i] = T(math.Inf(-1))
		}
	}
	return Mask[T]{Add: add}
}

func checkAttention[T tensor.Float](t *rapid.T, set *Set[T]) {
	a := Attention[T]{Batch: size(t, "batch", 2), KVHeads: size(t, "kv heads", 2), ScoreScale: 0.3, Causal: rapid.Bool().Draw(t, "causal")}
	a.Heads, a.Queries, a.Keys, a.Width = a.KVHeads*size(t, "group", 2), size(t, "queries", 140), size(t, "keys", 220), size(t, "width", 9)
	if a.Queries*a.Keys < 1000 {
		a.Width = size(t, "width", 90)
	}
	if a.Causal {
		a.Keys = max(a.Keys, a.Queries)
	}
	if planes := rapid.SampledFrom([]int{0, 1, a.Batch * a.Heads}).Draw(t, "planes"); planes > 0 {
		a.Mask = randomMask[T](t, planes*a.Queries, a.Keys)
	}
	if rapid.Bool().Draw(t, "padded") {
		a.Padding = randomMask[T](t, a.Batch, a.Keys)
	}
	a.Dropout = NewDropout[T](rapid.SampledFrom([]float64{0, 0.3}).Draw(t, "dropout"), 5, nil)
	queries := func() Heads[T] {
		return Dense(normals[T](t, a.Batch*a.Heads*a.Queries*a.Width), a.Heads, a.Queries, a.Width)
	}
	keys := func() Heads[T] {
		return Dense(normals[T](t, a.Batch*a.KVHeads*a.Keys*a.Width), a.KVHeads, a.Keys, a.Width)
	}
	a.Q, a.K, a.V, a.Out, a.Normalisers = queries(), keys(), keys(), queries(), normals[T](t, 2*a.Batch*a.Heads*a.Queries)
	d := AttentionGradients[T]{Out: queries(), Q: queries(), K: keys(), V: keys()}

	e, weights := NewEngine(set, 2), make([]T, a.Batch*a.Heads*a.Queries*a.Keys)
	e.Attend(a)
	e.Weights(weights, a)
	e.AttendBackward(a, d)

	want := plainAttention(&a, d.Out.Data)
	agree(t, "out", want.out, a.Out.Data, 32)
	agree(t, "weights", want.weights, weights, 32)
	agree(t, "dq", want.dq, d.Q.Data, 128)
	agree(t, "dk", want.dk, d.K.Data, 128)
	agree(t, "dv", want.dv, d.V.Data, 128)
}

type attentionResults struct{ out, weights, dq, dk, dv []float64 }

// plainAttention is the textbook formula and its derivative, one query at a time.
func plainAttention[T tensor.Float](a *Attention[T], dOut []T) attentionResults {
	zeros := func(h Heads[T]) []float64 { return make([]float64, len(h.Data)) }
	r := attentionResults{out: zeros(a.Q), dq: zeros(a.Q), dk: zeros(a.K), dv: zeros(a.V)}
	for row := range a.Batch * a.Heads * a.Queries {
		batch, head := row/a.Queries/a.Heads, row/a.Queries%a.Heads
		q, kv := row*a.Width, (batch*a.KVHeads+head/(a.Heads/a.KVHeads))*a.Keys*a.Width
		weights, dWeights, total, mean := make([]float64, a.Keys), make([]float64, a.Keys), 0.0, 0.0
		for key := range weights {
			for i := range a.Width {
				weights[key] += float64(a.Q.Data[q+i]) * float64(a.K.Data[kv+key*a.Width+i]) * float64(a.ScoreScale)
			}
			if a.Mask.Len() > 0 {
				weights[key] += float64(a.Mask.addend((row*a.Keys + key) % a.Mask.Len()))
			}
			if a.Padding.Len() > 0 {
				weights[key] += float64(a.Padding.addend(batch*a.Keys + key))
			}
			if weights[key] = math.Exp(weights[key]); a.Causal && key > row%a.Queries+a.Keys-a.Queries {
				weights[key] = 0
			}
			total += weights[key]
		}
		for key := range weights {
			weights[key] /= max(total, math.SmallestNonzeroFloat64)
			kept := 1.0
			if a.Dropout.Active() {
				kept = float64(a.Dropout.factor(row*a.Keys + key))
			}
			for i := range a.Width {
				r.out[q+i] += weights[key] * kept * float64(a.V.Data[kv+key*a.Width+i])
				r.dv[kv+key*a.Width+i] += weights[key] * kept * float64(dOut[q+i])
				dWeights[key] += kept * float64(dOut[q+i]) * float64(a.V.Data[kv+key*a.Width+i])
			}
			mean += weights[key] * dWeights[key]
		}
		for key := range weights {
			dScore := weights[key] * (dWeights[key] - mean) * float64(a.ScoreScale)
			for i := range a.Width {
				r.dq[q+i] += dScore * float64(a.K.Data[kv+key*a.Width+i])
				r.dk[kv+key*a.Width+i] += dScore * float64(a.Q.Data[q+i])
			}
		}
		r.weights = append(r.weights, weights...)
	}
	return r
}
