package pyclass

import (
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/suite"
)

// comparison is two float32 outputs of the class that should be equal.
type comparison struct {
	Gap     float64 `json:"gap"`
	Largest float64 `json:"largest"`
	// Rounding is how far the output moves when each parameter moves by one ulp.
	Rounding float64 `json:"rounding"`
}

func (c comparison) differs() bool {
	return c.Gap > conformance.Threshold(conformance.OwnError(suite.Float32, []float64{c.Largest}, c.Rounding))
}

// size is the gap as a finding's size. Python writes the largest float for what is not finite.
func (c comparison) size() float64 {
	if c.Gap == math.MaxFloat64 {
		return math.NaN()
	}
	return c.Gap
}

// pieces compares one way of feeding a sequence through the cache with the full pass.
type pieces struct {
	Pieces []int `json:"pieces"`
	comparison
}

// headCount is how many heads the constructor was given, and how many then attended.
type headCount struct {
	Given int `json:"given"`
	Found int `json:"found"`
}

// parameterCount is the size of the class at two values of an argument, of which one should give more.
type parameterCount struct {
	Argument string `json:"argument"`
	More     int    `json:"more"`
	Fewer    int    `json:"fewer"`
}

func finding(id, stage string, size float64, format string, values ...any) conformance.Finding {
	return conformance.Finding{ID: id, Stage: stage, Size: conformance.Number(size), Summary: fmt.Sprintf(format, values...)}
}

// findings judges what no case shows: the class against its own arguments, and against itself.
func (d description) findings() []conformance.Finding {
	var findings []conformance.Finding
	for _, heads := range d.Heads {
		if heads.Given != heads.Found {
			findings = append(findings, finding("head-count", "self_attn", math.NaN(),
				"the class is given %d heads, and attends with %d", heads.Given, heads.Found))
		}
	}
	for _, count := range d.Counts {
		if count.More <= count.Fewer {
			findings = append(findings, finding("argument-ignored", count.Argument, math.NaN(),
				"%s is not followed: the value that asks for more parameters gives %d, and the other %d", count.Argument, count.More, count.Fewer))
		}
	}
	if len(d.IdleMasks) > 0 {
		findings = append(findings, finding("mask-ignored", "self_attn", math.NaN(),
			"forward's %s has no effect in any form", strings.Join(d.IdleMasks, " and ")))
	}
	if index := slices.IndexFunc(d.Pieces, pieces.differs); index >= 0 {
		wrong := d.Pieces[index]
		findings = append(findings, finding("cache-mismatch", "self_attn", wrong.size(),
			"fed through its cache in pieces of %s tokens, the class differs from its own full pass", wrong))
	}
	return findings
}

func (p pieces) String() string {
	return strings.ReplaceAll(strings.Trim(fmt.Sprint(p.Pieces), "[]"), " ", "+")
}

// cacheNotes says how far a cache was tried.
func (d description) cacheNotes() []string {
	var tried []string
	for _, p := range d.Pieces {
		if p.differs() {
			return nil
		} else if !slices.Contains(tried, p.String()) {
			tried = append(tried, p.String())
		}
	}
	if tried == nil {
		return nil
	}
	return []string{"Through its cache, the class equals its own full pass in pieces of " + strings.Join(tried, ", ") + " tokens."}
}
