package conformance_test

import (
	"flag"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/conformancetest"
	"github.com/torchparity/torchparity/goblock/tensor"
)

var roundingRuns = flag.Int("rounding-runs", 5, "how many correct blocks to review, each with its own way of rounding")

// habits are the ways in which correct blocks differ.
type habits struct {
	lanes           int  // partial sums in a dot product, a power of two
	backwards       bool // sums run from the last term
	wide            bool // sums are kept in float64
	onlineSoftmax   bool
	scaleQueries    bool // before the product, not after it
	noKeyBias       bool
	welford         bool
	foldedNorm      bool    // x*rstd - mean*rstd
	fill            float64 // the score of a hidden key
	emptyRowsAreNaN bool
}

func drawHabits(r *rand.Rand) habits {
	coin := func() bool { return r.IntN(2) == 0 }
	return habits{
		lanes: []int{1, 1, 2, 8, 16}[r.IntN(5)], backwards: coin(), wide: r.IntN(4) == 0, onlineSoftmax: coin(),
		scaleQueries: coin(), noKeyBias: coin(), welford: coin(), foldedNorm: coin(), emptyRowsAreNaN: coin(),
		fill: []float64{math.Inf(-1), math.Inf(-1), -1e9, -1e30, -math.MaxFloat32}[r.IntN(5)],
	}
}

func TestCorrectBlocksAreNeverAccused(t *testing.T) {
	for seed := range *roundingRuns {
		r := rand.New(rand.NewPCG(uint64(seed), 7))
		h, set := drawHabits(r), ""
		if seed%5 != 0 { // other sizes have other numbers
			heads := 1 + r.IntN(5)
			set = fmt.Sprintf("d_model=%d,nhead=%d,dim_feedforward=%d,batch=%d,seq=%d,layer=%s,norm_first=%t,batch_first=%t",
				heads*(2+r.IntN(14)), heads, 2+r.IntN(100), 1+r.IntN(3), 2+r.IntN(8),
				[]string{"encoder", "decoder"}[r.IntN(2)], r.IntN(2) == 0, r.IntN(2) == 0)
		}
		impl := correct[float32](h)
		if seed%2 == 1 {
			impl = correct[float64](h)
		}
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			t.Parallel()
			report := review(t, impl, set)
			require.Emptyf(t, report.Findings, "%+v %s", h, set)
			require.Equalf(t, conformance.VerdictPass, report.Verdict, "%+v %s", h, set)
			for _, line := range report.Checklist {
				require.NotEqualf(t, conformance.CheckFailed, line.Status, "%+v %s: %+v", h, set, line)
			}
			worst := conformance.Number(0)
			for _, c := range report.Cases {
				if c.Status == conformance.Passed {
					worst = max(worst, c.MaxDiff/c.Threshold)
				}
			}
			t.Logf("the nearest case came to %.2f of its threshold", worst)
		})
	}
}

// rounder is a correct block, in which a sequence is a list of tokens, example by example.
type rounder[T tensor.Float] struct {
	*conformancetest.Case[T]
	habits
}

func correct[T tensor.Float](h habits) conformance.Implementation {
	return conformancetest.Func[T](func(c *conformancetest.Case[T]) []T { return rounder[T]{c, h}.forward() })
}

func (b rounder[T]) forward() []T {
	own := "src"
	if b.HasCrossAttention() {
		own = "tgt"
	}
	branches := []func([][]T) [][]T{func(x [][]T) [][]T { return b.attention("self_attn", own, x, x) }}
	if b.HasCrossAttention() {
		memory := b.tokens(b.Input("memory"), b.DModel)
		branches = append(branches, func(x [][]T) [][]T { return b.attention("multihead_attn", "memory", x, memory) })
	}
	x := b.tokens(b.Input(own), b.DModel)
	for i, branch := range append(branches, b.feedForward) {
		norm, in := fmt.Sprint("norm", i+1), x
		if b.NormFirst {
			in = b.norm(norm, x)
		}
		y := b.drop(fmt.Sprint("keep.dropout", i+1), branch(in))
		for token := range y {
			for f := range y[token] {
				y[token][f] += x[token][f]
			}
		}
		if x = y; !b.NormFirst {
			x = b.norm(norm, y)
		}
	}
	output := make([]T, len(x)*b.DModel)
	for token, place := range b.tokens(output, b.DModel) {
		copy(place, x[token])
	}
	return output
}

// tokens returns views of a tensor's tokens, in batch-first order.
func (b rounder[T]) tokens(data []T, width int) [][]T {
	tokens := slices.Collect(slices.Chunk(data, width))
	if b.BatchFirst {
		return tokens
	}
	ordered, length := make([][]T, len(tokens)), len(tokens)/b.Batch
	for i := range ordered {
		ordered[i] = tokens[i%length*b.Batch+i/length]
	}
	return ordered
}

func (b *rounder[T]) sum(n int, term func(int) T) T {
	terms := make([]T, n)
	for i := range terms {
		terms[i] = term(i)
	}
	return b.dot(terms, slices.Repeat([]T{1}, n))
}

func (b *rounder[T]) dot(x, y []T) T {
	var lanes [16]T
	var wide float64
	i, step, last := 0, 1, b.lanes-1
	if b.backwards {
		i, step = len(x)-1, -1
	}
	for range x {
		value := x[i] * y[i]
		lanes[i&last&15] += value
		wide += float64(value)
		i += step
	}
	for _, lane := range lanes[1:b.lanes] {
		lanes[0] += lane
	}
	if b.wide {
		return T(wide)
	}
	return lanes[0]
}

func (b rounder[T]) linear(name string, x [][]T) [][]T {
	weight, bias := b.Weight(name+".weight"), b.Weight(name+".bias")
	if b.noKeyBias && name[len(name)-6:] == "k_proj" {
		clear(bias)
	}
	y := make([][]T, len(x))
	for token, in := range x {
		y[token] = make([]T, len(bias))
		for o := range bias {
			y[token][o] = b.dot(in, weight[o*len(in):]) + bias[o]
		}
	}
	return y
}

func (b rounder[T]) norm(name string, x [][]T) [][]T {
	weight, bias, n := b.Weight(name+".weight"), b.Weight(name+".bias"), T(b.DModel)
	y := make([][]T, len(x))
	for token, in := range x {
		mean := b.sum(len(in), func(i int) T { return in[i] }) / n
		squares := b.sum(len(in), func(i int) T { return (in[i] - mean) * (in[i] - mean) })
		if b.welford {
			mean, squares = 0, 0
			for i, value := range in {
				step := value - mean
				mean += step / T(i+1)
				squares += step * (value - mean)
			}
		}
		inverse := 1 / T(math.Sqrt(float64(squares/n+T(b.LayerNormEps))))
		for f, value := range in {
			normed := (value - mean) * inverse
			if b.foldedNorm && b.DModel > 1 {
				normed = value*inverse - mean*inverse
			}
			y[token] = append(y[token], normed*weight[f]+bias[f])
		}
	}
	return y
}

func (b rounder[T]) drop(name string, x [][]T) [][]T {
	if factors := b.factors(name); factors != nil {
		for token, kept := range b.tokens(factors, len(x[0])) {
			for f := range kept {
				x[token][f] *= kept[f]
			}
		}
	}
	return x
}

func (b rounder[T]) factors(name string) []T {
	var factors []T
	for _, kept := range b.Bools(name) {
		if factors = append(factors, 0); kept {
			factors[len(factors)-1] = T(1 / (1 - b.Dropout))
		}
	}
	return factors
}

func (b rounder[T]) feedForward(x [][]T) [][]T {
	hidden := b.linear("linear1", x)
	for _, token := range hidden {
		for f, value := range token {
			if token[f] = max(value, 0); b.Activation == "gelu" {
				token[f] = value / 2 * (1 + T(math.Erf(float64(value/math.Sqrt2))))
			}
		}
	}
	return b.linear("linear2", b.drop("keep.dropout", hidden))
}

func (b rounder[T]) attention(name, masks string, x, memory [][]T) [][]T {
	q, k, v := b.linear(name+".q_proj", x), b.linear(name+".k_proj", memory), b.linear(name+".v_proj", memory)
	mask, factors, keys, width := b.Mask(masks), b.factors("keep."+name), len(memory)/b.Batch, b.HeadWidth()
	early, late := T(1), T(1/math.Sqrt(float64(width)))
	if b.scaleQueries {
		early, late = late, early
	}
	context := make([][]T, len(x))
	scores, query, kept := make([]T, keys), make([]T, width), slices.Repeat([]T{1}, keys)
	for example := range b.Batch {
		features := make([][]T, b.NHead*width) // of the values, each along the keys
		for f := range features {
			for _, value := range v[example*keys:][:keys] {
				features[f] = append(features[f], value[f])
			}
		}
		for token := example * b.Len; token < (example+1)*b.Len; token++ {
			for head := range b.NHead {
				row, first := ((example*b.NHead+head)*b.Len+token%b.Len)*keys, head*width
				for f := range query {
					query[f] = q[token][first+f] * early
				}
				for j := range scores {
					if scores[j] = late * b.dot(query, k[example*keys+j][first:]); mask != nil {
						scores[j] += max(mask[row+j], T(b.fill))
					}
				}
				if factors != nil {
					kept = factors[row:][:keys]
				}
				context[token] = append(context[token], b.average(scores, kept, features[first:][:width])...)
			}
		}
	}
	return b.linear(name+".out_proj", context)
}

// average weights each feature by the softmax of the scores, which it overwrites, and by what dropout keeps.
func (b *rounder[T]) average(scores, kept []T, features [][]T) []T {
	exp := func(x T) T {
		if x == 0 {
			return 1
		}
		return T(math.Exp(float64(x)))
	}
	sums, top := make([]T, len(features)), slices.Max(scores)
	if math.IsInf(float64(top), -1) && !b.emptyRowsAreNaN {
		return sums
	}
	if !b.onlineSoftmax {
		for j := range scores {
			scores[j] = exp(scores[j] - top)
		}
		total := b.sum(len(scores), func(j int) T { return scores[j] })
		for j := range scores {
			scores[j] = scores[j] / total * kept[j]
		}
		for f := range sums {
			sums[f] = b.dot(scores, features[f])
		}
		return sums
	}
	var total T
	top = T(math.Inf(-1))
	for j, score := range scores {
		if !math.IsInf(float64(score), -1) {
			shrink, weight := exp(top-max(top, score)), exp(score-max(top, score))
			top, total = max(top, score), total*shrink+weight
			for f := range sums {
				sums[f] = sums[f]*shrink + weight*kept[j]*features[f][j]
			}
		}
	}
	for f := range sums {
		sums[f] /= total
	}
	return sums
}
