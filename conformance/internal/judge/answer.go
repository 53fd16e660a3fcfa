// Package judge holds what every check and review shares: an answer, its one comparison with what is expected, and
// the findings. Package conformance gives its types their public names.
package judge

import (
	"context"

	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/arch"
	"github.com/torchparity/torchparity/goblock/tensor"
)

// Implementation is anything under test: goblock, a Go function, a program, another PyTorch.
type Implementation interface {
	// Run returns one Answer for each case, in order. Trouble with one case belongs in that case's Answer. An error
	// means that it stopped: any answers beside it are still judged, and a zero Answer is a case that it did not reach.
	Run(ctx context.Context, cases []*suite.Case) ([]Answer, error)
}

// Answer is what an implementation made of one case.
type Answer struct {
	// Tensors holds "output" and, by name, any stages and gradients.
	Tensors map[string]tensor.Tensor[float64]
	// Others are the Tensors that a class gave for the same masks, put to it in other ways, by way. The worst is judged.
	Others map[string]map[string]tensor.Tensor[float64]
	// DType is the dtype in which "output" was answered.
	DType string
	// Skip, if not empty, says why the case does not apply.
	Skip string
	// Err is what went wrong. It fails the case.
	Err error
	// Raised is the line of a class that Err came from.
	Raised arch.Origin
	// Sign is what further calls of a class showed about Err, if anything.
	Sign Sign
	// Log is the end of what a program printed. It is shown when the answer cannot be compared.
	Log string
	// Unread names the weights that the implementation never asked for.
	Unread []string
}

// IsGiven reports whether the implementation reached the case.
func (a Answer) IsGiven() bool { return a.Tensors != nil || a.Skip != "" || a.Err != nil }

// Sign is a fact about an error of a class, by which a limit is told from a fault.
type Sign string

// The signs.
const (
	Stated      Sign = "stated"   // it is a raise or an assert of the class's own, which read no values
	OutOfMemory Sign = "memory"   // an allocation failed
	InBackward  Sign = "backward" // the forward pass ran
	OfDType     Sign = "dtype"    // the same call runs in float32
	OfBuild     Sign = "build"    // the plainest call of that build fails too
	OfLength    Sign = "length"   // shorter sequences run, and longer ones fail too
	OfBatch     Sign = "batch"    // smaller batches run, and larger ones fail too
	OfMask      Sign = "mask"     // the same call runs with no mask
)
