package onnxrun

import (
	"fmt"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/tensorfile"
)

var (
	copying     = strings.Fields("Cast CastLike Dropout Identity Squeeze Unsqueeze")
	rearranging = strings.Fields("Concat Expand Flatten Reshape Slice Split Tile Transpose")
	// quantising are the parts of the names of operators that work with quantised values.
	quantising = strings.Fields("Quantize QLinear Integer NBits Bnb4 FpQ4 QAttention QGemm QEmbed QOrdered QMoE")
)

// Nodes implements conformance.Graph.
func (f *File) Nodes() (nodes []conformance.Node) {
	varies, quantised := map[string]bool{}, map[string]bool{}
	for _, input := range f.Model.Inputs {
		varies[input.Name] = true
	}
	for name, t := range f.Model.Tensors {
		quantised[name] = isQuantised(t)
	}
	needed, read := make([]bool, len(f.Model.Nodes)), map[string]bool{f.output: true}
	for i, n := range slices.Backward(f.Model.Nodes) {
		needed[i] = slices.ContainsFunc(n.Outputs, func(name string) bool { return read[name] })
		for _, name := range n.Inputs {
			read[name] = read[name] || needed[i] && name != ""
		}
	}
	for i, n := range f.Model.Nodes {
		node := conformance.Node{Name: n.Name, Operator: n.Operator, Inputs: n.Inputs, Outputs: n.Outputs, Module: n.Module}
		node.Rearranges = slices.Contains(rearranging, n.Operator)
		node.Moves = node.Rearranges || slices.Contains(copying, n.Operator)
		node.Quantised = slices.ContainsFunc(quantising, func(part string) bool { return strings.Contains(n.Operator, part) }) ||
			slices.ContainsFunc(n.Inputs, func(name string) bool { return quantised[name] })
		depends := slices.ContainsFunc(n.Inputs, func(name string) bool { return varies[name] })
		for _, name := range n.Outputs {
			varies[name], quantised[name] = depends && name != "", !depends && node.Quantised
		}
		if depends && needed[i] {
			nodes = append(nodes, node)
		}
	}
	return nodes
}

// isQuantised reports whether a tensor is a matrix of 8 bits or fewer. A square of ones and zeros, which is how some
// models keep their causal mask, has more axes.
func isQuantised(t *tensorfile.Tensor) bool {
	return t.DType != tensorfile.Bool && t.DType.Bits() == 8 && (len(t.Shape) == 2 || len(t.Shape) == 3) && t.Shape[0] > 1
}

// DType returns the precision that the file computes in: that of most of its weights, or else of its output.
func (f *File) DType() string {
	counts, most := map[tensorfile.DType]int{}, tensorfile.Float32
	for _, output := range f.Model.Outputs {
		counts[output.DType]++
	}
	for name, t := range f.Model.Tensors {
		if !f.Model.Constants[name] {
			counts[t.DType] += t.Shape.Len()
		}
	}
	for _, dtype := range []tensorfile.DType{tensorfile.Float16, tensorfile.BFloat16, tensorfile.Float64} {
		if counts[dtype] > counts[most] {
			most = dtype
		}
	}
	return string(most)
}

// Pin adds to some settings what the file has fixed: its precision, and any batch size and length.
func (f *File) Pin(settings suite.Settings) (suite.Settings, error) {
	fixed := map[string]int{}
	for _, input := range f.Model.Inputs {
		if isCache(input.Name) || len(input.Axes) < 2 {
			continue
		}
		if size := input.Axes[0].Size; size > 0 && fixed["batch"] == 0 {
			fixed["batch"] = size
		}
		// Token ids say more than vectors, which may be a sound's features.
		isIDs, isVectors := len(input.Axes) == 2 && !input.DType.IsFloat(), len(input.Axes) == 3 && input.DType.IsFloat()
		if size := input.Axes[1].Size; size > 0 && (isIDs && fixed["ids"] == 0 || isVectors && fixed["seq"] == 0) {
			if fixed["seq"] = size; isIDs {
				fixed["ids"] = size
			}
		}
	}
	for _, key := range []string{"batch", "seq"} {
		if given, _ := settings.Int(key, fixed[key]); fixed[key] > 0 && given != fixed[key] {
			return settings, fmt.Errorf("%w: %s is %d, and the file has it fixed at %d", suite.ErrSettings, key, given, fixed[key])
		} else if fixed[key] > 0 {
			settings = settings.With(key, given)
		}
	}
	return settings.With("dtype", f.DType()), nil
}
