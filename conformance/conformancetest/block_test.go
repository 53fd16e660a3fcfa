package conformancetest_test

import (
	"math"
	"slices"
)

// Block stands for a user's own: a pre-norm GELU encoder layer on one sequence, with matrices kept as (in, out).
type Block struct {
	Width, Heads                         int
	Eps                                  float64
	Q, K, V, Out, Up, Down, Norm1, Norm2 Layer
}

type Layer struct{ Weight, Bias []float32 }

// Forward takes a mask shaped (heads, length, length) to add to the scores, or nil.
func (b *Block) Forward(x, mask []float32) []float32 {
	x = add(x, b.Out.project(b.attend(b.Norm1.normalise(x, b.Eps), mask)))
	hidden := b.Up.project(b.Norm2.normalise(x, b.Eps))
	for i, h := range hidden {
		hidden[i] = h * float32(1+math.Erf(float64(h)/math.Sqrt2)) / 2
	}
	return add(x, b.Down.project(hidden))
}

func (b *Block) attend(x, mask []float32) []float32 {
	q, k, v, context := b.Q.project(x), b.K.project(x), b.V.project(x), make([]float32, len(x))
	length, width := len(x)/b.Width, b.Width/b.Heads
	for row := range b.Heads * length {
		head, query := row/length*width, row%length*b.Width
		scores := make([]float64, length)
		for j := range scores {
			for f := head; f < head+width; f++ {
				scores[j] += float64(q[query+f]*k[j*b.Width+f]) / math.Sqrt(float64(width))
			}
			if mask != nil {
				scores[j] += float64(mask[row*length+j])
			}
		}
		top, total := slices.Max(scores), 0.0
		for _, score := range scores {
			total += math.Exp(score - top)
		}
		for j, score := range scores {
			for f := head; f < head+width; f++ {
				context[query+f] += float32(math.Exp(score-top)/total) * v[j*b.Width+f]
			}
		}
	}
	return context
}

func (l Layer) project(x []float32) (y []float32) {
	for row := range slices.Chunk(x, len(l.Weight)/len(l.Bias)) {
		sum := slices.Clone(l.Bias)
		for i, weight := range l.Weight {
			sum[i%len(sum)] += row[i/len(sum)] * weight
		}
		y = append(y, sum...)
	}
	return y
}

func (l Layer) normalise(x []float32, eps float64) (y []float32) {
	for row := range slices.Chunk(x, len(l.Bias)) {
		var mean, variance float64
		for _, value := range row {
			mean += float64(value) / float64(len(row))
		}
		for _, value := range row {
			variance += math.Pow(float64(value)-mean, 2) / float64(len(row))
		}
		for i, value := range row {
			y = append(y, float32((float64(value)-mean)/math.Sqrt(variance+eps))*l.Weight[i]+l.Bias[i])
		}
	}
	return y
}

func add(x, y []float32) []float32 {
	for i := range y {
		y[i] += x[i]
	}
	return y
}
