// Package steps finds where a block first departs from a reference module that is recorded, and so cannot be run on the
// block's own values. It matches their sorted values with those of the recorded steps.
package steps

import (
	"cmp"
	"maps"
	"math"
	"regexp"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/conformance/internal/tolerance"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/arch"
	"github.com/torchparity/torchparity/goblock/tensor"
)

// Node is one operation of a Graph.
type Node struct {
	Name, Operator string
	Outputs        []string
	// Module is the one that it was exported from, if the graph says.
	Module string
	// Quantised is set if it computes with integers of a few bits, or with weights that were rounded to those.
	Quantised bool
}

// String returns the node as in "/h.0/attn/Div (Div)".
func (n Node) String() string { return n.Name + " (" + n.Operator + ")" }

// match pairs one of an answer's tensors with the step of the reference whose sorted values are nearest.
type match struct {
	Tensor string
	Step   int
	// Distance is the largest difference between the sorted values.
	Distance float64
}

// matchesOf returns a match for each tensor that has the size of some step, in the order of the steps.
func matchesOf(steps []suite.Step, tensors map[string]tensor.Tensor[float64]) []match {
	var matches []match
	for _, name := range slices.Sorted(maps.Keys(tensors)) {
		values, best := tensors[name].Data, match{Tensor: name, Step: -1, Distance: math.Inf(1)}
		isSorted := false
		for i, step := range steps {
			if step.Count != len(values) || name == suite.Output {
				continue
			}
			if !isSorted {
				values, isSorted = slices.Sorted(slices.Values(values)), true
			}
			distance := 0.0
			for n, rank := range step.Ranks {
				distance = max(distance, math.Abs(values[rank]-step.Values[n]))
			}
			if distance < best.Distance {
				best.Step, best.Distance = i, distance
			}
		}
		if best.Step >= 0 {
			matches = append(matches, best)
		}
	}
	slices.SortStableFunc(matches, func(a, b match) int { return a.Step - b.Step })
	return matches
}

// Place is where an answer's other tensors say that a difference starts.
type Place struct {
	// Stage is the smallest module that holds every step in doubt, and Layer is the layer that holds that.
	Stage, Layer string
	// Tensor is the block's first that is wrong, if that is known.
	Tensor, Summary string
	// Suspects are the modules of those steps.
	Suspects                []string
	Source, ReferenceSource arch.Origin
}

// A tensor that is nearer than this to a step, for its size, is taken to be that step gone wrong.
const nearMiss = 0.02

// InTensors says where a difference starts, from an answer's other tensors. One is right if it is within margin
// times a step's own error.
func InTensors(steps []suite.Step, tensors map[string]tensor.Tensor[float64], margin float64) (place Place, found bool) {
	matches := matchesOf(steps, tensors)
	// What a right tensor was computed from is right too.
	right, lastRight := make([]bool, len(steps)), match{Step: -1}
	for _, m := range matches {
		if m.Distance <= margin*steps[m.Step].OwnError {
			right[m.Step], lastRight = true, m
		}
	}
	withAncestors(steps, right)

	first := match{Step: len(steps) - 1}
	if index := slices.IndexFunc(matches, func(m match) bool {
		return !right[m.Step] && m.Distance < nearMiss*tolerance.Largest(steps[m.Step].Values)
	}); index >= 0 {
		first = matches[index]
	} else if lastRight.Step < 0 {
		return place, false
	}
	// A program that gives one layer's result gives the next one's too, however far off that is.
	if last := lastRight.Step; last >= 0 && slices.ContainsFunc(matches, func(m match) bool { return !right[m.Step] || m.Distance > margin*steps[m.Step].OwnError }) {
		for i := last + 1; i < first.Step; i++ {
			if !right[i] && steps[i].Source == steps[last].Source && anyLayer(steps[i].Module) == anyLayer(steps[last].Module) {
				first = match{Step: i}
			}
		}
	}
	doubted := make([]bool, len(steps))
	doubted[first.Step] = true
	withAncestors(steps, doubted)
	for i, step := range steps {
		if doubted[i] && !right[i] && !slices.Contains(place.Suspects, step.Module) {
			place.Suspects, place.ReferenceSource = append(place.Suspects, step.Module), cmp.Or(place.ReferenceSource, step.Source)
		}
	}
	if place.Suspects == nil {
		return Place{Stage: suite.Output, Summary: "every step is right, and the output is laid out or finished in another way"}, true
	}
	place.Stage = cmp.Or(commonModule(place.Suspects), place.Suspects[0])
	place.Layer, place.Tensor = LayerOf(place.Stage), first.Tensor
	place.Summary = "the difference starts in " + place.Stage
	if first.Tensor != "" {
		place.Summary += ": your tensor " + first.Tensor + " is the first that is wrong"
	} else {
		place.Summary += ": your tensor " + lastRight.Tensor + " is the last that is right"
	}
	return place, true
}

func withAncestors(steps []suite.Step, marked []bool) {
	for i, step := range slices.Backward(steps) {
		for _, from := range step.From {
			marked[from] = marked[from] || marked[i]
		}
	}
}

var (
	layerPath   = regexp.MustCompile(`^.*?\.\d+\b`)
	layerNumber = regexp.MustCompile(`\.\d+\b`)
)

// LayerOf returns the path of the layer that holds a module, or "".
func LayerOf(module string) string { return layerPath.FindString(module) }

func anyLayer(module string) string { return layerNumber.ReplaceAllString(module, ".*") }

func commonModule(modules []string) string {
	common := strings.Split(modules[0], ".")
	for _, module := range modules {
		for !strings.HasPrefix(module+".", strings.Join(common, ".")+".") && len(common) > 0 {
			common = common[:len(common)-1]
		}
	}
	return strings.Join(common, ".")
}
