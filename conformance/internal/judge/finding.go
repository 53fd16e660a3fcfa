package judge

import (
	"fmt"
	"strings"

	"github.com/torchparity/torchparity/conformance/internal/fault"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/arch"
)

// Finding is one cause of a difference from PyTorch.
type Finding struct {
	// ID names a family of faults in docs/faults.md, or is Unexplained.
	ID string `json:"id"`
	// Stage starts with the PyTorch submodule where the fault first shows. For a reference module it is that one's own path.
	Stage string `json:"stage"`
	// Summary says in one line what the block does, and where.
	Summary string `json:"summary"`
	// Explanation says what PyTorch does instead, and why it matters.
	Explanation string `json:"explanation"`
	Fix         string `json:"fix"`
	// Kind is KindBug, KindDesignChoice or KindUnknown.
	Kind string `json:"kind"`
	// Size is how far this cause alone moves the output of Case, the smallest case that shows it.
	// It is NaN where the cause ends in NaN or an error.
	Size Number `json:"size"`
	Case string `json:"case"`
	// Sites are all the places where the fault was seen.
	Sites []string `json:"sites"`
	// Source is where a class computes that stage, and ReferenceSource where a reference module does.
	Source          arch.Origin `json:"source,omitzero"`
	ReferenceSource arch.Origin `json:"reference_source,omitzero"`
	// Layer is the one layer of a reference module that has the fault, if the others do not.
	Layer string `json:"layer,omitempty"`
	// Value is the eps, scale, fill or base that was fitted.
	Value *float64 `json:"value,omitempty"`
	// Setting, if not empty, is the one under which the block would be right, as in "dtype=bfloat16".
	Setting string `json:"setting,omitempty"`
	// Allowed is set when the review was told to accept this finding, and reproduced it.
	Allowed bool `json:"allowed"`
}

// The ids that are not in the catalogue.
const (
	// Unexplained is whatever no fault and no edit reproduces.
	Unexplained = "unexplained"
	// ReferenceEdit is what one edit of a reference module reproduces.
	ReferenceEdit = "reference-edit"
	// WeightUnmatched is a weight that a class or its reference module has, and the other lacks.
	WeightUnmatched = "weight-unmatched"
	// RuntimeOptimiser is a graph whose answers depend on whether its runtime optimises it.
	RuntimeOptimiser = "runtime-optimiser"
	// MetadataDiffers is a number in a converted file that is not the one in the reference's config.
	MetadataDiffers = "metadata-differs"
)

// Kinds of Finding.
const (
	KindBug          = "bug"
	KindDesignChoice = "design choice" // published models do this on purpose
	KindUnknown      = "unknown"
)

// ChecklistLine is one claim that blocks often get wrong, and how it fared.
type ChecklistLine struct {
	ID    string `json:"id"`
	Claim string `json:"claim"`
	// Status is CheckPassed, CheckFailed or NotChecked.
	Status string `json:"status"`
	// Measurement is what was seen, or why nothing could be.
	Measurement string `json:"measurement"`
}

// ClaimOfBatch is the claim of the line CheckBatch.
const ClaimOfBatch = "an example alone gives the same as in a batch"

// Statuses of a ChecklistLine.
const (
	CheckPassed = "pass"
	CheckFailed = "fail"
	NotChecked  = "not checked"
)

// Ids of the checklist's lines, in its order. The last two appear only when a Module measured them.
const (
	CheckNormOrder      = "norm-order"
	CheckBatch          = "batch-independence"
	CheckFinalNorm      = "final-norm"
	CheckCrossAttention = "cross-attention"
	CheckMask           = "mask"
	CheckPadding        = "padding"
	CheckDropout        = "dropout"
	CheckParameters     = "parameter-count"
	CheckWeights        = "copied-weights"
	CheckGradientFlow   = "gradient-flow"
	CheckOverfit        = "overfit"
)

// FindingOf returns a finding of a family in the catalogue.
func FindingOf(family *fault.Family) Finding {
	f := Finding{ID: family.ID, Explanation: family.Explanation, Fix: family.Fix, Kind: KindBug, Size: NoNumber}
	if family.Choice {
		f.Kind = KindDesignChoice
	}
	return f
}

// Unknown returns a finding for what nothing explains.
func Unknown() Finding { return Finding{ID: Unexplained, Kind: KindUnknown, Size: NoNumber} }

// Unusable returns the finding for a case whose answer cannot be compared.
func Unusable(caseID, message string) Finding {
	f := Unknown()
	f.Stage, f.Case, f.Summary = suite.Output, caseID, "the block gives no usable answer: "+Gist(message)
	f.Explanation, f.Fix = "The reference answers this case.", "Make the block answer the case "+caseID+", or skip it."
	return f
}

// Gist returns the line that sums up an error: the last of a Python traceback, and otherwise the first.
func Gist(message string) string {
	lines := strings.Split(message, "\n")
	if strings.HasPrefix(message, "Traceback") {
		return lines[len(lines)-1]
	}
	return lines[0]
}

// Plural counts a noun.
func Plural(count int, noun string) string {
	if count != 1 {
		noun += "s"
	}
	return fmt.Sprint(count, " ", noun)
}

// Figure writes a small difference to one digit.
func Figure(value float64) string {
	if value == 0 {
		return "0"
	}
	return fmt.Sprintf("%.0e", value)
}

// LayerError is how far a quantised file is from the reference after one layer.
type LayerError struct {
	// Layer is the reference's path for it. Node is the one that gives that layer's result.
	Layer string `json:"layer"`
	Node  string `json:"node"`
	// Error is the length of the difference, as a share of the length of the reference's result.
	Error Number `json:"error"`
}

// Step is a tensor that a port showed, judged on the port's own inputs to that step.
type Step struct {
	// Stage is the reference's module that computes it, and Layer is the layer that holds that, if any does.
	Stage  string `json:"stage"`
	Layer  string `json:"layer,omitempty"`
	Tensor string `json:"tensor"`
	// Modules are all that compute something between the port's earlier tensors and this one.
	Modules []string `json:"modules"`
	// Error is the length of the difference as a share of the step's, with every row counting alike. Drift is the
	// difference from the reference's own run, and so holds the errors of all earlier steps too.
	Error Number `json:"error"`
	Drift Number `json:"drift"`
	// Precision is "float32", "float16", "bfloat16", "8 bits", "4 bits" or "wrong".
	Precision string `json:"precision"`
}
