package diagnose

import (
	"cmp"
	"maps"
	"math"
	"slices"
	"strings"

	"gonum.org/v1/gonum/floats"

	"github.com/torchparity/torchparity/conformance/internal/list"
	"github.com/torchparity/torchparity/conformance/internal/probe"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/tensor"
	"github.com/torchparity/torchparity/goblock/tensorfile"
)

// This file takes a whole model's answer apart. Its further tensors, under any names, are matched to PyTorch's stages
// by value. Two hidden states in a row are then a case of the layer between them, and its answer.

// splitModels adds a group for each layer that the block answered only as a part of a model that is wrong.
func (q *Inquiry) splitModels() error {
	var layers []*suite.Case
	for _, o := range q.result.Counted {
		if path := o.LayerPath(); path != "" && len(o.Expected) > 0 {
			if layers = append(layers, o.Case); !slices.Contains(q.layerPaths, path) {
				q.layerPaths = append(q.layerPaths, path)
			}
		}
	}
	for _, g := range list.Keep(q.groups, isWholeModel) {
		source := list.First(g.cases, func(o *Observation) bool {
			return len(o.Tensors) > 1 && slices.ContainsFunc(o.Expected, suite.Expected.IsStage)
		})
		if source == nil || !g.fails() {
			continue
		}
		own := list.Drop(layers, func(c *suite.Case) bool {
			return c.ModelPrefix() != source.WeightsPrefix || c.Config.DType != source.Config.DType || !slices.ContainsFunc(c.Expected, suite.Expected.IsStage)
		})
		names := matchStages(source, timeline(source.Case, own))
		for _, o := range g.counted() {
			o.rename(names)
		}
		for _, layer := range own {
			isWrongAlone := func(other *group) bool { return other.template.WeightsPrefix == layer.WeightsPrefix && other.fails() }
			if !slices.ContainsFunc(q.groups, isWrongAlone) {
				if err := q.addLayer(g, source, layer); err != nil {
					return err
				}
			}
		}
	}
	// The first layer that is wrong is the one to show.
	slices.SortStableFunc(q.groups, func(a, b *group) int {
		return cmp.Compare(uint(slices.Index(q.layerPaths, a.path())), uint(slices.Index(q.layerPaths, b.path())))
	})
	return nil
}

// timeline returns a model's stages, and those inside its layers. Each layer was recorded on its input in that case.
func timeline(model *suite.Case, layers []*suite.Case) []suite.Expected {
	stages := list.Keep(model.Expected, func(e suite.Expected) bool { return e.IsStage() || isOutput(e) })
	for _, layer := range layers {
		output, _ := layer.Expect(suite.Output)
		for _, e := range layer.Expected {
			if e.IsStage() && !slices.Equal(e.Value.Data, output.Value.Data) {
				e.Name = layer.LayerPath() + "." + e.Name
				stages = append(stages, e)
			}
		}
	}
	return stages
}

// twin is the block's tensor for a stage.
type twin struct {
	name string
	// swapped is set when its first two axes are the other way round.
	swapped bool
	// like is the stage's shape in the recorded case.
	like     tensor.Shape
	distance float64
}

// matchStages gives each tensor to the stage that it is nearest, and each stage the nearest of those that it got.
// A tensor that is wrong is still far nearer to its own stage than to another.
func matchStages(o *Observation, stages []suite.Expected) map[string]twin {
	const farthest = 0.5 // of the stage's own length
	twins := map[string]twin{}
	for _, name := range slices.Sorted(maps.Keys(o.Tensors)) {
		if name == suite.Output || o.Tensors[name].Validate() != nil {
			continue
		}
		best, stage := twin{distance: farthest}, ""
		for _, swapped := range []bool{false, true} {
			values := inOrder(o.Tensors[name], swapped)
			for _, want := range stages {
				if len(values) != len(want.Value.Data) {
					continue
				}
				distance := floats.Distance(values, want.Value.Data, 2) / floats.Norm(want.Value.Data, 2)
				if name == want.Name && !swapped && o.Tensors[name].Shape.Equal(want.Value.Shape) {
					distance = -1 // its name says so
				}
				// Of stages with the same values, such as a stack and its last layer, the first is meant.
				if distance < best.distance {
					best, stage = twin{name, swapped, want.Value.Shape, distance}, want.Name
				}
			}
		}
		if held, taken := twins[stage]; stage != "" && stage != suite.Output && (!taken || best.distance < held.distance) {
			twins[stage] = best
		}
	}
	return twins
}

// inOrder returns a tensor's values, or those that it has once its first two axes are exchanged.
func inOrder(t tensor.Tensor[float64], swapped bool) []float64 {
	if !swapped || len(t.Shape) < 3 || len(t.Data) == 0 {
		return t.Data
	}
	rows, columns := t.Shape[0], t.Shape[1]
	width, values := len(t.Data)/(rows*columns), make([]float64, 0, len(t.Data))
	for column := range columns {
		for row := range rows {
			values = append(values, t.Data[(row*columns+column)*width:][:width]...)
		}
	}
	return values
}

// rename gives the reply's tensors the names and shapes of their stages, and drops those that have none.
func (o *Observation) rename(twins map[string]twin) {
	if o.Tensors == nil {
		return
	}
	renamed := maps.Clone(o.Tensors)
	maps.DeleteFunc(renamed, func(name string, _ tensor.Tensor[float64]) bool { return suite.Expected{Name: name}.IsStage() })
	size := probe.SizeOf(o.Case)
	for stage, t := range twins {
		given := o.Tensors[t.name]
		if given.Absent() || given.Validate() != nil {
			continue
		}
		shape := t.like
		if shape.Len() != len(given.Data) { // a probe, of which only sequences are of use
			width := shape[len(shape)-1]
			if shape = (tensor.Shape{size.Batch, len(given.Data) / (size.Batch * width), width}); !o.Config.BatchFirst {
				shape[0], shape[1] = shape[1], shape[0]
			}
		}
		if shape.Len() == len(given.Data) && len(shape) == len(t.like) {
			renamed[stage] = tensor.Of(inOrder(given, t.swapped), shape...)
		}
	}
	o.Tensors = renamed
}

// addLayer adds the group of one layer of a model, if the block gives the layer's input and its output.
func (q *Inquiry) addLayer(model *group, source *Observation, layer *suite.Case) error {
	g := &group{source: source}
	for _, o := range model.counted() {
		if o != source && (o.Role != probe.OneToken && o.Role != probe.FewTokens || o.Config.DType != source.Config.DType) {
			continue
		}
		if part := layerWithin(o, source.Case, layer); part != nil {
			g.cases, g.template = append(g.cases, part), part
		}
	}
	if g.template == nil {
		return nil
	}
	q.groups = append(q.groups, g)
	g.checks, g.cases = g.cases[:len(g.cases)-1], g.cases[len(g.cases)-1:]
	return inParallel(q.ctx, g.counted(), (*Observation).judge)
}

// layerWithin returns what one layer made of its input in a model's answer, or nil. recorded has the model's stages.
func layerWithin(o *Observation, recorded, layer *suite.Case) *Observation {
	path, own := layer.LayerPath(), "src"
	if layer.Config.HasCrossAttention() {
		own = "tgt"
	}
	given := func(stage string) *tensorfile.Tensor {
		if t := o.Tensors[stage]; !t.Absent() && !slices.ContainsFunc(t.Data, math.IsNaN) {
			return tensorfile.From(t).As(tensorfile.DType(o.Config.DType))
		}
		return nil
	}
	inputs := tensorfile.Tensors{own: cmp.Or(given(stageOf(recorded, layer.Inputs[own])), unchanged(o, recorded, layer, own))}
	if layer.Config.HasCrossAttention() {
		inputs["memory"] = cmp.Or(given(stageOf(recorded, layer.Inputs["memory"])), unchanged(o, recorded, layer, "memory"))
	}
	if o.Tensors[path].Absent() || slices.Contains(slices.Collect(maps.Values(inputs)), nil) {
		return nil
	}
	for name, mask := range o.Inputs {
		if owner, _, _ := strings.Cut(name, "_"); strings.HasSuffix(name, "_mask") && inputs[owner] != nil {
			inputs[name] = mask
		}
	}
	c := &suite.Case{Name: o.Name, Group: o.Group, Config: layer.Config, Weights: layer.Weights, WeightsPrefix: layer.WeightsPrefix, Inputs: inputs}
	if c.Config.Causal = o.Config.Causal && (own == "tgt" || !o.Config.HasEncoder()); c.Config.Causal && inputs[own+"_mask"] == nil {
		inputs[own+"_mask"] = probe.CausalMask(probe.SizeOf(c).Length)
	}

	part := newObservation(probe.Probe{Case: c}, o.loader, true)
	part.leastShare = errorShare(layer, o.Config.DType)
	part.Tensors = map[string]tensor.Tensor[float64]{suite.Output: o.Tensors[path]}
	for name, t := range o.Tensors {
		if stage, inside := strings.CutPrefix(name, path+"."); inside {
			part.Tensors[stage] = t
		}
	}
	return part
}

// stageOf returns the first stage of a model that a layer's recorded input is, or "".
func stageOf(model *suite.Case, input *tensorfile.Tensor) string {
	const rounding = 1e-3
	values, err := tensorfile.Values[float64](input)
	for _, e := range model.Expected {
		if err == nil && e.Value.Shape.Equal(values.Shape) && floats.Distance(values.Data, e.Value.Data, 2) <= rounding*floats.Norm(values.Data, 2) {
			return e.Name
		}
	}
	return ""
}

// unchanged returns the input of a stack that one of its layers takes as it is, or nil.
func unchanged(o *Observation, recorded, layer *suite.Case, name string) *tensorfile.Tensor {
	if input := recorded.Inputs[name]; input != nil && equalTensors(tensorfile.Tensors{name: input}, tensorfile.Tensors{name: layer.Inputs[name]}) {
		return o.Inputs[name]
	}
	return nil
}
