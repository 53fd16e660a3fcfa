package conformance

import (
	"github.com/torchparity/torchparity/conformance/internal/judge"
	"github.com/torchparity/torchparity/conformance/internal/ledger"
	"github.com/torchparity/torchparity/conformance/internal/reference"
	"github.com/torchparity/torchparity/conformance/internal/steps"
	"github.com/torchparity/torchparity/conformance/internal/tolerance"
)

// The driver, the engines and their callers share these, so they are declared below all three.

// What is under test, and what it answers.
type (
	// Implementation is anything under test: goblock, a Go function, a program, another PyTorch.
	Implementation = judge.Implementation
	// Answer is what an implementation made of one case.
	Answer = judge.Answer
	// Sign is a fact about an error of a PyTorch class.
	Sign = judge.Sign
	// Module is what is known of a PyTorch class before it is reviewed.
	Module = judge.Module
	// Graph is an Implementation that is made of nodes, as an ONNX file is.
	Graph = reference.Graph
	// Converted is an Implementation that is a checkpoint in another runtime's format, as a GGUF file is.
	Converted = reference.Converted
	// Contents is what a Converted file holds.
	Contents = reference.Contents
	// Node is one operation of a Graph.
	Node = steps.Node
)

// A reference module, and how it is asked for causes.
type (
	// Against is a reference module, in place of torch.nn's layers.
	Against = reference.Against
	// Explainer can run a reference module again, with edits. It proposes, and the review judges.
	Explainer = reference.Explainer
	// Question asks an Explainer why some answers differ.
	Question = reference.Question
	// Outcome is one answer in a Question.
	Outcome = reference.Outcome
	// Explanation is what an Explainer proposes.
	Explanation = reference.Explanation
	// Cause is one edit in an Explanation.
	Cause = reference.Cause
	// Shown is what a port computed in one case.
	Shown = reference.Shown
	// Followed is what an Explainer measures of one of those steps.
	Followed = reference.Followed
	// Trace is an Implementation that holds what a port wrote while it ran on one input.
	Trace = reference.Trace
	// Edited is an output of the edited reference.
	Edited = reference.Edited
)

// The parts of a Report.
type (
	// CaseResult is the outcome of one case in one dtype.
	CaseResult = judge.CaseResult
	// Status is the outcome of one case or one tensor.
	Status = judge.Status
	// Ending is the way in which a planned case of a review ended.
	Ending = judge.Ending
	// StageResult compares one tensor: a stage, the output or a gradient.
	StageResult = judge.StageResult
	// Divergence is the first tensor of a case that differs, and its worst element.
	Divergence = judge.Divergence
	// ErrorMap is the size of the error over position and feature.
	ErrorMap = judge.ErrorMap
	// Number is a float64 that JSON shows as null when it is not finite.
	Number = judge.Number
	// Finding is one cause of a difference from the reference.
	Finding = judge.Finding
	// ChecklistLine is one claim that blocks often get wrong, and how it fared.
	ChecklistLine = judge.ChecklistLine
	// Design is what a PyTorch class was compared with.
	Design = judge.Design
	// WeightRole says which of a class's parameters plays the part of one of the reference's.
	WeightRole = judge.WeightRole
	// Step is a tensor that a port showed, judged on the port's own inputs.
	Step = judge.Step
	// Predictions compares a language model's next tokens with the reference's.
	Predictions = ledger.Predictions
	// LayerError is how far a quantised graph is from the reference after one layer.
	LayerError = judge.LayerError
)

// The values of Status.
const (
	Passed  = judge.Passed
	Failed  = judge.Failed
	Skipped = judge.Skipped
)

// The values of Ending.
const (
	Judged   = judge.Judged
	Raised   = judge.Raised
	Declined = judge.Declined
	Limited  = judge.Limited
	Excused  = judge.Excused
	Unsent   = judge.Unsent
)

// Stated is the Sign of a raise or an assert that is the class's own, and read no values.
const Stated = judge.Stated

// The ids of findings that are not in the catalogue.
const (
	Unexplained      = judge.Unexplained
	ReferenceEdit    = judge.ReferenceEdit
	WeightUnmatched  = judge.WeightUnmatched
	RuntimeOptimiser = judge.RuntimeOptimiser
	MetadataDiffers  = judge.MetadataDiffers
)

// The kinds of Finding.
const (
	KindBug          = judge.KindBug
	KindDesignChoice = judge.KindDesignChoice
	KindUnknown      = judge.KindUnknown
)

// The statuses of a ChecklistLine.
const (
	CheckPassed = judge.CheckPassed
	CheckFailed = judge.CheckFailed
	NotChecked  = judge.NotChecked
)

// The ids of the checklist's lines.
const (
	CheckNormOrder      = judge.CheckNormOrder
	CheckBatch          = judge.CheckBatch
	CheckFinalNorm      = judge.CheckFinalNorm
	CheckCrossAttention = judge.CheckCrossAttention
	CheckMask           = judge.CheckMask
	CheckPadding        = judge.CheckPadding
	CheckDropout        = judge.CheckDropout
	CheckParameters     = judge.CheckParameters
	CheckWeights        = judge.CheckWeights
	CheckGradientFlow   = judge.CheckGradientFlow
	CheckOverfit        = judge.CheckOverfit
)

// DTypes returns the names of the precisions in which cases are recorded, from the coarsest to the finest.
func DTypes() []string { return tolerance.Names() }

// Threshold returns the largest difference that rounding explains, given the reference's own error.
func Threshold(ownError float64) float64 { return tolerance.Threshold(ownError) }

// OwnError returns the reference's rounding error on a tensor, in dtype. gap is the Gap between its float32 and
// float64 results, and nearbyGaps are the same with the inputs moved by an ulp.
func OwnError(dtype string, values []float64, gap float64, nearbyGaps ...float64) float64 {
	return tolerance.OwnError(dtype, values, gap, nearbyGaps...)
}

// Gap returns the largest difference between two results of equal length, where both are finite.
func Gap(a, b []float64) float64 { return tolerance.Gap(a, b) }

// HalfLike returns "float16" or "bfloat16" if an error in a float32 case has the size of that dtype's rounding, and
// otherwise "". gap is the largest difference from the reference, and ownError is the reference's in float32.
func HalfLike(gap, ownError float64) string { return tolerance.HalfLike(gap, ownError) }
