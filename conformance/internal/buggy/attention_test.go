package buggy

import (
	"fmt"
	"math"
	"slices"

	"github.com/torchparity/torchparity/conformance/suite"
)

// qkv projects x by part 0, 1 or 2 of a fused in_proj.
func (c *call[T]) qkv(name string, part int, x seqs[T]) seqs[T] {
	weight, bias := c.Weight(c.prefix+name+".in_proj_weight"), c.Weight(c.prefix+name+".in_proj_bias")
	if c.has("reads-in-by-out", "in_proj") {
		weight = transposed(weight, x.width)
	}
	letter := "qkv"[part : part+1]
	width := c.HeadWidth()
	counts := []int{c.NHead * width, c.KVHeads() * width, c.KVHeads() * width}
	stored := pick(c, name, []int{0, 1, 2}, map[string][]int{
		"order-kqv": {1, 0, 2}, "order-qvk": {0, 2, 1}, "order-vkq": {2, 1, 0}, "order-kvq": {2, 0, 1}, "values-are-keys": {0, 1, 1},
	})[part]
	var rows, offsets []T
	for r := range counts[part] {
		row := []int{0, counts[0], counts[0] + counts[1]}[stored] + r
		if c.has("chunks-each-head", name) {
			row = (r/width*3+stored)*width + r%width
		}
		rows, offsets = append(rows, weight[row*x.width:][:x.width]...), append(offsets, bias[row])
	}
	if c.has("reads-in-by-out", letter) {
		rows = transposed(rows, x.width)
	}
	if c.has("no-bias", letter) || c.has("no-bias", name+".in_proj") {
		offsets = nil
	}
	return c.project(x, rows, offsets)
}

// heads returns the features at each position, for each head of each sequence.
func (c *call[T]) heads(x seqs[T], noTranspose bool) (heads [][][]T) {
	width := c.HeadWidth()
	count := x.width / width
	for head := range x.batch * count {
		positions := make([][]T, x.length)
		for t := range positions {
			if positions[t] = x.row(head/count, t)[head%count*width:][:width]; noTranspose {
				positions[t] = x.data[(head*x.length+t)*width:][:width]
			}
		}
		heads = append(heads, positions)
	}
	return heads
}

func (c *call[T]) rotate(x seqs[T]) {
	width := c.HeadWidth()
	halves := pick(c, "", c.Rope == "halves", map[string]bool{"rope-always-halves": true, "rope-always-neighbours": false})
	base := pick(c, "", c.RotaryBase(), map[string]float64{"base-10000": 1e4, "base-500000": 5e5, "base-1000": 1e3})
	for i, head := range slices.Collect(slices.Chunk(x.data, width)) {
		position := c.position() + i/(x.width/width)%x.length
		for pair := range width / 2 {
			a, b := 2*pair, 2*pair+1
			if halves {
				a, b = pair, pair+width/2
			}
			sin, cos := math.Sincos(float64(position) / math.Pow(base, float64(2*pair)/float64(width)))
			head[a], head[b] = head[a]*T(cos)-head[b]*T(sin), head[b]*T(cos)+head[a]*T(sin)
		}
	}
}

func (c *call[T]) attention(name, masks string, x, source seqs[T]) seqs[T] {
	q, k, v := c.qkv(name, 0, x), c.qkv(name, 1, source), c.qkv(name, 2, source)
	if name == "self_attn" {
		if c.Rope != "" {
			c.rotate(q)
			c.rotate(k)
		}
		k, v = c.cache[c.prefix+"k"].then(k), c.cache[c.prefix+"v"].then(v)
		c.cache[c.prefix+"k"], c.cache[c.prefix+"v"] = k, v
	}
	batch, heads, queries, keys, width := x.batch, c.NHead, x.length, k.length, float64(c.HeadWidth())
	scale := T(pick(c, name, 1/math.Sqrt(width), map[string]float64{
		"unscaled": 1, "scale-by-d-model": 1 / math.Sqrt(float64(c.DModel)), "scale-without-root": 1 / width,
		"scale-multiplies": math.Sqrt(width), "scale-one-eighth": 0.125, "scale-by-heads": 1 / math.Sqrt(float64(heads)),
	}))
	split, merge, tiled := c.has("view-splits", name), c.has("view-merges", name), c.has("kv-heads-tiled")
	kvHeads := c.KVHeads()
	shared := func(head int) int {
		n, h := head/heads, head%heads
		if tiled {
			return n*kvHeads + h%kvHeads
		}
		return n*kvHeads + h/(heads/kvHeads)
	}

	scores := make([]T, batch*heads*queries*keys)
	qs, ks, vs := c.heads(q, split), c.heads(k, split), c.heads(v, split)
	for row := range batch * heads * queries {
		query := qs[row/queries][row%queries]
		for j, key := range ks[shared(row/queries)] {
			scores[row*keys+j] = dot(query, key) * scale
		}
	}
	if c.has("scores-capped") {
		for i, score := range scores {
			scores[i] = T(30 * math.Tanh(float64(score)/30))
		}
	}
	late := c.mask(name, masks, scores, [4]int{batch, heads, queries, keys})

	// An axis is its length and its stride.
	axis := pick(c, name, [2]int{keys, 1}, map[string][2]int{
		"softmax-over-queries": {queries, keys}, "softmax-over-heads": {heads, queries * keys},
	})
	for block := 0; block < len(scores); block += axis[0] * axis[1] {
		for start := block; start < block+axis[1]; start++ {
			c.softmax(scores, start, axis[1], axis[0], name)
		}
	}
	c.rounded("softmax-float32", scores)
	for _, i := range late {
		scores[i] = 0
	}
	for i, factor := range c.factors(name, len(scores)) {
		scores[i] *= factor
	}

	context := zeros[T](batch, queries, q.width)
	sums := c.heads(context, merge)
	for row := range batch * heads * queries {
		sum := sums[row/queries][row%queries]
		for j, values := range vs[shared(row/queries)] {
			weight := scores[row*keys+j]
			for f, value := range values {
				sum[f] += weight * value
			}
		}
	}
	if c.has("no-out-proj") {
		return context
	}
	return c.linear(name+".out_proj", context)
}

func (c *call[T]) softmax(x []T, start, stride, count int, site string) {
	top, end := T(math.Inf(-1)), start+count*stride
	for i := start; i < end; i += stride {
		top = max(top, x[i])
	}
	empty := math.IsInf(float64(top), -1) && !c.has("empty-rows-nan")
	if c.has("exp-unshifted", site) {
		top = 0
	}
	var total T
	if c.has("softmax-plus-one") {
		total = T(math.Exp(float64(-top)))
	}
	for i := start; i < end; i += stride {
		x[i] = T(math.Exp(float64(x[i] - top)))
		total += x[i]
	}
	for i := start; i < end; i += stride {
		if x[i] /= total; empty {
			x[i] = 0
		}
	}
}

// mask applies every mask to the scores, and returns the places that are to be zeroed after the softmax.
func (c *call[T]) mask(name, masks string, scores []T, shape [4]int) (late []int) {
	batch, heads, queries, keys := shape[0], shape[1], shape[2], shape[3]
	hidden := T(math.Inf(-1))
	apply := func(kind string, added func(n, h, i, j int) T) {
		fill := pick(c, kind, hidden, map[string]T{"fill-1e4": -1e4, "fill-100": -100, "fill-10": -10, "fill-0": 0})
		after, penalty := c.has("zeroes-weights", kind), c.has("adds-1e4", kind)
		for row := range batch * heads * queries {
			n, h, i := row/(heads*queries), row/queries%heads, row%queries
			for j := range keys {
				switch at, value := row*keys+j, added(n, h, i, j); {
				case value != hidden:
					scores[at] += value
				case after:
					late = append(late, at)
				case penalty:
					scores[at] -= 1e4
				case scores[at] != hidden:
					scores[at] = fill
				}
			}
		}
	}
	band := func(reach int) func(n, h, i, j int) T {
		return func(_, _, i, j int) T {
			if j > i+reach {
				return hidden
			}
			return 0
		}
	}

	self := name == "self_attn"
	reach := pick(c, "", 0, map[string]int{"sees-one-ahead": 1, "hides-itself": -1})
	ownCausal := self && (c.Layer == suite.GPT || c.Chunks != nil || c.Causal && reach != 0)
	switch mask := c.readMask(masks+"_mask", "attention"); {
	case c.has("mask-unused", name) || c.has("only-2d-masks") && len(c.Shape(masks+"_mask")) == 3:
	case ownCausal:
		apply("attention", band(reach+pick(c, "", c.past, map[string]int{"triangle-from-top-left": 0})))
	case mask != nil:
		perHead, headsFirst := len(c.Shape(masks+"_mask")) == 3, c.has("mask-heads-first", name)
		apply("attention", func(n, h, i, j int) T {
			switch {
			case !perHead:
				n, h = 0, 0
			case headsFirst:
				return mask[((h*batch+n)*queries+i)*keys+j]
			}
			return mask[((n*heads+h)*queries+i)*keys+j]
		})
	}
	if !self && (c.has("cross-always-causal") || c.has("cross-shares-causal-flag") && c.Causal) {
		apply("attention", band(0))
	}
	if self && c.has("window-of-three") {
		apply("attention", func(n, h, i, j int) T { return band(2)(n, h, j, i) })
	}

	if padding := c.readMask(masks+"_key_padding_mask", "padding"); padding != nil && !c.has("padding-unused", name) {
		onQueries, onBoth := self && c.has("pads-rows"), self && c.has("pads-rows-and-columns")
		apply("padding", func(n, _, i, j int) T {
			switch {
			case onQueries:
				return padding[n*keys+i]
			case onBoth:
				return min(padding[n*keys+i], padding[n*keys+j])
			}
			return padding[n*keys+j]
		})
	}
	return late
}

// readMask returns a mask as what it adds to the scores.
func (c *call[T]) readMask(name, kind string) []T {
	mask := c.Input(name)
	if mask == nil {
		return nil
	}
	if c.has("mask-kept-from-first-call") {
		key := fmt.Sprint(name, c.Shape(name))
		if c.masks[key] == nil {
			c.masks[key] = mask
		}
		return c.masks[key]
	}
	hidden, isBool := T(math.Inf(-1)), c.IsBool(name)
	if !isBool && c.has("only-bool-masks", kind) {
		return nil
	}
	inverted, cast := isBool && c.has("true-means-attend", kind), c.has("casts-to-bool", kind)
	for i, value := range mask {
		switch {
		case inverted && value == hidden:
			mask[i] = 0
		case inverted, cast && value != 0:
			mask[i] = hidden
		}
	}
	return mask
}
