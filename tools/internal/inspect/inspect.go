// Package inspect describes a tensor file: what it holds, how many parameters that makes,
// and which Transformer the names and shapes belong to.
package inspect

import (
	"maps"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/goblock/tensor"
	"github.com/torchparity/torchparity/goblock/tensorfile"
	"github.com/torchparity/torchparity/tools/internal/gguffile"
	"github.com/torchparity/torchparity/tools/internal/onnxfile"
)

// Summary describes a file.
type Summary struct {
	Format   tensorfile.Format `json:"format"`
	Shards   []string          `json:"shards,omitempty"`
	Metadata map[string]string `json:"metadata,omitempty"`

	// Parameters counts each stored weight once. SharedParameters is how many more there would be without tying.
	Parameters       int64 `json:"parameters"`
	SharedParameters int64 `json:"shared_parameters"`
	// OtherElements are those of buffers and training state.
	OtherElements int64 `json:"other_elements"`
	// Bytes is the size of all readable tensors, each written out in full.
	Bytes int64 `json:"bytes"`
	// DataRead says whether Read has been through the data, and so checked any checksums.
	DataRead bool `json:"data_read"`

	// Graph is set for an ONNX file.
	Graph *Graph `json:"graph,omitempty"`

	Architectures []Architecture `json:"architectures"`
	Tensors       []Tensor       `json:"tensors"`
}

// Role is what a tensor is for, as far as its name and dtype tell.
type Role string

// The roles.
const (
	Parameter     Role = "parameter"
	Buffer        Role = "buffer"
	TrainingState Role = "training state"
	Constant      Role = "constant" // of an ONNX graph
)

// Tensor describes one tensor.
type Tensor struct {
	Name  string           `json:"name"`
	DType tensorfile.DType `json:"dtype"`
	Shape tensor.Shape     `json:"shape"`
	Role  Role             `json:"role"`
	// SharesWith names the largest tensor whose data this one overlaps. Tied says that the two are the very same view.
	SharesWith string `json:"shares_with,omitempty"`
	Tied       bool   `json:"tied,omitempty"`
	// Transposes names the nn.Linear weight that an ONNX exporter made this tensor from.
	Transposes string `json:"transposes,omitempty"`
	Unreadable string `json:"unreadable,omitempty"`
	Stats      *Stats `json:"stats,omitempty"`

	stored *tensorfile.Tensor
}

// Summarise describes a file from its list of tensors, and reads no data.
func Summarise(file *tensorfile.File) *Summary { return summarise(file, roleOf) }

func summarise(file *tensorfile.File, roleOf func(string, *tensorfile.Tensor) Role) *Summary {
	s := &Summary{Format: file.Format, Shards: file.Shards, Metadata: file.Metadata}
	owners := sharedWith(file.Tensors)
	parameters := make(tensorfile.Tensors, len(file.Tensors))
	s.Tensors = make([]Tensor, 0, len(file.Tensors))
	for _, name := range slices.SortedFunc(maps.Keys(file.Tensors), tensorfile.CompareNames) {
		stored := file.Tensors[name]
		t := Tensor{Name: name, DType: stored.DType, Shape: stored.Shape, Role: roleOf(name, stored), stored: stored}
		if owner, shares := owners[name]; shares {
			t.SharesWith, t.Tied = owner, tensorfile.SameStorage(stored, file.Tensors[owner])
		}
		if err := stored.Err(); err != nil {
			t.Unreadable = err.Error()
		} else {
			s.Bytes += stored.Bytes()
		}
		if t.Role == Parameter {
			parameters[name] = stored
			s.SharedParameters += int64(t.Shape.Len())
		} else {
			s.OtherElements += int64(t.Shape.Len())
		}
		s.Tensors = append(s.Tensors, t)
	}
	for _, overlap := range parameters.Overlaps() {
		s.Parameters += overlap.Elements
	}
	s.SharedParameters -= s.Parameters
	s.Architectures = recognise(parameters)
	return s
}

// sharedWith points each tensor that shares data at the largest in its group.
func sharedWith(tensors tensorfile.Tensors) map[string]string {
	owners := map[string]string{}
	for _, overlap := range tensors.Overlaps() {
		if len(overlap.Names) == 1 {
			continue
		}
		largest := slices.MaxFunc(overlap.Names, func(a, b string) int { return tensors[a].Shape.Len() - tensors[b].Shape.Len() })
		for _, name := range overlap.Names {
			if name != largest {
				owners[name] = largest
			}
		}
	}
	return owners
}

// A state dict does not say which of its tensors are parameters, so these customary names stand in.
var (
	trainingParts = []string{
		"optimizer", "optimizers", "optimiser", "optimizer_state", "optimizer_states", "optimizer_state_dict", "param_groups",
		"lr_scheduler", "lr_schedulers", "scheduler_state_dict", "callbacks", "hyper_parameters", "rng_state",
	}
	bufferNames = []string{
		"running_mean", "running_var", "inv_freq", "cos_cached", "sin_cached", "freqs_cis",
		"masked_bias", "mask", "causal_mask", "attn_mask", "tril", "pe",
	}
)

func roleOf(name string, t *tensorfile.Tensor) Role {
	parts := strings.Split(name, ".")
	last := parts[len(parts)-1]
	for i, part := range parts {
		perParameter := part == "state" && i+2 < len(parts) && isNumber(parts[i+1]) // an optimiser's state.0.exp_avg
		if perParameter || slices.Contains(trainingParts, part) {
			return TrainingState
		}
	}
	switch {
	case len(parts) == 1 && (last == "loss" || strings.HasSuffix(last, "_loss")):
		return TrainingState
	case t.DType == tensorfile.Bool || t.DType == "other" || t.Incidental(),
		t.DType.IsInteger() && !strings.HasSuffix(last, "weight"), // quantised weights are integers
		slices.Contains(bufferNames, last),
		parts[0] == "constants" && len(t.Shape) == 0,                                // a number in traced code
		last == "bias" && len(t.Shape) == 4 && strings.HasSuffix(name, "attn.bias"): // GPT-2's causal mask
		return Buffer
	}
	return Parameter
}

func isNumber(text string) bool { return text != "" && strings.Trim(text, "0123456789") == "" }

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

// GGUF is the Format of a GGUF file, whose data is never read.
const GGUF tensorfile.Format = "GGUF"

// SummariseGGUF describes the tensors that a GGUF file has under a prefix, with their axes in PyTorch's order.
func SummariseGGUF(file *gguffile.File, prefix string) *Summary {
	s := &Summary{Format: GGUF, Metadata: file.Metadata, Architectures: []Architecture{}, Tensors: []Tensor{}}
	if len(file.Paths) > 1 {
		s.Shards = file.Paths
	}
	for _, info := range file.Tensors {
		if prefix != "" && !strings.HasPrefix(info.Name+".", strings.TrimSuffix(prefix, ".")+".") {
			continue
		}
		t := Tensor{Name: info.Name, DType: tensorfile.DType(info.Type.String()), Role: Parameter}
		for _, size := range slices.Backward(info.Dimensions) {
			t.Shape = append(t.Shape, int(size))
		}
		s.Tensors, s.Parameters, s.Bytes = append(s.Tensors, t), s.Parameters+int64(info.Elements()), s.Bytes+int64(info.Bytes())
	}
	return s
}
