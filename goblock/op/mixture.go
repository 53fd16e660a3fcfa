package op

import (
	"math"
	"slices"

	"github.com/torchparity/torchparity/goblock/tensor"
)

// Layer is a function of each token on its own, such as one expert.
type Layer[T tensor.Float] interface {
	Apply(p *Pass[T], x *Value[T]) *Value[T]
}

// routes is memory for lists of indices.
type routes struct{ chosen, rows []int }

// Mixture sends each token of x to the k experts with the largest logits, and adds their answers,
// weighted by the softmax of those k logits. An expert sees only its own tokens, and is not traced.
func (p *Pass[T]) Mixture(x, logits *Value[T], k int, experts []Layer[T]) *Value[T] {
	return p.mixture(x, logits, k, experts, false)
}

// PlainMixture is Mixture in which the chosen experts keep their shares of the softmax over all logits.
func (p *Pass[T]) PlainMixture(x, logits *Value[T], k int, experts []Layer[T]) *Value[T] {
	return p.mixture(x, logits, k, experts, true)
}

func (p *Pass[T]) mixture(x, logits *Value[T], k int, experts []Layer[T], overAll bool) *Value[T] {
	require(logits.Layout == x.Layout && logits.Width == len(experts) && k > 0 && k <= len(experts),
		"the logits do not fit the experts")
	trace := p.Trace
	p.Trace = nil
	shares, y := p.route(logits, k, overAll), p.like(x)
	clear(y.Data)
	for index, expert := range experts {
		rows := p.routes.rows[:0]
		for i, chosen := range p.routes.chosen {
			if chosen == index {
				rows = append(rows, i/k)
			}
		}
		if p.routes.rows = rows; len(rows) > 0 {
			mark := p.Mark()
			p.mixIn(y, expert.Apply(p, p.pick(x, Layout{Batch: 1, Length: len(rows)}, rows)), shares, index, rows)
			p.Release(mark, y)
		}
	}
	p.Trace = trace
	return y
}

// route fills p.routes.chosen with k experts for each token. It returns each expert's share of each token.
func (p *Pass[T]) route(logits *Value[T], k int, overAll bool) *Value[T] {
	shares, chosen := p.like(logits), p.routes.chosen[:0]
	clear(shares.Data)
	for row := range logits.Rows() {
		in, out, total := logits.row(logits.Data, row), shares.row(shares.Data, row), T(0)
		for range k {
			best := -1
			for expert, logit := range in {
				if !slices.Contains(chosen[row*k:], expert) && (best < 0 || logit > in[best]) {
					best = expert
				}
			}
			chosen = append(chosen, best)
		}
		for expert, logit := range in {
			if overAll || slices.Contains(chosen[row*k:], expert) {
				out[expert] = T(math.Exp(float64(logit - in[chosen[row*k]])))
				total += out[expert]
			}
		}
		for expert := range out {
			out[expert] /= total
		}
	}
	p.routes.chosen = chosen
	if p.Record {
		p.record(shares, func(grad []T) {
			dLogits := p.like(logits).Data
			for row := range logits.Rows() {
				share, g := shares.row(shares.Data, row), shares.row(grad, row)
				mean := dot(share, g)
				for expert := range share {
					logits.row(dLogits, row)[expert] = share[expert] * (g[expert] - mean)
				}
			}
			p.accumulate(logits, dLogits)
		})
	}
	return shares
}

// mixIn adds one expert's share of its answers to those rows of y.
func (p *Pass[T]) mixIn(y, answers, shares *Value[T], expert int, rows []int) {
	require(answers.Width == y.Width, "an expert must keep the width")
	for i, row := range rows {
		share, out := shares.row(shares.Data, row)[expert], y.row(y.Data, row)
		for feature, answer := range answers.row(answers.Data, i) {
			out[feature] += share * answer
		}
	}
	if !p.Record {
		return
	}
	saved := slices.Clone(rows)
	p.record(y, func(grad []T) {
		dAnswers, dShares := p.like(answers).Data, p.like(shares).Data
		clear(dShares)
		for i, row := range saved {
			share := shares.row(shares.Data, row)[expert]
			for feature, g := range y.row(grad, row) {
				answers.row(dAnswers, i)[feature] = share * g
			}
			shares.row(dShares, row)[expert] = dot(y.row(grad, row), answers.row(answers.Data, i))
		}
		p.accumulate(answers, dAnswers)
		p.accumulate(shares, dShares)
	})
}

func dot[T tensor.Float](a, b []T) T {
	var sum float64
	for i := range a {
		sum += float64(a[i]) * float64(b[i])
	}
	return T(sum)
}
