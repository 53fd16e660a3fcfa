package onnxrun

import (
	"slices"
	"strings"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/goblock/tensorfile"
)

// quantising are the parts of the names of operators that work with quantised values.
var quantising = strings.Fields("Quantize QLinear Integer NBits Bnb4 FpQ4 QAttention QGemm QEmbed QOrdered QMoE")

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
		node := conformance.Node{Name: n.Name, Operator: n.Operator, Outputs: n.Outputs, Module: n.Module}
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

// isQuantised reports whether a tensor is a matrix of 8 bits or fewer. Ones and zeros are a mask.
func isQuantised(t *tensorfile.Tensor) bool {
	if t.DType == tensorfile.Bool || t.DType.Bits() != 8 || len(t.Shape) < 2 || len(t.Shape) > 3 || t.Shape[0] < 2 {
		return false
	} else if t.Shape[len(t.Shape)-2] != t.Shape[len(t.Shape)-1] {
		return true
	}
	values, err := tensorfile.Values[float32](t)
	return err != nil || slices.ContainsFunc(values.Data, func(value float32) bool { return value != 0 && value != 1 })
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

// Fixed returns the inputs that hold data, with -1 for an axis that is free. What an axis means is the reference's to say.
func (f *File) Fixed() (inputs []Input) {
	for _, input := range f.Model.Inputs {
		if meaning := meaningOf(input.Name); len(input.Axes) > 1 && (meaning == "" || strings.HasSuffix(meaning, "ids")) {
			fixed := Input{IsFloat: input.DType.IsFloat()}
			for _, axis := range input.Axes {
				fixed.Shape = append(fixed.Shape, axis.Size)
			}
			inputs = append(inputs, fixed)
		}
	}
	return inputs
}

// Input is the shape that a file demands of an input.
type Input struct {
	Shape   []int `json:"shape"`
	IsFloat bool  `json:"is_float"`
}
