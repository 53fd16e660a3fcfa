package bench

import (
	"hash/fnv"
	"math"
	"math/rand/v2"
	"strings"

	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock"
	"github.com/torchparity/torchparity/goblock/op"
	"github.com/torchparity/torchparity/goblock/tensor"
	"github.com/torchparity/torchparity/goblock/tensorfile"
)

// randomFor gives each tensor a stream of its own, so that its values depend on nothing but its name.
func randomFor(name string) *rand.Rand {
	hash := fnv.New64a()
	hash.Write([]byte(name))
	return rand.New(rand.NewPCG(hash.Sum64(), 0))
}

// draw returns uniform values that are the same numbers in both dtypes.
func draw[T tensor.Float](name string, mean, deviation float64, shape ...int) tensor.Tensor[T] {
	t, random := tensor.New[T](shape...), randomFor(name)
	for i := range t.Data {
		t.Data[i] = T(float32(mean + deviation*math.Sqrt(3)*(2*random.Float64()-1)))
	}
	return t
}

// randomModel has no weight at a default of 0 or 1, which would hide a fault, and keeps activations near 1.
func randomModel[T tensor.Float](c suite.Config) (*goblock.Model[T], error) {
	return goblock.Build(goblock.Filled(func(p goblock.Parameter) []T {
		switch {
		case len(p.Shape) == 2:
			return draw[T](p.Name, 0, 1/math.Sqrt(float64(p.Shape[1])), p.Shape...).Data
		case strings.HasSuffix(p.Name, "bias"):
			return draw[T](p.Name, 0, 0.1, p.Shape...).Data
		}
		return draw[T](p.Name, 1, 0.1, p.Shape...).Data
	}), c.Short())
}

// workload is a job's model and inputs, ready to run through goblock's public API.
type workload[T tensor.Float] struct {
	Job
	model      *goblock.Model[T]
	input      goblock.Input[T]
	gradOutput tensor.Tensor[T]
	named      tensorfile.Tensors // the inputs under PyTorch's names

	pass   *op.Pass[T]
	output tensor.Tensor[T]
	tokens tensor.Tensor[int64]
}

func newWorkload[T tensor.Float](j Job, model *goblock.Model[T], options op.Options) (*workload[T], error) {
	pass, err := op.NewPass[T](options)
	if err != nil {
		return nil, err
	}
	c := j.Config
	pass.Record = c.Gradients
	w := &workload[T]{Job: j, model: model, pass: pass, named: tensorfile.Tensors{}}
	in := &w.input
	in.Causal = c.Causal
	switch {
	case c.IsModel():
		in.Tokens, in.SrcPadding = w.tokenIDs(), w.padding("src")
	case c.Layer == suite.Transformer:
		in.Src, in.SrcPadding = w.sequence("src", c.DModel), w.padding("src")
		in.Tgt, in.TgtPadding, in.MemoryPadding = w.sequence("tgt", c.DModel), w.padding("tgt"), w.padding("memory")
	case c.HasCrossAttention():
		in.Tgt, in.TgtPadding = w.sequence("tgt", c.DModel), w.padding("tgt")
		in.Memory, in.MemoryPadding = w.sequence("memory", c.DModel), w.padding("memory")
	default:
		in.Src, in.SrcPadding = w.sequence("src", c.DModel), w.padding("src")
	}
	if c.Gradients && c.Layer == suite.GPT {
		w.gradOutput = w.sequence("grad_output", c.VocabSize)
	} else if c.Gradients {
		w.gradOutput = w.sequence("grad_output", c.DModel)
	}
	return w, nil
}

func (w *workload[T]) sequence(name string, width int) tensor.Tensor[T] {
	t := draw[T](name, 0, 1, w.Batch, w.Seq, width)
	if !w.Config.BatchFirst {
		t.Shape[0], t.Shape[1] = w.Seq, w.Batch
	}
	w.named[name] = tensorfile.From(t)
	return t
}

func (w *workload[T]) tokenIDs() tensor.Tensor[int64] {
	ids, random := tensor.New[int64](w.Batch, w.Seq), randomFor("input_ids")
	for i := range ids.Data {
		ids.Data[i] = random.Int64N(int64(w.Config.VocabSize))
	}
	w.named["input_ids"] = tensorfile.From(ids)
	return ids
}

func (w *workload[T]) padding(of string) op.Mask[T] {
	if !w.Padded {
		return op.Mask[T]{}
	}
	hide := tensor.New[bool](w.Batch, w.Seq)
	for i := range hide.Data {
		hide.Data[i] = i%w.Seq >= w.length(i/w.Seq)
	}
	w.named[of+"_key_padding_mask"] = tensorfile.From(hide)
	return op.BoolMask[T](hide)
}

// call is what is timed. It does what Model.ForwardInto does, on a pass with the chosen kernels and threads.
func (w *workload[T]) call() (err error) {
	if w.Config.Generate > 0 {
		w.tokens, err = w.model.GenerateOn(w.pass, w.input.Tokens, w.Config.Generate)
		return err
	}
	y, err := w.model.Apply(w.pass, w.input)
	if err != nil {
		return err
	}
	dims := y.Dims()
	w.output.Shape, w.output.Data = append(w.output.Shape[:0], dims[:]...), append(w.output.Data[:0], y.Data...)
	if w.Config.Gradients {
		w.pass.Backward(y, w.gradOutput.Data)
	}
	return nil
}

// answer returns all that the last call computed.
func (w *workload[T]) answer() tensorfile.Tensors {
	if w.Config.Generate > 0 {
		return tensorfile.Tensors{suite.Output: tensorfile.From(w.tokens)}
	}
	answer := tensorfile.Tensors{suite.Output: tensorfile.From(w.output)}
	if w.Config.Gradients {
		for name, gradient := range w.model.Weights().Gradients(w.pass) {
			answer["grad."+name] = tensorfile.From(gradient)
		}
		for _, name := range []string{"src", "tgt", "memory"} {
			if gradient := w.pass.InputGradient(name); !gradient.Absent() {
				answer["grad."+name] = tensorfile.From(gradient)
			}
		}
	}
	return answer
}

// asCase returns what a peer is given. A causal mask is left for it to make, if it needs one.
func (w *workload[T]) asCase() *suite.Case {
	weights := tensorfile.Tensors{}
	for name, value := range w.model.Weights().StateDict() {
		weights[name] = tensorfile.From(value)
	}
	return &suite.Case{Name: "bench", Config: w.Config, Weights: weights, Inputs: w.named}
}
