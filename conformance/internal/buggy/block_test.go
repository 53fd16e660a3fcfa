package buggy

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/conformancetest"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/tensor"
)

// seqs is a batch of sequences, batch first.
type seqs[T tensor.Float] struct {
	batch, length, width int
	data                 []T
}

func zeros[T tensor.Float](batch, length, width int) seqs[T] {
	return seqs[T]{batch, length, width, make([]T, batch*length*width)}
}

func (s seqs[T]) row(n, t int) []T { return s.data[(n*s.length+t)*s.width:][:s.width] }

func (s seqs[T]) clone() seqs[T] { return seqs[T]{s.batch, s.length, s.width, slices.Clone(s.data)} }

// swapped exchanges the batch and time axes.
func (s seqs[T]) swapped() seqs[T] {
	out := zeros[T](s.length, s.batch, s.width)
	for n := range s.batch {
		for t := range s.length {
			copy(out.row(t, n), s.row(n, t))
		}
	}
	return out
}

// span returns some positions of each sequence.
func (s seqs[T]) span(from, count int) seqs[T] {
	out := seqs[T]{s.batch, count, s.width, nil}
	for n := range s.batch {
		out.data = append(out.data, s.data[(n*s.length+from)*s.width:][:count*s.width]...)
	}
	return out
}

// then appends later positions to each sequence.
func (s seqs[T]) then(later seqs[T]) seqs[T] {
	joined := later.swapped()
	return seqs[T]{s.length + later.length, later.batch, later.width, slices.Concat(s.swapped().data, joined.data)}.swapped()
}

// program is a block with some bugs in it, and what it keeps from one call to the next.
type program[T tensor.Float] struct {
	bugs    map[string]bool
	random  *rand.Rand
	scratch []T
	masks   map[string][]T
}

func newProgram[T tensor.Float](bugs ...string) conformancetest.Func[T] {
	p := &program[T]{bugs: map[string]bool{}, random: rand.New(rand.NewPCG(1, 2)), masks: map[string][]T{}}
	for _, bug := range bugs {
		for part := range strings.SplitSeq(bug, "&") {
			p.bugs[part] = true
		}
	}
	return func(c *conformancetest.Case[T]) []T {
		return (&call[T]{program: p, Case: c, cache: map[string]seqs[T]{}}).forward()
	}
}

// call is one forward pass.
type call[T tensor.Float] struct {
	*program[T]
	*conformancetest.Case[T]
	prefix string // of the current layer's weights
	past   int    // positions already in the cache
	cache  map[string]seqs[T]
}

// has reports whether a bug is in the program: everywhere, or as bug@site at this site.
func (p *program[T]) has(bug string, site ...string) bool {
	return p.bugs[bug] || len(site) > 0 && p.bugs[bug+"@"+site[0]]
}

// pick returns the value of whichever of several bugs is in the program.
func pick[T tensor.Float, V any](c *call[T], site string, correct V, bugs map[string]V) V {
	for bug, value := range bugs {
		if c.has(bug, site) {
			return value
		}
	}
	return correct
}

// rounded is x after a trip through float32, if the bug is there.
func (c *call[T]) rounded(bug string, x []T) []T {
	if c.has(bug) {
		for i := range x {
			x[i] = T(float32(x[i]))
		}
	}
	return x
}

func (c *call[T]) readsBatchFirst() bool {
	return pick(c, "", c.BatchFirst, map[string]bool{"assumes-batch-first": true, "assumes-time-first": false})
}

func (c *call[T]) laidOut(name string, data []T) seqs[T] {
	shape := c.Shape(name)
	s := seqs[T]{shape[0], shape[1], shape[2], data}
	if c.readsBatchFirst() {
		return s
	}
	return s.swapped()
}

func (c *call[T]) forward() []T {
	if c.Layer == suite.Transformer || c.Layer == suite.BERT || c.LayerScale != "" || c.Generate > 0 ||
		c.Positions != "" || c.ScaleEmbeddings || c.Gradients || c.Optimizer != "" {
		c.Skip("not written")
	}
	var x, out seqs[T]
	switch {
	case c.Layer == suite.GPT:
		x = seqs[T]{c.Batch, c.Len, c.DModel, nil}
		table := c.Weight("embed_tokens.weight")
		for _, id := range c.IDs("input_ids") {
			x.data = append(x.data, table[int(id)*c.DModel:][:c.DModel]...)
		}
	case c.HasCrossAttention():
		x = c.laidOut("tgt", c.Input("tgt"))
	default:
		x = c.laidOut("src", c.Input("src"))
	}
	chunks := c.Chunks
	if chunks == nil {
		chunks = []int{x.length}
	}
	for _, length := range chunks {
		out = out.then(c.stack(x.span(c.past, length)))
		c.past += length
	}
	if !c.readsBatchFirst() {
		out = out.swapped()
	}
	return c.rounded("output-float32", out.data)
}

// position is where a chunk's first token is taken to stand.
func (c *call[T]) position() int {
	return pick(c, "", c.past, map[string]int{"positions-restart": 0})
}

func (c *call[T]) stack(x seqs[T]) seqs[T] {
	if c.Layer == suite.GPT {
		table := c.Weight("embed_positions.weight")[c.position()*c.DModel:]
		for i := range x.data {
			x.data[i] += table[i%(x.length*x.width)]
		}
	}
	for n := range max(c.NumLayers, 1) {
		if !c.IsLayer() {
			c.prefix = fmt.Sprintf("layers.%d.", n)
		}
		x = c.layer(x)
	}
	c.prefix = ""
	switch {
	case c.FinalNorm && !c.has("no-final-norm"):
		x = c.norm("norm", x)
	case !c.FinalNorm && c.has("always-final-norm"):
		x = c.norm("", x)
	}
	if c.Layer != suite.GPT {
		return x
	}
	if !c.TieWeights {
		return c.project(x, c.Weight("head.weight"), nil)
	}
	head := c.Weight("embed_tokens.weight")
	if c.has("head-left-at-init") {
		initial := rand.New(rand.NewPCG(3, 4))
		for i := range head {
			head[i] = T(initial.NormFloat64() * 0.02)
		}
	}
	if c.has("head-left-zero") {
		clear(head)
	}
	return c.project(x, head, nil)
}

func (c *call[T]) layer(x seqs[T]) seqs[T] {
	input, masks, last := x, "src", "2"
	if c.HasCrossAttention() {
		masks, last = "tgt", "3"
	}
	x = c.sublayer("1", x, func(h seqs[T]) seqs[T] { return c.attention("self_attn", masks, h, h) })
	if c.HasCrossAttention() {
		x = c.sublayer("2", x, func(h seqs[T]) seqs[T] {
			memory := c.laidOut("memory", c.Input("memory"))
			if c.has("memory-normed") || c.has("memory-normed-if-pre") && c.NormFirst {
				memory = c.norm("norm2", memory)
			}
			if c.has("cross-swapped") || c.has("cross-swapped-adds-what-fits") {
				h, memory = memory, h
			}
			return c.attention("multihead_attn", "memory", h, memory)
		})
	}
	return c.sublayer(last, x, func(h seqs[T]) seqs[T] {
		if c.has("parallel-branches") {
			h = c.norm("norm"+last, input)
		}
		return c.feedForward(h)
	})
}

func (c *call[T]) sublayer(n string, x seqs[T], branch func(seqs[T]) seqs[T]) seqs[T] {
	norm := "norm" + pick(c, "", n, map[string]string{
		"norms-1-and-2":    cmp.Or(map[string]string{"1": "2", "2": "1"}[n], n),
		"norms-2-and-3":    cmp.Or(map[bool]map[string]string{true: {"2": "3", "3": "2"}}[c.HasCrossAttention()][n], n),
		"norm1-used-twice": cmp.Or(map[string]string{"2": "1"}[n], n),
	})
	first := pick(c, n, c.NormFirst, map[string]bool{"always-pre": true, "always-post": false, "norm-flag-inverted": !c.NormFirst})
	h := x
	if first {
		if h = c.norm(norm, x); c.has("skip-after-norm", n) {
			x = h
		}
	}
	y := branch(h)
	if y.length != x.length {
		if !c.has("cross-swapped-adds-what-fits") {
			panic("cannot add tensors of different lengths")
		}
		y = y.then(zeros[T](x.batch, x.length, x.width)).span(0, x.length)
	}
	late := c.has("dropout-after-add", n)
	if !late {
		c.dropRows("dropout"+n, y)
	}
	weight := pick(c, n, T(1), map[string]T{"no-skip": 0, "deepnorm-skip": 1.19})
	for i := range y.data {
		y.data[i] += weight * x.data[i]
	}
	if late {
		c.dropRows("dropout"+n, y)
	}
	if first {
		return y
	}
	return c.norm(norm, y)
}

// norm normalises with the named weights, or with none if the name is empty.
func (c *call[T]) norm(name string, x seqs[T]) seqs[T] {
	eps := T(pick(c, name, c.LayerNormEps, map[string]float64{
		"eps-1e-6": 1e-6, "eps-1e-12": 1e-12, "eps-1e-5": 1e-5, "eps-1e-3": 1e-3, "eps-0": 0, "eps-2.5e-4": 2.5e-4,
	}))
	rms := c.Norm == "rms" || c.has("rms-norm", name) || c.has("rms-norm-no-bias", name)
	gain, bias := slices.Repeat([]T{1}, x.width), make([]T, x.width)
	if name != "" && !c.has("no-affine", name) {
		if !c.has("no-gain", name) {
			gain = c.Weight(c.prefix + name + ".weight")
		}
		if !c.has("rms-norm-no-bias", name) && !c.has("no-norm-bias", name) {
			bias = c.Weight(c.prefix + name + ".bias")
		}
	}
	onePass, uncentred := c.has("one-pass", name) || c.has("one-pass-clamped", name), c.has("centres-variance-only", name)
	count, shift := T(x.width), pick(c, name, T(0), map[string]T{"gain-plus-one": 1})
	out := x.clone()
	for row := range slices.Chunk(c.rounded("norm-float32", out.data), x.width) {
		var mean, variance T
		for _, v := range row {
			mean += v
		}
		if mean /= count; rms {
			mean = 0
		}
		if onePass {
			variance = dot(row, row) - count*mean*mean
		} else {
			for _, v := range row {
				variance += (v - mean) * (v - mean)
			}
		}
		if c.has("one-pass-clamped", name) {
			variance = max(variance, 0)
		}
		if c.has("n-minus-one", name) {
			variance /= count - 1
		} else {
			variance /= count
		}
		deviation := T(math.Sqrt(float64(variance + eps)))
		if c.has("std-plus-eps", name) {
			deviation = T(math.Sqrt(float64(variance))) + eps
		}
		if uncentred {
			mean = 0
		}
		for i, v := range row {
			row[i] = (v-mean)/deviation*(gain[i]+shift) + bias[i]
		}
	}
	return out
}

func (c *call[T]) linear(name string, x seqs[T]) seqs[T] {
	site := name[strings.LastIndex(name, ".")+1:]
	weight, bias := c.Weight(c.prefix+name+".weight"), c.Weight(c.prefix+name+".bias")
	if c.has("reads-in-by-out", site) || c.has("reads-in-by-out", name) {
		weight = transposed(weight, x.width)
	}
	if c.has("no-bias", site) || c.has("no-bias", name) {
		bias = nil
	}
	return c.project(x, weight, bias)
}

func (c *call[T]) project(x seqs[T], weight, bias []T) seqs[T] {
	c.rounded("weights-float32", weight)
	out := zeros[T](x.batch, x.length, len(weight)/x.width)
	for r := range x.batch * x.length {
		for o := range out.width {
			out.data[r*out.width+o] = dot(x.data[r*x.width:][:x.width], weight[o*x.width:])
			if bias != nil {
				out.data[r*out.width+o] += bias[o]
			}
		}
	}
	return out
}

// transposed turns a matrix of the given number of rows.
func transposed[T any](matrix []T, rows int) []T {
	out, columns := make([]T, len(matrix)), len(matrix)/rows
	for r := range rows {
		for column := range columns {
			out[column*rows+r] = matrix[r*columns+column]
		}
	}
	return out
}

func dot[T tensor.Float](a, b []T) (sum T) {
	for i, v := range a {
		sum += v * b[i]
	}
	return sum
}

// byDType gives each case to the program for its dtype.
type byDType map[string]conformance.Implementation

func (programs byDType) Run(ctx context.Context, cases []*suite.Case) (answers []conformance.Answer, err error) {
	for _, c := range cases {
		answer, err := programs[c.Config.DType].Run(ctx, []*suite.Case{c})
		if err != nil {
			return nil, err
		}
		answers = append(answers, answer...)
	}
	return answers, nil
}
