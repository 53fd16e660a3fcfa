package conformancetest

import (
	"fmt"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/conformance/internal/list"
	"github.com/torchparity/torchparity/goblock/tensor"
)

// projections are the parts of a fused in_proj, in their order.
var projections = []string{"q_proj.", "k_proj.", "v_proj."}

// Weight returns a weight by its name in PyTorch's state_dict, such as "linear1.weight", where a matrix is (out, in).
//
// The fused "self_attn.in_proj_weight" also comes split, as "self_attn.q_proj.weight", "self_attn.k_proj.weight"
// and "self_attn.v_proj.weight", and so does its bias. A bias that the case is built without is all zeros.
// The report lists the weights that a block never read.
func (c *Case[T]) Weight(name string) []T {
	w := c.weight(name)
	c.read[name] = true
	stored := c.given.Weights[w.stored]
	if stored == nil {
		return make([]T, w.shape.Len())
	}
	return slices.Clip(values[T](stored)[w.offset : w.offset+w.shape.Len()])
}

// Transposed is [Case.Weight] for a block that keeps a matrix as (in, out).
func (c *Case[T]) Transposed(name string) []T {
	return transpose(c.Weight(name), c.weight(name).shape[0])
}

// Gradient answers the gradient of sum(output * Input("grad_output")), or of the loss if the case has one, for an
// input such as "src", or for a weight under any name that [Case.Weight] takes.
func (c *Case[T]) Gradient(name string, data []T) {
	if input, ok := c.given.Inputs[name]; ok {
		c.answers["grad."+name] = widen(data, input.Shape)
		return
	}
	c.recordWeight("grad.", name, data, false)
}

// TransposedGradient is [Case.Gradient] for a matrix kept as (in, out).
func (c *Case[T]) TransposedGradient(name string, data []T) {
	c.recordWeight("grad.", name, data, true)
}

// recordWeight answers something shaped like a weight, under the name that PyTorch stores the weight by.
func (c *Case[T]) recordWeight(prefix, name string, data []T, transposed bool) {
	w := c.weight(name)
	stored := c.given.Weights[w.stored]
	if stored == nil {
		return
	}
	if len(data) != w.shape.Len() {
		c.Fail(fmt.Errorf("%s%s has %d values, and shape %v needs %d", prefix, name, len(data), w.shape, w.shape.Len()))
	}
	if transposed {
		data = transpose(data, len(data)/w.shape[0])
	}
	whole, ok := c.answers[prefix+w.stored]
	if !ok {
		whole = tensor.New[float64](stored.Shape...)
		c.answers[prefix+w.stored] = whole
	}
	copy(whole.Data[w.offset:], widen(data, w.shape).Data)
}

// A place is where a weight lies: all of a stored tensor, or some of its rows.
type place struct {
	stored string // not among the case's weights, for a bias that it is built without
	offset int
	shape  tensor.Shape
}

func (c *Case[T]) weight(name string) place {
	w, ok := c.findWeight(name)
	if c.given.Weights == nil {
		c.Fail(fmt.Errorf("with OwnWeights a case has no weights, so the block must load %q by itself", name))
	} else if !ok {
		names := c.given.Weights.Names()
		c.Fail(fmt.Errorf("the case has no weight %q; it has %s", name, strings.Join(names[:min(len(names), 24)], ", ")))
	}
	return w
}

func (c *Case[T]) findWeight(name string) (place, bool) {
	if stored, ok := c.given.Weights[name]; ok {
		return place{stored: name, shape: slices.Clone(stored.Shape)}, true
	}
	queryRows, keyRows := c.NHead*c.HeadWidth(), c.KVHeads()*c.HeadWidth()
	firstRows, rows := []int{0, queryRows, queryRows + keyRows}, []int{queryRows, keyRows, keyRows}
	for i, projection := range projections {
		fused := strings.Replace(name, projection, "in_proj_", 1)
		if stored, ok := c.given.Weights[fused]; ok {
			shape := append(tensor.Shape{rows[i]}, stored.Shape[1:]...)
			return place{stored: fused, offset: firstRows[i] * stored.Shape[1:].Len(), shape: shape}, true
		}
	}
	if owner, isBias := strings.CutSuffix(name, "bias"); isBias {
		if w, ok := c.findWeight(owner + "weight"); ok {
			return place{stored: name, shape: w.shape[:1]}, true
		}
	}
	return place{}, false
}

// unread lists the weights that were never asked for. Of a fused one that was read in parts, it lists the other parts.
func (c *Case[T]) unread() (names []string) {
	for _, name := range c.given.Weights.Names() {
		if c.read[name] {
			continue
		}
		parts := list.Map(projections, func(projection string) string { return strings.Replace(name, "in_proj_", projection, 1) })
		parts = list.Drop(parts, func(part string) bool { return c.read[part] })
		if len(parts) == len(projections) {
			parts = []string{name}
		}
		names = append(names, parts...)
	}
	return names
}

func transpose[T any](data []T, rows int) []T {
	turned, columns := make([]T, len(data)), len(data)/rows
	for i, value := range data {
		turned[i%columns*rows+i/columns] = value
	}
	return turned
}
