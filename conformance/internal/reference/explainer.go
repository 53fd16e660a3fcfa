package reference

import (
	"context"

	"github.com/torchparity/torchparity/conformance/internal/judge"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/tensor"
)

// Explainer can run a reference module again, with edits. It proposes, and the review judges.
type Explainer interface {
	Explain(ctx context.Context, q Question) (*Explanation, error)
	// Zeroed runs the reference on a case with some of its weights set to zero.
	Zeroed(ctx context.Context, c *suite.Case, weights []string) (Edited, error)
}

// Question asks why some answers differ from the reference's.
type Question struct {
	// Wrong has the clearest first. An edit should leave the Right ones as they are.
	Wrong, Right []Outcome
	// Suspects are the modules that the answer's other tensors leave in doubt. It is nil if they say nothing.
	Suspects []string
}

// Outcome is an answer's output, and how far it may be from the reference's.
type Outcome struct {
	Case      *suite.Case
	Output    tensor.Tensor[float64]
	Threshold float64
}

// Explanation is what an Explainer proposes.
type Explanation struct {
	Causes []Cause
	// Layers are the paths of the reference's layers, in order.
	Layers []string
	// Edited holds the outputs of the reference with every edit, by the ID of a wrong case.
	Edited map[string]Edited
	// Notes say why less was tried than usual.
	Notes []string
	// Got and Want are the first values inside the two modules that differ, if they can be laid side by side.
	Got, Want tensor.Tensor[float64]
}

// Edited is an output in float64, and in float32 or the case's half precision.
type Edited struct{ Truth, Rough tensor.Tensor[float64] }

// Cause is one edit or, with the ID Unexplained, the place where what is left begins. With the ID of
// reduced precision, it is the step at which a class loses that.
type Cause struct {
	judge.Finding
	// What follows "as if". The ID is empty unless the catalogue has a name for it.
	What string `json:"what"`
}
