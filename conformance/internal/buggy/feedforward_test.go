package buggy

import (
	"cmp"
	"math"
	"slices"
)

var activations = map[string]func(float64) float64{
	"relu": func(x float64) float64 { return max(x, 0) },
	"gelu": func(x float64) float64 { return 0.5 * x * (1 + math.Erf(x/math.Sqrt2)) },
	"gelu_tanh": func(x float64) float64 {
		return 0.5 * x * (1 + math.Tanh(math.Sqrt(2/math.Pi)*(x+0.044715*x*x*x)))
	},
	"tanh-short":  func(x float64) float64 { return 0.5 * x * (1 + math.Tanh(0.7978845608*(x+0.044715*x*x*x))) },
	"quick":       func(x float64) float64 { return x / (1 + math.Exp(-1.702*x)) },
	"swiglu":      func(x float64) float64 { return x / (1 + math.Exp(-x)) },
	"leaky":       func(x float64) float64 { return max(x, 0.01*x) },
	"erf-no-root": func(x float64) float64 { return 0.5 * x * (1 + math.Erf(x)) },
}

func (c *call[T]) activation() func(float64) float64 {
	name := c.Activation
	switch name {
	case "gelu":
		name = pick(c, "", name, map[string]string{
			"tanh-gelu": "gelu_tanh", "tanh-gelu-ten-digits": "tanh-short", "quick-gelu": "quick",
			"silu": "swiglu", "erf-without-root-two": "erf-no-root",
		})
		if c.has("always-relu") || c.has("activations-exchanged") {
			name = "relu"
		}
	case "relu":
		name = pick(c, "", name, map[string]string{"always-gelu": "gelu", "activations-exchanged": "gelu", "leaky-relu": "leaky"})
	}
	return activations[name]
}

func (c *call[T]) feedForward(x seqs[T]) seqs[T] {
	if c.NumExperts == 0 {
		return c.expert("", x)
	}
	gates := c.project(x, c.Weight(c.prefix+"router.weight"), c.Weight(c.prefix+"router.bias"))
	for row := range slices.Chunk(gates.data, gates.width) {
		c.softmax(row, 0, 1, len(row), "router")
		cut := slices.SortedFunc(slices.Values(row), func(a, b T) int { return cmp.Compare(b, a) })[:c.ExpertsPerToken]
		var total T
		for _, gate := range cut {
			total += gate
		}
		for e, gate := range row {
			if row[e] = 0; gate >= cut[len(cut)-1] {
				row[e] = gate / pick(c, "", total, map[string]T{"gates-not-rescaled": 1})
			}
		}
	}
	out := zeros[T](x.batch, x.length, x.width)
	for e := range c.NumExperts {
		for i, v := range c.expert("experts."+string(rune('0'+e))+".", x).data {
			out.data[i] += v * gates.data[i/x.width*gates.width+e]
		}
	}
	return out
}

func (c *call[T]) expert(prefix string, x seqs[T]) seqs[T] {
	hidden, activate := c.linear(prefix+"linear1", x), c.activation()
	if c.Activation == "swiglu" {
		gate := c.linear(prefix+"linear_gate", x)
		if c.has("gate-and-up-exchanged") {
			gate, hidden = hidden, gate
		}
		for i, v := range gate.data {
			hidden.data[i] *= T(activate(float64(v)))
		}
	} else {
		for i, v := range hidden.data {
			hidden.data[i] = T(activate(float64(v)))
		}
	}
	c.rounded("activation-float32", hidden.data)
	c.dropRows("dropout", hidden)
	out := c.linear(prefix+"linear2", hidden)
	if c.has("activation-at-the-end") {
		for i, v := range out.data {
			out.data[i] = T(activate(float64(v)))
		}
	}
	if c.has("sum-not-cleared") { // a buffer that is accumulated into, and zeroed only when it is made
		if len(c.scratch) != len(out.data) {
			c.scratch = make([]T, len(out.data))
		}
		for i := range out.data {
			c.scratch[i] += out.data[i]
		}
		copy(out.data, c.scratch)
	}
	return out
}

// factors returns what dropout multiplies by at a site, in the layout of its keep-mask, or nil if it does nothing.
func (c *call[T]) factors(site string, count int) []T {
	var keep []bool
	switch {
	case c.Dropout == 0 || c.has("no-dropout", site):
		return nil
	case c.Training:
		keep = c.Bools("keep." + c.prefix + site)
	case c.has("ignores-eval", site):
		for range count {
			keep = append(keep, c.random.Float64() >= c.Dropout)
		}
	default:
		return nil
	}
	scale := T(1 / (1 - c.Dropout))
	if c.has("no-rescale", site) {
		scale = 1
	}
	factors := make([]T, count)
	for i := range factors {
		if keep[i] {
			factors[i] = scale
		}
	}
	return factors
}

func (c *call[T]) dropRows(site string, x seqs[T]) {
	factors := c.factors(site, len(x.data))
	if factors != nil && !c.readsBatchFirst() {
		factors = seqs[T]{x.length, x.batch, x.width, factors}.swapped().data
	}
	for i, factor := range factors {
		x.data[i] *= factor
	}
}
