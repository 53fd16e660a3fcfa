package conformance

import "github.com/torchparity/torchparity/conformance/suite"

// Module is what is known of a PyTorch class before it is reviewed. It is sent cases of its own
// configuration, and of those that differ from it in Varies.
type Module struct {
	// Config is the best inference of its settings. The review corrects the heads, eps, norm order,
	// activation and causality where other values reproduce the class and Settings does not demand these.
	Config suite.Config
	// Varies lists the keys of config.json at which the class can answer with other values than Config's.
	Varies []string
	// DropoutSites lists where the class drops, by the names of the keep-masks. The reference drops only there.
	DropoutSites []string
	// Built is the call that made the class, and Untried lists the arguments that no case exercises.
	Built   string
	Untried []string
	// Constructor writes a configuration as the nearest PyTorch constructor.
	Constructor func(suite.Config) string
	WeightMap   []WeightRole
	// Parameters counts tied weights once.
	Parameters int
	// Causal is set when the class hides the future by itself.
	Causal bool
	// MaxLength is the longest sequence that it takes, or 0 for any.
	MaxLength int
	// Measured are the lines that need the class itself: CheckDropout (only that two calls in train mode
	// differ), CheckGradientFlow and CheckOverfit. Their Claim may be left empty.
	Measured []ChecklistLine
	Notes    []string
}
