package builtin

import (
	"fmt"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock"
	"github.com/torchparity/torchparity/goblock/op"
	"github.com/torchparity/torchparity/goblock/tensor"
)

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
