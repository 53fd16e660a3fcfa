package reference

import (
	"context"

	"github.com/torchparity/torchparity/conformance/internal/judge"
	"github.com/torchparity/torchparity/conformance/internal/steps"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/tensor"
)

// Graph is an Implementation that is made of nodes, as an ONNX file is, and whose runtime optimises them.
// A review against a reference looks inside it for the first node that is wrong.
type Graph interface {
	judge.Implementation
	// Nodes returns those that lead from the inputs to the output, in an order in which they can run.
	Nodes() []steps.Node
	// RunPartly answers a case with only the first few nodes left to the optimiser. With 0 it is off.
	RunPartly(ctx context.Context, c *suite.Case, optimised int) (judge.Answer, error)
	// Results runs a case with the optimiser off, and returns the output and every node's floating-point results.
	Results(ctx context.Context, c *suite.Case) (map[string]tensor.Tensor[float64], error)
	// Remarks says how the cases were fitted to the graph, and what of it they left untried.
	Remarks() (notes, untried []string)
}
