package builtin

import (
	"fmt"

	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock"
	"github.com/torchparity/torchparity/goblock/op"
	"github.com/torchparity/torchparity/goblock/tensor"
	"github.com/torchparity/torchparity/goblock/tensorfile"
)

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
