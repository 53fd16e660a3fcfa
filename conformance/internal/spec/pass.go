// Package spec states the Transformer's arithmetic a second time, plainly, and shares none of it with
// goblock. Its tests hold it to every PyTorch fixture. It is the reference at sizes that have no fixture,
// and because each of its steps can be replaced, it can also imitate a block that is wrong.
package spec

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/torchparity/torchparity/conformance/internal/tolerance"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/arch"
	"github.com/torchparity/torchparity/goblock/tensor"
)

// Options says how a case is run. The zero value computes PyTorch's output in float64.
type Options struct {
	// Change returns the steps for each site that the pass comes to: the usual ones, or a changed copy.
	Change func(site Site, usual *Steps) *Steps
	// Rounding, if not 0, makes every operation round as float32 does, or as the case's half precision. Other values near 1 round just as
	// coarsely but to other numbers, which draws the errors afresh.
	Rounding float64
	// EmptyRow is the attention weight in a row with no visible key: 0 as in PyTorch, or NaN to see
	// how far such a row reaches.
	EmptyRow float64
	// Stages keeps the intermediate tensors, and Gradients adds those that the configuration asks for.
	Stages, Gradients bool
	// Ranges measures the Result's.
	Ranges bool

	flipTies bool // every choice that rounding could change is made the other way
}

// Result is what a pass computed.
type Result struct {
	// Names lists Tensors in the order computed, so gradients are in backward order.
	Names   []string
	Tensors map[string]tensor.Tensor[float64]
	// Emptied is set when some attention row had no visible key.
	Emptied bool
	// Misfit is set when a changed step met shapes at which a real block might do anything.
	Misfit bool
	// MayFail is set where a real block would either compute the same or stop.
	MayFail bool
	// Work is a measure of the time taken, in elements computed.
	Work int
	Ranges

	mayJump bool // rounding may have chosen some query's key, or the sign of a norm
}

// Pass is one run through the model.
type Pass struct {
	// Config says how the model is run.
	Config    suite.Config
	Model     *arch.Model
	Precision tolerance.Precision
	// Attention is the attention that is running, and Scores describes its scores in hand.
	Attention *arch.Attention
	Scores    Dims

	c       *Case
	options Options
	result  *Result
	usual   Steps

	traits      Trait                // those that every site has
	half        *tolerance.Precision // nil unless the pass rounds, and to a half precision
	perRounding float64              // 1 over the options' Rounding
	halfSums    bool

	scope  string // the prefix of the layer being run
	layout *Steps
	stack  *arch.Stack
	block  *arch.Block
	// lastNorm is the latest norm to have run, with its whole path.
	lastNorm arch.Norm
	memory   *memory
	buffers  [3][]float32

	taping    bool
	tape      []func()
	gradients map[*Array][]float64
	leaves    []string // the weights and inputs read, in order
}

// shapeError ends a pass.
type shapeError struct{ error }

// Run computes a case. The error says which shapes do not fit, or which tensor is missing.
func Run(c *Case, options Options) (result *Result, err error) {
	defer func() {
		if problem := recover(); problem != nil {
			shapes, ok := problem.(shapeError)
			if !ok {
				panic(problem)
			}
			result, err = nil, shapes.error
		}
	}()
	switch {
	case c.Config.Optimizer != "":
		return train(c, options), nil
	case c.Config.Generate > 0:
		return generate(c, options), nil
	}
	return answer(c, options), nil
}

func answer(c *Case, options Options) *Result {
	p := &Pass{
		Config: c.Config, Model: c.Model, c: c, options: options, usual: usualSteps(c.Model),
		result: &Result{Tensors: map[string]tensor.Tensor[float64]{}},
		taping: options.Gradients && c.Config.Gradients,
		memory: memories.Get().(*memory),
	}
	defer p.memory.release()
	if p.Precision = tolerance.Of(c.Config.DType); p.Precision.Half {
		if p.traits = Half | traitIf(p.Precision.Name == suite.Float16, Float16); options.Rounding != 0 {
			p.half, p.perRounding = &p.Precision, 1/options.Rounding
		}
	}
	output := p.model()
	p.result.keep(suite.Output, output)
	var loss *Array
	if c.Config.Loss != "" {
		loss = p.crossEntropy(output)
		p.result.keep("loss", loss)
	} else if p.taping {
		loss = p.Mul(output, p.input("grad_output"))
	}
	if p.taping {
		p.backward(loss)
	}
	return p.result
}

func (r *Result) keep(name string, a *Array) {
	r.Names = append(r.Names, name)
	r.Tensors[name] = tensor.Tensor[float64]{Shape: a.Shape, Data: a.Data}.Clone()
}

// stage records a tensor that is laid out as PyTorch's, and returns it.
func (p *Pass) stage(name string, x *Array) *Array {
	if p.options.Stages {
		p.result.keep(p.scope+name, x)
	}
	return x
}

// sequenceStage records a (batch, length, features) tensor in the input's layout, and returns it.
func (p *Pass) sequenceStage(name string, x *Array) *Array {
	if p.options.Stages {
		p.stage(name, p.leave(x))
	}
	return p.measured(&p.result.Stored, x)
}

// Misfit notes that a real block with this change might do anything here.
func (p *Pass) Misfit() { p.result.Misfit = true }

// MayFail notes that a real block with this change might stop here.
func (p *Pass) MayFail() { p.result.MayFail = true }

// require ends the pass unless two shapes fit.
func (p *Pass) require(fits bool, problem string, a, b tensor.Shape) {
	if !fits {
		misfit(problem, a, b)
	}
}

func misfit(problem string, a, b tensor.Shape) {
	panic(shapeError{errors.New(problem + ": " + a.String() + " and " + b.String())})
}

// optional returns a weight of the current layer, or nil.
func (p *Pass) optional(name string) *Array {
	name = p.scope + name
	w := p.c.Weights[name]
	if w != nil {
		p.read(name)
	}
	return w
}

func (p *Pass) weight(name string) *Array {
	w := p.optional(name)
	if w == nil {
		panic(shapeError{fmt.Errorf("the weight %s is missing", p.scope+name)})
	}
	return w
}

func (p *Pass) input(name string) *Array {
	x := p.c.Inputs[name]
	if x == nil {
		panic(shapeError{fmt.Errorf("the input %s is missing", name)})
	}
	return x
}

func (p *Pass) read(leaf string) {
	if p.taping && !slices.Contains(p.leaves, leaf) {
		p.leaves = append(p.leaves, leaf)
	}
}

func (p *Pass) round(value float64) float64 {
	if p.options.Rounding == 0 {
		return value
	}
	return float64(float32(value*p.options.Rounding)) / p.options.Rounding
}

// roundAll rounds values in place, and returns them.
func (p *Pass) roundAll(values []float64) []float64 {
	switch {
	case p.options.Rounding == 0:
	case p.half != nil:
		half, scale, back := *p.half, p.options.Rounding, p.perRounding
		for i, value := range values {
			values[i] = half.Round(value*scale) * back
		}
	case p.options.Rounding == 1:
		for i, value := range values {
			values[i] = float64(float32(value))
		}
	default:
		for i, value := range values {
			values[i] = p.round(value)
		}
	}
	return values
}

// rounded finishes an array that an operation has just made.
func (p *Pass) rounded(y *Array) *Array {
	p.roundAll(y.Data)
	return y
}

// onBackward records what to do with the gradient of y.
func (p *Pass) onBackward(y *Array, step func(dy []float64)) {
	p.tape = append(p.tape, func() {
		if dy, reached := p.gradients[y]; reached {
			step(p.roundAll(dy))
			delete(p.gradients, y)
		}
	})
}

func (p *Pass) gradient(x *Array) []float64 {
	if p.gradients[x] == nil {
		p.gradients[x] = make([]float64, len(x.Data))
	}
	return p.gradients[x]
}

// unwind takes the steps on the tape, from the last.
func (p *Pass) unwind() {
	for _, step := range slices.Backward(p.tape) {
		step()
	}
}

// backward keeps the gradient of the sum of loss for each weight and input, the last one read first.
func (p *Pass) backward(loss *Array) {
	p.gradients = map[*Array][]float64{loss: slices.Repeat([]float64{1}, len(loss.Data))}
	p.unwind()
	for _, name := range slices.Backward(p.leaves) {
		if leaf := cmp.Or(p.c.Weights[name], p.c.Inputs[name]); leaf != nil {
			p.result.Names = append(p.result.Names, "grad."+name) // a gradient is not in the pass's memory, so it needs no copy
			p.result.Tensors["grad."+name] = tensor.Tensor[float64]{Shape: slices.Clone(leaf.Shape), Data: p.roundAll(p.gradient(leaf))}
		}
	}
}
