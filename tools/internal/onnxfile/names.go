package onnxfile

import (
	"maps"
	"regexp"
	"strings"

	"github.com/torchparity/torchparity/goblock/tensorfile"
)

// Format is what a [tensorfile.File] says of a model's tensors.
const Format tensorfile.Format = "ONNX"

// generated matches the names that exporters make up, as for a weight that they have transposed.
var generated = regexp.MustCompile(`^(onnx::\w+_|val_|_v_)?\d+`)

func isGenerated(name string) bool {
	return generated.MatchString(name) && !strings.Contains(name, ".") || strings.HasPrefix(name, "/")
}

// innermostScope reads the module from torch.export's list, which ends with the operation: [”, 'h.0', 'h.0.mlp', 'add'].
func innermostScope(list string) string {
	scopes := strings.Split(strings.Trim(list, "[]"), ", ")
	return strings.Trim(scopes[max(len(scopes)-2, 0)], `'"`)
}

// moduleInName reads the module from a name that TorchScript's exporter gave, such as /h.0/mlp/Add.
func moduleInName(name string) string {
	parts := strings.Split(name, "/")
	if len(parts) < 3 || parts[0] != "" {
		return ""
	}
	return strings.Join(parts[1:len(parts)-1], ".")
}

// Linears finds the weights of nn.Linear, which exporters store transposed and under a name of their own making.
// It returns PyTorch's name for each, by the file's. That comes from the bias that is added next, or else from the
// module that the product is in.
func (m *Model) Linears() map[string]string {
	biases, uses := map[string]string{}, map[string]int{} // by the value that each is added to
	for _, n := range m.Nodes {
		if n.Operator != "Add" || len(n.Inputs) != 2 {
			continue
		}
		for i, name := range n.Inputs {
			if module, isBias := strings.CutSuffix(name, "bias"); isBias {
				biases[n.Inputs[1-i]] = module + "weight"
				uses[module+"weight"]++
			}
		}
	}
	names, claims := map[string]string{}, map[string]int{}
	for _, n := range m.Nodes {
		if n.Operator != "MatMul" || len(n.Inputs) != 2 || len(n.Outputs) != 1 {
			continue
		}
		own, name := n.Inputs[1], biases[n.Outputs[0]]
		// An exporter stores equal biases once, so a bias may be another module's.
		if n.Module != "" && (name == "" || uses[name] > 1) {
			name = n.Module + ".weight"
		}
		if t := m.Tensors[own]; t != nil && len(t.Shape) == 2 && isGenerated(own) && name != "" && m.Tensors[name] == nil && names[own] == "" {
			names[own] = name
			claims[name]++
		}
	}
	maps.DeleteFunc(names, func(_, name string) bool { return claims[name] > 1 })
	return names
}

// File returns the model's tensors, for a caller that will take those under a prefix. A made-up name is under none,
// so where there is a prefix they go by PyTorch's.
func (m *Model) File(prefix string) *tensorfile.File {
	file := &tensorfile.File{Format: Format, Tensors: m.Tensors, Paths: m.Paths}
	if prefix != "" {
		file.Tensors = m.AsInPyTorch()
	}
	return file
}

// AsInPyTorch returns the tensors with those that [Model.Linears] finds under PyTorch's names, and in its layout.
func (m *Model) AsInPyTorch() tensorfile.Tensors {
	tensors, linears := tensorfile.Tensors{}, m.Linears()
	for own, t := range m.Tensors {
		if name := linears[own]; name != "" {
			own, t = name, t.Transposed()
		}
		tensors[own] = t
	}
	return tensors
}

// Weights returns what a state dict would hold: the floats under PyTorch's names. An exporter stores equal weights
// once, and gives their other names to Identity nodes.
func (m *Model) Weights() tensorfile.Tensors {
	weights := m.AsInPyTorch()
	for _, n := range m.Nodes {
		if n.Operator == "Identity" && len(n.Inputs) == 1 && len(n.Outputs) == 1 && weights[n.Inputs[0]] != nil {
			weights[n.Outputs[0]] = weights[n.Inputs[0]]
		}
	}
	maps.DeleteFunc(weights, func(name string, t *tensorfile.Tensor) bool {
		return !t.DType.IsFloat() || t.DType.Bits() < 16 || t.Savable() != nil || m.Constants[name]
	})
	return weights
}
