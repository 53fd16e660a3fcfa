// Package conformance checks an implementation of Transformer blocks against PyTorch's recorded
// results. Check runs the cases, compares the answers and finds the first stage that diverges;
// Review goes on to name the cause. Both return a Report.
package conformance

import (
	"context"

	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/arch"
	"github.com/torchparity/torchparity/goblock/tensor"
)

// Implementation is anything under test: goblock, a Go function, a program, another PyTorch.
type Implementation interface {
	// Run returns one Answer for each case, in order. An error means that it could not run at all;
	// trouble with one case belongs in that case's Answer.
	Run(ctx context.Context, cases []*suite.Case) ([]Answer, error)
}

// Answer is what an implementation made of one case.
type Answer struct {
	// Tensors holds "output" and, by name, any stages and gradients.
	Tensors map[string]tensor.Tensor[float64]
	// DType is the dtype in which "output" was answered.
	DType string
	// Skip, if not empty, says why the case does not apply.
	Skip string
	// Err is what went wrong. It fails the case.
	Err error
	// Raised is the line of a class that Err came from.
	Raised arch.Origin
	// Log is the end of what a program printed. It is shown when the answer cannot be compared.
	Log string
	// Unread names the weights that the implementation never asked for.
	Unread []string
}
