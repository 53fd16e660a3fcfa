package judge

import (
	"maps"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/conformance/internal/fault"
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
	// Modes lists those of "train" and "cache" in which the class was compared with itself, and Excused those of
	// its checks that the reference fails too.
	Modes, Excused []string
	// Limits lists what its own limits kept those checks from trying.
	Limits []string
	// Trouble is why those checks could not be finished. The class cannot then pass.
	Trouble error
	// Environment has the versions of the interpreter that holds it.
	Environment suite.Environment
	// Design says Config in words. Constructor is the nearest call of torch.nn, unless it is another design.
	Design      *Design
	Constructor string
	// Sources says where the class computes each part, by the reference's paths.
	Sources   map[string]arch.Origin
	WeightMap []WeightRole
	// Parameters counts tied weights once.
	Parameters int
	// Harmless is how many more those are than the formula's for no fault. Leaving out a bias of the keys makes it negative.
	Harmless int
	// Causal is set when the class hides the future by itself.
	Causal bool
	// MaxLength is the longest sequence that it takes, or 0 for any.
	MaxLength int
	// Measured are the lines that need the class itself: CheckDropout (only that two calls in train mode
	// differ), CheckGradientFlow and CheckOverfit. Their Claim may be left empty.
	Measured []ChecklistLine
	// Findings come from comparing the class with its own arguments and with itself. Their ID gives them a Kind,
	// an Explanation and a Fix.
	Findings []Finding
	// Unmatched are the weights that have no partner in a reference module. They are findings if a case fails.
	Unmatched []Finding
	// Misloaded, if not nil, names a live module's weights that are not the reference's. It is a finding if a case
	// with those weights fails.
	Misloaded *Finding
	Notes     []string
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

// WeightRole says which of a class's parameters plays the part of one of PyTorch's.
type WeightRole struct {
	Name   string `json:"name"`
	Source string `json:"source"`
	// Surprising is set if a plain loader would get this pair wrong, and raise no error.
	Surprising bool `json:"surprising,omitempty"`
}

// SourceOf returns the line of a finding's stage, or else of the nearest part around it. A stage that does not say
// which layer or expert it is in takes the first, and one that is no part takes the method's first line.
func (m *Module) SourceOf(f Finding) arch.Origin {
	stage, _, _ := strings.Cut(f.Stage, " ")
	if strings.HasPrefix(f.ID, "rope-") {
		stage = "self_attn.rope"
	}
	paths := slices.Sorted(maps.Keys(m.Sources))
	for parts := strings.Split(stage, "."); len(parts) > 0; parts = parts[:len(parts)-1] {
		for _, path := range paths {
			if strings.HasSuffix("."+path, "."+strings.Join(parts, ".")) {
				return m.Sources[path]
			}
		}
	}
	if f.ID == fault.ArgumentIgnored.ID || f.ID == fault.Untied.ID {
		return m.Sources["__init__"]
	}
	return m.Sources["forward"]
}
