package conformance

import (
	"context"

	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/tensor"
)

// Graph is an Implementation that is made of nodes, as an ONNX file is, and whose runtime optimises them.
// A review against a reference looks inside it for the first node that is wrong.
type Graph interface {
	Implementation
	// Nodes returns those that lead from the inputs to the output, in an order in which they can run.
	Nodes() []Node
	// RunPartly answers a case with only the first few nodes left to the optimiser. With 0 it is off.
	RunPartly(ctx context.Context, c *suite.Case, optimised int) (Answer, error)
	// Measure runs a case with the optimiser off, and describes the nodes' floating-point results, by their names.
	// ranks says, for each number of elements, which of the sorted values are wanted.
	Measure(ctx context.Context, c *suite.Case, ranks map[int][]int, like []tensor.Tensor[float64]) (map[string]Measured, error)
	// Remarks says how the cases were fitted to the graph, and what of it they left untried.
	Remarks() (notes, untried []string)
}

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
