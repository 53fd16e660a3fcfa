// Package onnxrun makes an ONNX file an implementation under test. ONNX Runtime runs it, in a process of its own.
package onnxrun

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"math"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/tensor"
	"github.com/torchparity/torchparity/goblock/tensorfile"
	"github.com/torchparity/torchparity/tools/internal/onnxfile"
	"github.com/torchparity/torchparity/tools/internal/pyenv"
	"github.com/torchparity/torchparity/tools/internal/subprocess"
)

// Environment is what ONNX Runtime is installed in. It is apart from PyTorch, which it could otherwise downgrade.
var Environment = pyenv.Spec{Packages: []string{"onnxruntime", "safetensors"}}

// File is an ONNX file as a [conformance.Graph].
type File struct {
	Model *onnxfile.Model
	// Python is an interpreter that has the packages of Environment.
	Python  string
	Timeout time.Duration
	Log     io.Writer

	// These are chosen on the first cases.
	inputs  *binding
	output  string
	further []string // the other outputs that have the names of the reference's
}

// Run implements conformance.Implementation, with every optimisation on. A case that does not fit the file's
// inputs is skipped.
func (f *File) Run(ctx context.Context, cases []*suite.Case) ([]conformance.Answer, error) {
	if err := f.choose(ctx, cases); err != nil {
		return nil, err
	}
	if f.inputs != nil {
		f.inputs.decoding = decodingOf(f.Model, f.output)
	}
	return f.run(ctx, cases, request{Optimise: true})
}

// RunPartly implements conformance.Graph.
func (f *File) RunPartly(ctx context.Context, c *suite.Case, optimised int) (conformance.Answer, error) {
	r := request{Optimise: optimised > 0}
	if r.Optimise {
		r.Exposed = f.results(f.Nodes()[optimised-1:])
	}
	answers, err := f.run(ctx, []*suite.Case{c}, r)
	if err != nil {
		return conformance.Answer{}, err
	}
	return answers[0], nil
}

// Results implements conformance.Graph.
func (f *File) Results(ctx context.Context, c *suite.Case) (map[string]tensor.Tensor[float64], error) {
	r := request{Exposed: f.results(f.Nodes())}
	r.Shown = r.Exposed
	answers, err := f.run(ctx, []*suite.Case{c}, r)
	if err != nil {
		return nil, err
	}
	return answers[0].Tensors, answers[0].Err
}

// results returns what some nodes compute, less what the file gives already.
func (f *File) results(nodes []conformance.Node) (names []string) {
	outputs := f.outputNames()
	for _, n := range nodes {
		for _, name := range n.Outputs {
			if name != "" && !slices.Contains(outputs, name) {
				names = append(names, name)
			}
		}
	}
	return names
}

func (f *File) outputNames() (names []string) {
	for _, output := range f.Model.Outputs {
		names = append(names, output.Name)
	}
	return names
}

// Remarks implements conformance.Graph.
func (f *File) Remarks() (notes, untried []string) {
	if f.inputs != nil {
		notes, untried = f.inputs.remarks()
	}
	used := append([]string{f.output}, f.further...)
	if f.inputs != nil && f.inputs.decoding != nil {
		used = slices.AppendSeq(used, maps.Values(f.inputs.decoding.Past))
	}
	if others := slices.DeleteFunc(f.outputNames(), func(name string) bool { return slices.Contains(used, name) }); len(others) > 0 {
		notes = append(notes, fmt.Sprintf("The file's output %s was compared.", f.output))
		untried = append(untried, "the output "+andMore(others))
	}
	return notes, untried
}

// andMore names the first of some things, and counts the rest.
func andMore(names []string) string {
	if len(names) == 1 {
		return names[0]
	}
	return fmt.Sprintf("%s and %d more", names[0], len(names)-1)
}

// request is what run_onnx.py is asked to do.
type request struct {
	Model    string            `json:"model"`
	External map[string]string `json:"external"`
	Optimise bool              `json:"optimise"`
	Outputs  []string          `json:"outputs"`
	Exposed  []string          `json:"exposed"`
	Shown    []string          `json:"shown"`
	Decoding *decoding         `json:"decoding"`
}

// run answers the cases that fit the file.
func (f *File) run(ctx context.Context, cases []*suite.Case, r request) ([]conformance.Answer, error) {
	answers := make([]conformance.Answer, len(cases))
	var fitting []*suite.Case
	var places []int
	for i, c := range cases {
		inputs, misfit := f.inputs.feed(c)
		if answers[i].Skip = misfit; misfit != "" {
			continue
		}
		fed := *c
		fed.Weights, fed.Inputs = nil, inputs
		fitting, places = append(fitting, &fed), append(places, i)
	}
	if len(fitting) == 0 {
		return answers, nil
	}

	args, remove, err := subprocess.Python(f.Python, "run_onnx.py")
	if err != nil {
		return nil, err
	}
	defer remove()
	if r.Model, r.External = f.Model.Paths[0], f.Model.External; r.Outputs == nil {
		r.Outputs = append([]string{f.output}, f.further...)
	}
	r.Decoding = f.inputs.decoding
	text, _ := json.Marshal(r) // strings always encode
	path := filepath.Join(filepath.Dir(args[1]), "request.json")
	if err := os.WriteFile(path, text, 0o600); err != nil {
		return nil, err
	}
	command := &subprocess.Command{Args: append(args, path), Env: []string{"ORT_DISABLE_TELEMETRY=1"}, Timeout: f.Timeout, Log: f.Log}
	given, err := command.Run(ctx, fitting)
	if failure, failed := errors.AsType[*subprocess.Failure](err); failed {
		if _, why, refused := strings.Cut(failure.Tail, "cannot load the file: "); refused {
			return nil, fmt.Errorf("ONNX Runtime cannot load %s: %s", r.Model, why)
		}
		failure.Program = "ONNX Runtime"
	}
	for i, answer := range given {
		answers[places[i]] = withNode(answer)
	}
	return answers, err
}

var (
	failedNode = regexp.MustCompile(`(?s)while running (\w+) node\. Name:'(.*?)' Status Message: (.*)`)
	// inRuntime matches the file, line and function of the runtime's own source, with which its messages begin.
	inRuntime = regexp.MustCompile(`^\S+:\d+ .*?\)( const)?( \[with .*?\])? `)
)

// withNode says in which node a case ended in an error.
func withNode(answer conformance.Answer) conformance.Answer {
	if answer.Err == nil {
		return answer
	}
	if parts := failedNode.FindStringSubmatch(answer.Err.Error()); parts != nil {
		answer.Raised.Node, answer.Log = parts[2], ""
		answer.Err = fmt.Errorf("the node %s (%s) fails: %s", parts[2], parts[1], inRuntime.ReplaceAllString(parts[3], ""))
	}
	return answer
}

// usualOutputs are the names of the output that a reference's is, where several have its shape.
var usualOutputs = []string{"logits", "last_hidden_state", "output"}

// choose binds the file's inputs, and finds which output is the reference's. It does so only once.
func (f *File) choose(ctx context.Context, cases []*suite.Case) (err error) {
	if f.output != "" || len(cases) == 0 {
		return nil
	}
	if f.inputs, err = bind(f.Model.Inputs, cases); err != nil {
		return err
	}
	index := slices.IndexFunc(cases, func(c *suite.Case) bool { _, misfit := f.inputs.feed(c); return misfit == "" })
	if index < 0 {
		_, misfit := f.inputs.feed(cases[0])
		return errors.New("no case of the reference fits the file, since " + misfit + "; --inputs gives one that does")
	}
	c := cases[index]
	want, _ := c.Expect(suite.Output)

	var fitting, described []string
	for _, output := range f.Model.Outputs {
		if _, isFurther := c.Expect(suite.Output + "." + output.Name); isFurther {
			f.further = append(f.further, output.Name)
			continue
		}
		if described = append(described, output.String()); output.DType.IsFloat() && mayHave(output, want.Value.Shape) {
			fitting = append(fitting, output.Name)
		}
	}
	for _, name := range usualOutputs {
		if slices.Contains(fitting, name) {
			fitting = []string{name}
		}
	}
	switch len(fitting) {
	case 0:
		return fmt.Errorf("the reference's output has shape %v, and the file has none like it, only %s; --against-call says what the reference returns",
			want.Value.Shape, strings.Join(described[:min(len(described), 6)], ", "))
	case 1:
		f.output = fitting[0]
		return nil
	}

	answers, err := f.run(ctx, []*suite.Case{c}, request{Optimise: true, Outputs: fitting})
	if err != nil {
		return err
	}
	nearest := math.Inf(1)
	for i, name := range fitting {
		got := answers[0].Tensors[suite.Output+"."+name]
		if i == 0 {
			f.output, got = name, answers[0].Tensors[suite.Output]
		}
		if got.Shape.Equal(want.Value.Shape) && conformance.Gap(got.Data, want.Value.Data) < nearest {
			f.output, nearest = name, conformance.Gap(got.Data, want.Value.Data)
		}
	}
	return nil
}

// mayHave reports whether an output can have a shape. Exporters often declare the example's batch and length for an
// output in which they are free, so only the rank and the last axis count.
func mayHave(output onnxfile.Value, shape []int) bool {
	if last := len(shape) - 1; output.Axes != nil {
		return len(output.Axes) == len(shape) && (last < 0 || output.Axes[last].Size < 0 || output.Axes[last].Size == shape[last])
	}
	return true
}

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
