package reference

import (
	"context"

	"github.com/torchparity/torchparity/conformance/internal/judge"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/arch"
	"github.com/torchparity/torchparity/goblock/tensor"
)

// Explainer can run a reference module again, with edits. It proposes, and the review judges.
type Explainer interface {
	Explain(ctx context.Context, q Question) (*Explanation, error)
	// Zeroed runs the reference on a case with some of its weights set to zero.
	Zeroed(ctx context.Context, c *suite.Case, weights []string) (Edited, error)
	// Backward returns the line at which a class's backward pass goes wrong on a case, if it can tell.
	Backward(ctx context.Context, c *suite.Case) (arch.Origin, error)
	// Loudness changes each field that the reference reads, and plants each fault that it could have. By the field's
	// name or the fault's id, it returns how far that moves a judged case, over its threshold. It may stop above 1.
	Loudness(ctx context.Context, judged []Outcome) (map[string]float64, error)
}

// Question asks why some answers differ from the reference's.
type Question struct {
	// Wrong has the clearest first. An edit should leave the Right ones as they are.
	Wrong, Right []Outcome
	// Suspects are the modules that the answer's other tensors leave in doubt. It is nil if they say nothing.
	Suspects []string
}

// Outcome is one of an answer's outputs, and how far it may be from the reference's.
type Outcome struct {
	Case      *suite.Case
	Want      suite.Expected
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

// Edited holds a case's results by name, in float64, and in float32 or the case's half precision.
type Edited struct {
	Truth, Rough map[string]tensor.Tensor[float64]
}

// Cause is one edit or, with the ID Unexplained, the place where what is left begins. With the ID of
// reduced precision, it is the step at which a class loses that.
type Cause struct {
	judge.Finding
	// What follows "as if". The ID is empty unless the catalogue has a name for it.
	What string `json:"what"`
}
