package inspect

import (
	"maps"
	"strings"

	"github.com/torchparity/torchparity/goblock/tensorfile"
	"github.com/torchparity/torchparity/tools/internal/onnxfile"
)

// Graph is what an ONNX file has beside its tensors.
type Graph struct {
	Inputs  []string `json:"inputs"`
	Outputs []string `json:"outputs"`
	// Nodes and Operators count those of subgraphs and functions too.
	Nodes        int            `json:"nodes"`
	Operators    map[string]int `json:"operators"`
	Constants    int            `json:"constants"`
	ExternalData []string       `json:"external_data,omitempty"`
}

// SummariseONNX is Summarise for the tensors that an ONNX model has under a prefix.
func SummariseONNX(model *onnxfile.Model, prefix string) *Summary {
	file := model.File(prefix)
	file.Tensors = file.Tensors.Under(prefix)
	role := func(name string, t *tensorfile.Tensor) Role {
		switch {
		case model.Constants[name]:
			return Constant
		case strings.HasSuffix(name, "_scale") && model.Tensors[strings.TrimSuffix(name, "scale")+"quantized"] != nil, strings.HasSuffix(name, "_zero_point"):
			return Buffer
		case t.DType.IsInteger() && t.DType.Bits() == 8 && len(t.Shape) > 1: // quantised
			return Parameter
		}
		return roleOf(name, t)
	}
	s := summarise(file, role)
	s.Graph = &Graph{Operators: model.Operators, ExternalData: model.Paths[1:]}
	for _, count := range model.Operators {
		s.Graph.Nodes += count
	}
	for _, input := range model.Inputs {
		s.Graph.Inputs = append(s.Graph.Inputs, input.String())
	}
	for _, output := range model.Outputs {
		s.Graph.Outputs = append(s.Graph.Outputs, output.String())
	}
	linears := model.Linears()
	for i, t := range s.Tensors {
		if s.Tensors[i].Transposes = linears[t.Name]; t.Role == Constant {
			s.Graph.Constants++
		}
	}
	parameters := model.AsInPyTorch().Under(prefix)
	maps.DeleteFunc(parameters, func(name string, t *tensorfile.Tensor) bool { return role(name, t) != Parameter })
	s.Architectures = recognise(parameters)
	return s
}
