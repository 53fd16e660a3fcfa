package pyclass

import (
	"math"
	"slices"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/suite"
)

// dropout is where a class drops in train mode, and at what rates.
type dropout struct {
	Asked []askedRate `json:"asked"`
	Drops []drop      `json:"drops"`
}

// askedRate is the rate that one argument was given, and the rates at which the class then dropped.
type askedRate struct {
	Argument string    `json:"argument"`
	Rate     float64   `json:"rate"`
	Seen     []float64 `json:"seen"`
}

// drop is one place where the class drops.
type drop struct {
	OnScores bool `json:"on_scores"`
	OnSkip   bool `json:"on_skip"`
	IsFirst  bool `json:"is_first"` // before any matrix product
	IsLast   bool `json:"is_last"`
}

func (d dropout) findings(c suite.Config, t training) []conformance.Finding {
	var findings []conformance.Finding
	add := func(id, stage string, size float64, format string, values ...any) {
		findings = append(findings, finding(id, stage, size, format, values...))
	}
	for _, asked := range d.Asked {
		if asked.Rate > 0 && asked.Rate < 1 && !slices.ContainsFunc(asked.Seen, func(rate float64) bool { return math.Abs(rate-asked.Rate) < 1e-6 }) {
			add("dropout-site-missing", "dropout", math.NaN(), "with %s=%g, nothing is dropped at that rate in train mode", asked.Argument, asked.Rate)
		}
	}
	if t.neverDrops() {
		add("dropout-site-missing", "dropout", math.NaN(), "the class holds a dropout of %g, which never acts", t.Dropout)
	}
	for _, drop := range d.Drops {
		// A stack may drop its embeddings, and its final state. A fault in its layers shows in between.
		atAnEnd := !c.IsLayer() && (drop.IsFirst || drop.IsLast && c.NumLayers > 1)
		if drop.OnScores {
			add("dropout-before-softmax", "self_attn", math.NaN(), "dropout acts on the scores, before the softmax")
		} else if drop.OnSkip && !atAnEnd {
			add("dropout-on-residual", "dropout1", math.NaN(), "dropout acts on the skip: it moves the output when every branch gives 0")
		}
	}
	return findings
}
