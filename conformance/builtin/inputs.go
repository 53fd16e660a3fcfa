package builtin

import (
	"fmt"
	"strings"

	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock"
	"github.com/torchparity/torchparity/goblock/op"
	"github.com/torchparity/torchparity/goblock/tensor"
	"github.com/torchparity/torchparity/goblock/tensorfile"
)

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
