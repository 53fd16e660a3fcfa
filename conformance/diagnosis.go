package conformance

import (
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
)

// Kinds of Finding.
const (
	KindBug          = "bug"
	KindDesignChoice = "design choice" // published models do this on purpose
	KindUnknown      = "unknown"
)

// Diagnosis is the section of a Report that a review adds.
type Diagnosis struct {
	Checklist []ChecklistLine `json:"checklist"`
	// Proof says how closely PyTorch with the findings' changes matches the block. It may be empty.
	Proof string `json:"proof"`
	// Skips lists what the block declined, so that partial cover is never taken for full.
	Skips []Skip `json:"skips"`
	// ErrorByLayer is given for a quantised graph.
	ErrorByLayer []LayerError `json:"error_by_layer,omitempty"`

	// Built is the call that made a PyTorch class. Design, Config, Constructor and WeightMap say what it was found to be.
	Built       string        `json:"built,omitempty"`
	Design      *Design       `json:"design,omitempty"`
	Config      *suite.Config `json:"config,omitempty"`
	Constructor string        `json:"constructor,omitempty"`
	WeightMap   []WeightRole  `json:"weight_map,omitempty"`
}

// Design is what a PyTorch class was compared with, for a person to check against what they meant.
type Design struct {
	// Name is empty for torch.nn's layers, and for stacks and models of them.
	Name string `json:"name,omitempty"`
	// Line gives every setting in words, and Set gives them as suite.ParseSettings takes them.
	Line string `json:"line"`
	Set  string `json:"set"`
	// Adapted says what was done to the weights to make them fit the class.
	Adapted []string `json:"adapted,omitempty"`
}

// ChecklistLine is one claim that blocks often get wrong, and how it fared.
type ChecklistLine struct {
	ID    string `json:"id"`
	Claim string `json:"claim"`
	// Status is CheckPassed, CheckFailed or NotChecked.
	Status string `json:"status"`
	// Measurement is what was seen, or why nothing could be.
	Measurement string `json:"measurement"`
}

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

// Skip is one reason that the block gave for declining cases, and how many.
type Skip struct {
	Reason string `json:"reason"`
	Cases  int    `json:"cases"`
}

// WeightRole says which of a class's parameters plays the part of one of PyTorch's.
type WeightRole struct {
	Name   string `json:"name"`
	Source string `json:"source"`
}

// ReviewOptions says what a review sends and what it accepts. The zero value sends the embedded encoder
// and decoder cases.
type ReviewOptions struct {
	// Cases replaces the embedded cases.
	Cases []*suite.Case
	// Settings limits the review to cases with these settings, which are made where none is stored.
	Settings suite.Settings
	// Only, if not nil, narrows the review to the cases that it keeps.
	Only suite.Filter
	// Exported, if not nil, are cases that ReviewCases once returned, as they were written out and answered. They
	// are judged in place of those that it would return now.
	Exported []*suite.Case
	// Allow lists the ids of findings that do not fail the review. Each must be found.
	Allow []string
	// Module is set when the implementation is a PyTorch class.
	Module *Module
	// Against is set when Cases are those of a reference module. Without it they are judged all the same.
	Against Against
	// OwnWeights is set when the implementation loads the weights of Cases by itself. It is sent cases whose Weights
	// are nil, and only their inputs vary.
	OwnWeights bool

	untold bool // it has its own weights, though the caller did not say so
}
