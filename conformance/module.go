package conformance

import (
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/arch"
)

// Module is what is known of a PyTorch class before it is reviewed. It is sent cases of its own
// configuration, and of those that differ from it in Varies.
type Module struct {
	// Config is what its constructor claims that it is and, where that says nothing, what it was seen to be.
	Config suite.Config
	// Varies lists the keys of config.json at which the class can answer with other values than Config's.
	Varies []string
	// FixedFeedForward is set when dim_feedforward, if it is not in Varies, does not follow d_model either.
	FixedFeedForward bool
	// Narrow, if it is not empty, has smaller widths than the settings demand, at which the class can also be built.
	// If it is huge, its gradients are compared there, and its faults are told apart there.
	Narrow suite.Settings
	// Built is the call that made the class, and Untried lists the arguments that no case exercises.
	Built   string
	Untried []string
	// Modes lists those of "train" and "cache" in which the class was compared with itself.
	Modes []string
	// Design says Config in words. Constructor is the nearest call of torch.nn, unless it is another design.
	Design      *Design
	Constructor string
	// Sources says where the class computes each part, by the reference's paths.
	Sources map[string]arch.Origin
	// Settled lists the ids of findings that Config has as settings. They may be allowed, and are not found.
	Settled   []string
	WeightMap []WeightRole
	// Parameters counts tied weights once.
	Parameters int
	// Causal is set when the class hides the future by itself.
	Causal bool
	// MaxLength is the longest sequence that it takes, or 0 for any.
	MaxLength int
	// Measured are the lines that need the class itself: CheckDropout (only that two calls in train mode
	// differ), CheckGradientFlow and CheckOverfit. Their Claim may be left empty.
	Measured []ChecklistLine
	// Findings come from comparing the class with its own arguments and with itself. The catalogue supplies
	// their Kind, Explanation and Fix.
	Findings []Finding
	// Unmatched are the weights that have no partner in a reference module. They are findings if a case fails.
	Unmatched []Finding
	Notes     []string
}
