package pyclass

import (
	"math"
	"slices"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/suite"
)

// dropout is what Python saw in train mode, with each dropout replaced by its average.
type dropout struct {
	// Unfamiliar names a kind of randomness that has no such average. Nothing else is then set.
	Unfamiliar string      `json:"unfamiliar"`
	Asked      []askedRate `json:"asked"`
	Drops      []drop      `json:"drops"`
	Calls      []trainCall `json:"calls"`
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

// trainCall compares train mode with eval mode under some masks.
type trainCall struct {
	Given      string     `json:"given"`
	Averaged   comparison `json:"averaged"`
	Undropped  comparison `json:"undropped"`   // with dropout taken out, and its scale with it
	SeesFuture [2]bool    `json:"sees_future"` // in eval mode, and in train mode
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
	for _, call := range d.Calls {
		switch {
		case !call.SeesFuture[0] && call.SeesFuture[1]:
			add("mask-ignored", "self_attn", call.Averaged.size(), "the future is hidden in eval mode, and not in train mode")
		case !call.Averaged.differs():
		case !call.Undropped.differs():
			add("dropout-unscaled", "dropout", call.Averaged.size(), "kept values are not divided by 1 - p")
		case !slices.ContainsFunc(d.Calls, func(c trainCall) bool { return c.SeesFuture[0] != c.SeesFuture[1] }):
			add("train-mode-differs", "train mode", call.Averaged.size(),
				"with %s, and dropout replaced by its average, train mode differs from eval mode", call.Given)
		}
	}
	return findings
}
