// Package onnxfile reads an ONNX file: its inputs and outputs, its nodes, and every tensor that it stores.
// It runs nothing, and reads a tensor's data only when that is asked for.
//
// The numbers of fields are those of onnx.proto.
package onnxfile

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/torchparity/torchparity/goblock/tensorfile"
)

const (
	maxItems = 2_000_000 // nodes, their inputs and outputs, and tensors
	maxDepth = 64        // of graphs within graphs
)

// Model is an ONNX file.
type Model struct {
	// Inputs are those that a caller must give. Nodes are the main graph's, in an order in which they can run.
	Inputs, Outputs []Value
	Nodes           []Node
	// Operators counts the nodes of each type, in subgraphs and functions too.
	Operators map[string]int

	// Tensors holds every stored tensor: initializers and the values of attributes, wherever they are.
	Tensors tensorfile.Tensors
	// Constants names those that are plainly part of the graph and no weights: single numbers, shapes and masks.
	Constants map[string]bool
	// Paths are the file itself, and then those of its external data.
	Paths []string
	// External gives the path of each data file, by the location that the model has for it.
	External map[string]string
}

// Value is an input or an output. Its DType is empty if it is no tensor, and its Axes are nil if the file gives none.
type Value struct {
	Name  string
	DType tensorfile.DType
	Axes  []Axis
}

// Axis has a fixed Size, or else Size is -1 and it may have a Name.
type Axis struct {
	Size int
	Name string
}

// String returns the value as in "input_ids int64 (batch, 128)".
func (v Value) String() string {
	var axes []string
	for _, axis := range v.Axes {
		if axis.Size >= 0 {
			axes = append(axes, strconv.Itoa(axis.Size))
		} else {
			axes = append(axes, cmp.Or(axis.Name, "?"))
		}
	}
	if v.Axes == nil {
		return strings.TrimSpace(v.Name + " " + string(v.DType))
	}
	return fmt.Sprintf("%s %s (%s)", v.Name, v.DType, strings.Join(axes, ", "))
}

// Node is one operation.
type Node struct {
	// Name is the node's own or, if it has none, that of its first output.
	Name, Operator string
	// Inputs end with any that its subgraphs read.
	Inputs, Outputs []string
	// Module is the path of the PyTorch module that it was exported from, if the file says.
	Module string
}

// Open reads the description of a model.
func Open(path string) (*Model, error) {
	model, err := open(path)
	if pathErr, ok := err.(*fs.PathError); ok { //nolint:errorlint // the path is about to be given
		err = pathErr.Err
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return model, nil
}

func open(path string) (*Model, error) {
	size, err := regularSize(path)
	if err != nil {
		return nil, err
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return read(path, file, reopened(path), size)
}

// reader is the state of one reading.
type reader struct {
	wire
	*Model
	data    io.ReaderAt // the file, for as long as the model's tensors are used
	items   int
	sizes   map[string]int64 // of the data files, by location
	weights map[string]bool  // the names that the main graph stores a tensor under
	repeats map[string]int   // how many tensors have had each name
}

func read(path string, file, data io.ReaderAt, size int64) (*Model, error) {
	r := &reader{wire: wire{file: file, size: size}, data: data, sizes: map[string]int64{}, repeats: map[string]int{}, weights: map[string]bool{}, Model: &Model{
		Operators: map[string]int{}, Tensors: tensorfile.Tensors{}, Constants: map[string]bool{}, Paths: []string{path}, External: map[string]string{},
	}}
	hasGraph := false
	for f := range r.fields(span{0, size}) {
		switch f.number {
		case 7:
			hasGraph = true
			r.graph(f, 0)
		case 20: // training_info, which holds two graphs
			for part := range r.message(f) {
				if part.number <= 2 {
					r.graph(part, 1)
				}
			}
		case 25:
			r.function(f)
		}
	}
	if !hasGraph {
		r.fail(errors.New("it has no graph, so it is cut short or not an ONNX file"))
	}
	if r.checkExpansion(); r.err != nil {
		return nil, r.err
	}
	// Old files list their weights among the inputs too.
	r.Inputs = slices.DeleteFunc(r.Inputs, func(v Value) bool { return r.weights[v.Name] })
	return r.Model, nil
}

func (r *reader) count() {
	if r.items++; r.items > maxItems {
		r.fail(fmt.Errorf("its graph has more than %d parts", maxItems))
	}
}

// graph returns the names that the graph's nodes read. The main graph has depth 0.
func (r *reader) graph(graph field, depth int) (reads []string) {
	if depth > maxDepth {
		r.fail(fmt.Errorf("its graphs are nested more than %d deep", maxDepth))
	}
	// Weights go first, so that it is a constant that gets another name where two have the same.
	for f := range r.message(graph) {
		switch f.number {
		case 5:
			r.tensor(f, "", false)
			for _, name := range r.within(f, 8) {
				r.weights[r.string(name)] = depth == 0 || r.weights[r.string(name)]
			}
		case 15:
			r.sparse(f, "")
		}
	}
	for f := range r.message(graph) {
		switch {
		case f.number == 1 && depth == 0:
			r.Nodes = append(r.Nodes, r.node(f, depth))
		case f.number == 1:
			reads = append(reads, r.node(f, depth).Inputs...)
		case f.number == 11 && depth == 0:
			r.Inputs = append(r.Inputs, r.value(f))
		case f.number == 12 && depth == 0:
			r.Outputs = append(r.Outputs, r.value(f))
		}
	}
	return reads
}

func (r *reader) function(function field) {
	for f := range r.message(function) {
		switch f.number {
		case 7:
			r.node(f, 1)
		case 11: // the default of an attribute
			r.attribute(f, &Node{Name: "default"}, 1)
		}
	}
}

func (r *reader) node(node field, depth int) (n Node) {
	for f := range r.message(node) {
		switch r.count(); f.number {
		case 1:
			n.Inputs = append(n.Inputs, r.string(f))
		case 2:
			n.Outputs = append(n.Outputs, r.string(f))
		case 3:
			n.Name = r.string(f)
		case 4:
			n.Operator = r.string(f)
		case 9:
			if key, value := r.entry(f); key == "pkg.torch.onnx.name_scopes" {
				n.Module = innermostScope(r.string(value))
			}
		}
	}
	if n.Name == "" && len(n.Outputs) > 0 {
		n.Name = n.Outputs[0]
	}
	n.Module = cmp.Or(n.Module, moduleInName(n.Name))
	r.count()
	r.Operators[n.Operator]++
	for f := range r.message(node) {
		if f.number == 5 {
			r.attribute(f, &n, depth)
		}
	}
	return n
}

func (r *reader) attribute(attribute field, n *Node, depth int) {
	name, isConstant := "", n.Operator == "Constant" && len(n.Outputs) == 1
	for f := range r.message(attribute) {
		if f.number == 1 {
			name = r.string(f)
		}
	}
	path := n.Name + "." + name
	if isConstant {
		path = n.Outputs[0]
		r.plainConstant(attribute, name, path)
	}
	for f := range r.message(attribute) {
		switch f.number {
		case 5, 10:
			r.tensor(f, path, true)
		case 22, 23:
			r.sparse(f, path)
		case 6, 11:
			n.Inputs = append(n.Inputs, r.graph(f, depth+1)...)
		}
	}
}

func (r *reader) value(info field) (v Value) {
	r.count()
	for f := range r.message(info) {
		if f.number == 1 {
			v.Name = r.string(f)
		}
	}
	for _, tensorType := range r.within(info, 2, 1) {
		for f := range r.message(tensorType) {
			switch f.number {
			case 1:
				v.DType = elementTypes[f.value].dtype
			case 2:
				v.Axes = []Axis{}
				for _, dim := range r.within(f, 1) {
					v.Axes = append(v.Axes, r.axis(dim))
				}
			}
		}
	}
	return v
}

func (r *reader) axis(dim field) Axis {
	axis := Axis{Size: -1}
	for f := range r.message(dim) {
		switch {
		case f.number == 1 && f.value < 1<<31:
			axis.Size = int(f.value)
		case f.number == 2:
			axis.Name = r.string(f)
		}
	}
	return axis
}

// within returns the fields at a path of field numbers.
func (r *reader) within(message field, path ...int) (found []field) {
	if len(path) == 0 {
		r.count()
		return []field{message}
	}
	for f := range r.message(message) {
		if int(f.number) == path[0] {
			found = append(found, r.within(f, path[1:]...)...)
		}
	}
	return found
}
