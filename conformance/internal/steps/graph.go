package steps

import (
	"math"

	"github.com/torchparity/torchparity/conformance/internal/judge"
)

// Node is one operation of a Graph.
type Node struct {
	Name, Operator  string
	Inputs, Outputs []string
	// Module is the one that it was exported from, if the graph says.
	Module string
	// Moves is set if it only copies, converts or rearranges values, and Rearranges if it does the last.
	Moves, Rearranges bool
	// Quantised is set if it computes with integers of a few bits, or with weights that were rounded to those.
	Quantised bool
}

// String returns the node as in "/h.0/attn/Div (Div)".
func (n Node) String() string { return n.Name + " (" + n.Operator + ")" }

// Measured describes one result of a node. Ranked is empty unless ranks were given for its size.
type Measured struct {
	Size   int
	Ranked []float64
	// Distances has the length of its difference from each tensor that was given, as a share of that one's length.
	// It is nil if none is of its size.
	Distances []float64
}

// Leap is how many times an error must grow in one layer to be more than rounding, which adds up little by little.
const Leap = 3

// unrelated is an error at which two tensors have little in common.
const unrelated = 0.7

// errorByLayer finds, for each layer in turn, the node whose result is nearest to that layer's.
func (in *Inside) errorByLayer(ofOutput float64) (layers []judge.LayerError) {
	index, from := -1, 0
	for _, step := range in.steps {
		if step.Ends == "" {
			continue
		}
		index++
		nearest, least := -1, math.Inf(1)
		for i := from; i < len(in.nodes); i++ {
			for _, name := range in.nodes[i].Outputs {
				if distances := in.measured[name].Distances; len(distances) > index && distances[index] < least {
					nearest, least = i, distances[index]
				}
			}
		}
		// Where no node is near though the output is, the graph has that layer's result in another layout or not at all.
		if nearest >= 0 && (least < unrelated || ofOutput >= unrelated) {
			layers, from = append(layers, judge.LayerError{Layer: step.Ends, Node: in.nodes[nearest].Name, Error: judge.Number(least)}), nearest+1
		}
	}
	return layers
}
