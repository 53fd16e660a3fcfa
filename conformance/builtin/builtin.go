// Package builtin makes goblock an implementation under test, through its public API alone.
package builtin

import (
	"context"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock"
	"github.com/torchparity/torchparity/goblock/op"
	"github.com/torchparity/torchparity/goblock/tensor"
	"github.com/torchparity/torchparity/goblock/tensorfile"
)

// Goblock answers cases with goblock. The zero value uses the fastest kernels.
type Goblock struct{ op.Options }

// New returns goblock with the fastest kernels.
func New() Goblock { return Goblock{} }

// Run answers the cases, several at a time.
func (g Goblock) Run(ctx context.Context, cases []*suite.Case) ([]conformance.Answer, error) {
	answers := make([]conformance.Answer, len(cases))
	var next atomic.Int64
	var group errgroup.Group
	for range workers(cases) {
		group.Go(func() error {
			single, err := op.NewPass[float32](g.Options)
			if err != nil {
				return err
			}
			double, err := op.NewPass[float64](g.Options)
			for i := int(next.Add(1)) - 1; err == nil && i < len(cases); i = int(next.Add(1)) - 1 {
				if cases[i].Config.DType == suite.Float64 {
					answers[i] = answer(double, cases[i])
				} else {
					answers[i] = answer(single, cases[i])
				}
				err = ctx.Err()
			}
			return err
		})
	}
	return answers, group.Wait()
}

// workers is 1 if any model is large, so that one at a time is in memory. Its operations use all cores.
func workers(cases []*suite.Case) int {
	const largeWidth = 256
	if slices.ContainsFunc(cases, func(c *suite.Case) bool { return c.Config.DModel >= largeWidth }) {
		return 1
	}
	return runtime.GOMAXPROCS(0)
}

// trial is one case on its way to an answer.
type trial[T tensor.Float] struct {
	*suite.Case
	pass    *op.Pass[T]
	model   *goblock.Model[T]
	in      *inputs[T]
	tensors map[string]tensor.Tensor[float64]
}

func answer[T tensor.Float](p *op.Pass[T], c *suite.Case) conformance.Answer {
	t := trial[T]{Case: c, pass: p, tensors: map[string]tensor.Tensor[float64]{}}
	if err := t.run(); err != nil {
		return conformance.Answer{Err: err}
	}
	return conformance.Answer{Tensors: t.tensors, DType: c.Config.DType}
}

func (t *trial[T]) run() (err error) {
	if t.model, err = goblock.Build(goblock.Stored[T](t.Weights), t.Config.Short()); err != nil {
		return err
	}
	if t.in, err = readInputs[T](t.Case); err != nil {
		return err
	}
	t.pass.Training, t.pass.Keep, t.pass.Trace = t.Config.Training, t.in.keep, nil
	t.pass.Record = t.Config.Gradients || t.Config.Optimizer != ""
	switch {
	case t.Config.Optimizer != "":
		return t.train()
	case t.Config.Generate > 0:
		return t.generate()
	case len(t.Config.Chunks) > 0:
		return t.inChunks()
	default:
		return t.once()
	}
}

func (t *trial[T]) emit(name string, value tensor.Tensor[T]) {
	t.tensors[name] = tensor.Convert[float64](value)
}

func (t *trial[T]) emitAll(prefix string, values map[string]tensor.Tensor[T]) {
	for name, value := range values {
		t.emit(prefix+name, value)
	}
}

func (t *trial[T]) once() error {
	t.pass.Trace = func(stage string) bool {
		_, expected := t.Expect(stage)
		return expected
	}
	y, err := t.model.Apply(t.pass, t.in.Input)
	if err != nil {
		return err
	}
	t.emit(suite.Output, t.asGiven(y.Tensor()))
	for _, stage := range t.pass.Stages() {
		t.emit(stage.Name, stage.Tensor)
	}
	grad := t.in.gradOutput.Data
	if t.Config.Loss != "" {
		if y, err = t.loss(y); err != nil {
			return err
		}
		t.emit("loss", tensor.Of(y.Data))
		grad = []T{1}
	}
	if !t.Config.Gradients {
		return nil
	}
	if len(grad) != len(y.Data) {
		return fmt.Errorf("grad_output has shape %v, and the output %v", t.in.gradOutput.Shape, y.Dims())
	}
	t.pass.Backward(y, grad)
	t.emitAll("grad.", t.model.Weights().Gradients(t.pass))
	for _, name := range []string{"src", "tgt", "memory"} {
		if gradient := t.pass.InputGradient(name); !gradient.Absent() {
			t.emit("grad."+name, t.asGiven(gradient))
		}
	}
	return nil
}

// asGiven drops the batch of one that a pass gives to an unbatched input.
func (t *trial[T]) asGiven(y tensor.Tensor[T]) tensor.Tensor[T] {
	if len(t.in.Src.Shape) == 2 || len(t.in.Tgt.Shape) == 2 {
		y.Shape = tensor.Shape{y.Shape[0] * y.Shape[1], y.Shape[2]}
	}
	return y
}

func (t *trial[T]) loss(logits *op.Value[T]) (*op.Value[T], error) {
	return t.pass.CrossEntropy(logits, t.in.targets.Data, t.Config.LabelSmoothing, t.Config.IgnoredTarget())
}

func (t *trial[T]) train() error {
	c, adam := t.Config, goblock.NewAdam(t.model.Weights(), 0)
	adam.Rate, adam.Beta1, adam.Beta2, adam.Eps = c.Adam()
	adam.WeightDecay, adam.Decoupled = c.WeightDecay, c.Optimizer == "adamw"
	if adam.Schedule = goblock.LinearWarmup(c.Warmup); c.Schedule == "inverse_sqrt" {
		adam.Schedule = goblock.InverseSqrt(c.Warmup)
	}
	losses := tensor.New[T](c.Steps)
	for step := range losses.Data {
		logits, err := t.model.Apply(t.pass, t.in.Input)
		if err != nil {
			return err
		}
		loss, err := t.loss(logits)
		if err != nil {
			return err
		}
		losses.Data[step] = loss.Data[0]
		t.pass.Backward(loss, nil)
		if err := adam.Step(t.pass); err != nil {
			return err
		}
	}
	t.emit(suite.Output, losses)
	t.emitAll("trained.", t.model.Weights().StateDict())
	return nil
}

// inputs are all of a case's inputs, in goblock's types.
type inputs[T tensor.Float] struct {
	goblock.Input[T]
	keep       map[string]tensor.Tensor[bool]
	gradOutput tensor.Tensor[T]
	targets    tensor.Tensor[int64]
}

func readInputs[T tensor.Float](c *suite.Case) (*inputs[T], error) {
	in := &inputs[T]{keep: map[string]tensor.Tensor[bool]{}}
	in.Causal = c.Config.Causal
	places := map[string]any{
		"src": &in.Src, "src_mask": &in.SrcMask, "src_key_padding_mask": &in.SrcPadding,
		"tgt": &in.Tgt, "tgt_mask": &in.TgtMask, "tgt_key_padding_mask": &in.TgtPadding,
		"memory": &in.Memory, "memory_mask": &in.MemoryMask, "memory_key_padding_mask": &in.MemoryPadding,
		"input_ids": &in.Tokens, "decoder_input_ids": &in.TgtTokens, "token_type_ids": &in.TokenTypes, "targets": &in.targets, "grad_output": &in.gradOutput,
	}
	for name, t := range c.Inputs {
		var err error
		switch place := places[name].(type) {
		case *tensor.Tensor[T]:
			*place, err = tensorfile.Values[T](t)
		case *tensor.Tensor[int64]:
			*place, err = tensorfile.Values[int64](t)
		case *op.Mask[T]:
			*place, err = readMask[T](t)
		default:
			site, isKeep := strings.CutPrefix(name, "keep.")
			if !isKeep {
				return nil, fmt.Errorf("goblock has no input %q", name)
			}
			in.keep[site], err = tensorfile.Values[bool](t)
		}
		if err != nil {
			return nil, fmt.Errorf("input %s: %w", name, err)
		}
	}
	return in, nil
}

func readMask[T tensor.Float](t *tensorfile.Tensor) (op.Mask[T], error) {
	if t.DType.IsFloat() {
		add, err := tensorfile.Values[T](t)
		return op.FloatMask(add), err
	}
	hide, err := tensorfile.Values[bool](t)
	return op.BoolMask[T](hide), err
}

func (t *trial[T]) generate() error {
	tokens, err := t.model.GenerateOn(t.pass, t.in.Tokens, t.Config.Generate)
	if err != nil {
		return err
	}
	t.tensors[suite.Output], err = tensorfile.Values[float64](tensorfile.From(tokens))
	return err
}

// inChunks feeds the sequence through a cache, piece by piece.
func (t *trial[T]) inChunks() error {
	whole, in, axis := t.in.Input, t.in.Input, 0
	if t.model.Config().BatchFirst {
		axis = 1
	}
	in.Cache = new(goblock.Cache[T])
	shape, sequence, wholeSequence := whole.Src.Shape, &in.Src, whole.Src
	if t.Config.HasCrossAttention() { // Causal stands for the self-attention mask
		shape, sequence, wholeSequence, in.TgtMask = whole.Tgt.Shape, &in.Tgt, whole.Tgt, op.Mask[T]{}
	} else {
		in.SrcMask = op.Mask[T]{}
	}
	tokens, wholeTokens := &in.Tokens, whole.Tokens
	if t.Config.HasEncoder() {
		tokens, wholeTokens = &in.TgtTokens, whole.TgtTokens
	}
	if t.Config.IsModel() {
		shape = wholeTokens.Shape
	}

	var output tensor.Tensor[T]
	for _, length := range t.Config.Chunks {
		first := in.Cache.Len()
		if len(shape) <= axis || length < 1 || first+length > shape[axis] {
			return fmt.Errorf("the chunks %v do not fit an input of shape %v", t.Config.Chunks, shape)
		}
		if t.Config.IsModel() {
			*tokens = narrow(wholeTokens, axis, first, length)
		} else {
			*sequence = narrow(wholeSequence, axis, first, length)
		}
		y, err := t.model.Apply(t.pass, in)
		if err != nil {
			return err
		}
		if first == 0 {
			dims := y.Dims()
			dims[axis] = shape[axis]
			output = tensor.New[T](dims[:]...)
		}
		runs(output, axis, first, length, func(run []T, offset int) { copy(run, y.Data[offset:]) })
	}
	t.emit(suite.Output, output)
	return nil
}

// narrow copies length positions along an axis, from first on.
func narrow[E tensor.Element](whole tensor.Tensor[E], axis, first, length int) tensor.Tensor[E] {
	part := tensor.Of[E](nil, whole.Shape...)
	part.Shape[axis] = length
	runs(whole, axis, first, length, func(run []E, _ int) { part.Data = append(part.Data, run...) })
	return part
}

// runs visits the contiguous runs that make up such a part, each with its offset in the part.
func runs[E tensor.Element](whole tensor.Tensor[E], axis, first, length int, visit func(run []E, offset int)) {
	inner := whole.Shape[axis+1:].Len()
	for outer := range whole.Shape[:axis].Len() {
		visit(whole.Data[(outer*whole.Shape[axis]+first)*inner:][:length*inner], outer*length*inner)
	}
}
