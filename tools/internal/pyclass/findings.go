package pyclass

import (
	"fmt"
	"math"
	"strings"

	"github.com/torchparity/torchparity/conformance"
)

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

// findings judges what no case shows: the class against its own arguments.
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
	return findings
}
