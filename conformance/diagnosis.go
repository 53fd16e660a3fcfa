package conformance

import (
	"github.com/torchparity/torchparity/conformance/suite"
)

// Diagnosis is the section of a Report that a review adds.
type Diagnosis struct {
	Checklist []ChecklistLine `json:"checklist"`
	// Proof says how closely PyTorch with the findings' changes matches the block. It may be empty.
	Proof string `json:"proof"`
	// Skips lists what was not judged, so that partial cover is never taken for full.
	Skips []Skip `json:"skips"`
	// ErrorByLayer is given for a quantised graph.
	ErrorByLayer []LayerError `json:"error_by_layer,omitempty"`
	// Predictions is given for a GGUF file.
	Predictions *Predictions `json:"predictions,omitempty"`
	// Steps are those that a port showed of one case. Precision says how it rounds, unless all is in float32.
	Steps     []Step `json:"steps,omitempty"`
	Precision string `json:"precision,omitempty"`

	// Built is the call that made a PyTorch class. Design, Config, Constructor and WeightMap say what it was found to be.
	Built       string        `json:"built,omitempty"`
	Design      *Design       `json:"design,omitempty"`
	Config      *suite.Config `json:"config,omitempty"`
	Constructor string        `json:"constructor,omitempty"`
	WeightMap   []WeightRole  `json:"weight_map,omitempty"`
}

// Skip is one reason for which cases were not judged, and how many.
type Skip struct {
	Ending Ending `json:"ending,omitempty"`
	Reason string `json:"reason"`
	Cases  int    `json:"cases"`
}
