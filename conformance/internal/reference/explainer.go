package reference

import (
	"context"

	"github.com/torchparity/torchparity/conformance/internal/judge"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/arch"
	"github.com/torchparity/torchparity/goblock/tensor"
	"github.com/torchparity/torchparity/goblock/tensorfile"
)

// Explainer can run a reference module again, with edits. It proposes, and the review judges.
type Explainer interface {
	Explain(ctx context.Context, q Question) (*Explanation, error)
	// Scaled runs the reference on a case with some of its weights multiplied by a factor.
	Scaled(ctx context.Context, c *suite.Case, weights []string, factor float32) (Edited, error)
	// Backward returns the line at which a class's backward pass goes wrong on a case, if it can tell.
	Backward(ctx context.Context, c *suite.Case) (arch.Origin, error)
	// Loudness changes each field that the reference reads, and plants each fault that it could have. By the field's
	// name or the fault's id, it returns how far that moves a judged case, over its threshold. It may stop above 1.
	Loudness(ctx context.Context, judged []Outcome) (map[string]float64, error)
	// Follow measures each step that a port shows on the port's own inputs, by the name of the case. It may leave out
	// any case but the first. margins says by how many times an error may exceed the reference's own, by precision.
	Follow(ctx context.Context, shown []Shown, margins map[string]float64) (map[string][]Followed, error)
}

// Shown is what a port computed in one case, under any names.
type Shown struct {
	Case    *suite.Case
	Tensors tensorfile.Tensors
}

// shownOf returns an answer's tensors as they are handed on.
func shownOf(c *suite.Case, tensors map[string]tensor.Tensor[float64]) Shown {
	shown := Shown{c, tensorfile.Tensors{}}
	for name, t := range tensors {
		shown.Tensors[name] = tensorfile.From(t)
	}
	return shown
}

// Followed is one step that a port showed.
type Followed struct {
	judge.Step
	// Kind is the same for this step in every layer. Part is "products", "attention" or "the rest".
	Kind string `json:"kind"`
	Part string `json:"part"`
	// Layers counts those that lie between the port's last tensor and this one.
	Layers int `json:"layers"`
	// Left is the error once the Causes are made. Own has the reference's in each precision, as far as one holds.
	Left            float64            `json:"left"`
	Own             map[string]float64 `json:"own"`
	Causes          []Cause            `json:"causes"`
	ReferenceSource arch.Origin        `json:"reference_source"`
}

// Question asks why some answers differ from the reference's.
type Question struct {
	// Wrong has the clearest first. An edit should leave the Right ones as they are.
	Wrong, Right []Outcome
	// Suspects are the modules that the answer's other tensors leave in doubt. It is nil if they say nothing.
	Suspects []string
	// IsOfTies asks only for the Ties.
	IsOfTies bool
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
	// Ties are the IDs of the wrong cases that the reference meets if a router's tie falls the other way.
	Ties []string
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
	// Tensor is the port's first that has the edited values, for the cause of a step.
	Tensor string `json:"tensor"`
	// IsWhole is set if the cause of a step was made in the whole reference.
	IsWhole bool `json:"is_whole"`
}
