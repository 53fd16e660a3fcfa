package conformancetest

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/conformance/internal/list"
	"github.com/torchparity/torchparity/conformance/internal/probe"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/tensor"
	"github.com/torchparity/torchparity/goblock/tensorfile"
)

// Case is one call of a block: PyTorch's settings, weights and inputs. Every slice that it returns is
// row-major, and is the caller's to keep or change.
//
// In fixtures that were recorded from a reference module, the settings are the JSON in Reference, and weights and
// inputs have that module's own names.
type Case[T tensor.Float] struct {
	suite.Config

	// Name is the case's name in the report.
	Name string
	// Batch and Len are those of the input that the output follows: src, tgt or input_ids. It is laid out
	// (Batch, Len, DModel) if BatchFirst, and otherwise (Len, Batch, DModel).
	Batch, Len int
	// MemoryLen is the length of what cross-attention attends to, or 0.
	MemoryLen int
	// LayerIndex is the place in its stack of a layer that [Fixtures] recorded, from 0, and otherwise -1.
	LayerIndex int

	given   *suite.Case
	read    map[string]bool
	answers map[string]tensor.Tensor[float64]
}

func newCase[T tensor.Float](given *suite.Case) *Case[T] {
	c := &Case[T]{
		Config: given.Config, Name: given.Name, LayerIndex: given.LayerIndex(), given: given,
		read: map[string]bool{}, answers: map[string]tensor.Tensor[float64]{},
	}
	if m := given.Module; m != nil {
		c.Batch, c.Len = m.Batch, m.Length
		return c
	}
	size := probe.SizeOf(given)
	c.Batch, c.Len = size.Batch, size.Length
	if c.HasCrossAttention() {
		c.MemoryLen = size.Memory
	}
	return c
}

// Skip ends the call, for a case that does not apply to the block. The report lists the reason.
func (c *Case[T]) Skip(reason string) { panic(stop{Skip: cmp.Or(reason, "no reason given")}) }

// Fail ends the call and fails the case, unless err is nil.
func (c *Case[T]) Fail(err error) {
	if err != nil {
		panic(stop{Err: err})
	}
}

// AcceptOnly skips the case if it has any input but these: a mask, say, or dropout's keep-masks.
func (c *Case[T]) AcceptOnly(inputs ...string) {
	for _, name := range c.given.Inputs.Names() {
		switch {
		case slices.Contains(inputs, name) || name == "grad_output":
		case strings.HasPrefix(name, "keep."):
			c.Skip("the block takes no dropout masks")
		default:
			c.Skip("the block takes no " + name)
		}
	}
}

// Shape returns the shape of an input, or of a weight as PyTorch stores it. It is nil if there is none.
func (c *Case[T]) Shape(name string) []int {
	if input, ok := c.given.Inputs[name]; ok {
		return slices.Clone(input.Shape)
	}
	w, _ := c.findWeight(name)
	return w.shape
}

// Input returns the input with this name in PyTorch's forward, such as "src", "tgt", "memory" or "grad_output",
// or nil if the case has none. A mask comes as what is added to the scores: 0 or -Inf where it was a bool.
func (c *Case[T]) Input(name string) []T {
	input := c.given.Inputs[name]
	if input == nil || input.DType != tensorfile.Bool {
		return values[T](input)
	}
	if strings.HasPrefix(name, "keep.") {
		c.Fail(fmt.Errorf("%s is a keep-mask: read it with Bools", name))
	}
	added := make([]T, input.Shape.Len())
	for i, hidden := range values[bool](input) {
		if hidden {
			added[i] = T(math.Inf(-1))
		}
	}
	return added
}

// Bools returns a mask as bools, or nil if the case has none. True hides a key, except in dropout's masks, such as
// "keep.dropout1", where true keeps. It skips the case if the mask is a float one that bools cannot express.
func (c *Case[T]) Bools(name string) []bool {
	input := c.given.Inputs[name]
	if input == nil || input.DType == tensorfile.Bool {
		return values[bool](input)
	}
	hidden := make([]bool, input.Shape.Len())
	for i, added := range values[float64](input) {
		if hidden[i] = math.IsInf(added, -1); !hidden[i] && added != 0 {
			c.Skip("the block takes " + name + " as bools, and this one adds finite values")
		}
	}
	return hidden
}

// IsBool reports whether PyTorch was given this mask as bools, for a block that has a path for each kind.
func (c *Case[T]) IsBool(name string) bool {
	input := c.given.Inputs[name]
	return input != nil && input.DType == tensorfile.Bool
}

// IDs returns "input_ids", "decoder_input_ids", "token_type_ids" or "targets", or nil if the case has none.
func (c *Case[T]) IDs(name string) []int64 { return values[int64](c.given.Inputs[name]) }

// Mask returns all that is added to the scores of one attention, shaped (Batch, NHead, queries, keys), or nil if
// nothing is. It sums the attention mask and the padding mask of "src", "tgt" or "memory".
func (c *Case[T]) Mask(of string) []T {
	queries, keys := c.Len, c.Len
	switch {
	case of == "memory":
		keys = c.MemoryLen
	case of == "src" && c.HasEncoder():
		queries, keys = c.MemoryLen, c.MemoryLen
	case of != "src" && of != "tgt":
		c.Fail(fmt.Errorf(`Mask(%q): the masks are those of "src", "tgt" and "memory"`, of))
	}
	mask, padding := c.Input(of+"_mask"), c.Input(of+"_key_padding_mask")
	if mask == nil && padding == nil {
		return nil
	}
	sum := make([]T, c.Batch*c.NHead*queries*keys)
	for row := range c.Batch * c.NHead * queries {
		added := sum[row*keys:][:keys]
		if mask != nil {
			copy(added, mask[row*keys%len(mask):])
		}
		if padding != nil {
			for key, value := range padding[row/(c.NHead*queries)*keys:][:keys] {
				added[key] += value
			}
		}
	}
	return sum
}

// Record adds a tensor to the answer: "loss", "trained.<weight>", or a stage such as "norm1" or
// "self_attn.weights". Stages are optional, and show more exactly where a difference starts.
func (c *Case[T]) Record(name string, data []T) {
	if weight, ok := strings.CutPrefix(name, "trained."); ok {
		c.recordWeight("trained.", weight, data, false)
		return
	}
	shape := tensor.Shape{len(data)}
	if expected, ok := c.given.Expect(name); ok {
		shape = expected.Value.Shape
	}
	c.answers[name] = widen(data, shape)
}

// outputShape returns the shape of an output of n values. One of the wrong length keeps its batch and features,
// since its length is a clue to the cause.
func (c *Case[T]) outputShape(n int) tensor.Shape {
	features := c.DModel
	switch {
	case c.given.Module != nil:
		return c.given.Expected[0].Value.Shape
	case c.Optimizer != "":
		return tensor.Shape{c.Steps}
	case c.Generate > 0:
		return tensor.Shape{c.Batch, c.Generate}
	case c.HasHead():
		features = c.VocabSize
	}
	if c.BatchFirst {
		return tensor.Shape{c.Batch, n / (c.Batch * features), features}
	}
	return tensor.Shape{n / (c.Batch * features), c.Batch, features}
}

func values[T tensor.Element](t *tensorfile.Tensor) []T {
	if t == nil {
		return nil
	}
	read, err := tensorfile.Values[T](t)
	if err != nil {
		panic(stop{Err: err})
	}
	return read.Data
}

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
