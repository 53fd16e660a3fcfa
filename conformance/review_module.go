package conformance

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/conformance/internal/fault"
	"github.com/torchparity/torchparity/goblock/arch"
)

// moduleFindings returns what only the class itself shows: its parameters, and the lines that it measured.
func (r *review) moduleFindings(report *Report) []Finding {
	if r.Module == nil {
		return nil
	}
	var findings []Finding
	for _, seen := range r.Module.Findings {
		if !covers(slices.Concat(report.Findings, findings), seen) {
			f := findingOf(fault.Lookup(seen.ID))
			f.Stage, f.Summary, f.Size = seen.Stage, seen.Summary, seen.Size
			findings = append(findings, f)
		}
	}
	c := r.moduleConfig()
	untied := c.TieWeights && r.Module.Parameters == c.Parameters()+c.VocabSize*c.DModel
	if untied && !slices.ContainsFunc(report.Findings, func(f Finding) bool { return f.ID == fault.Untied.ID }) {
		f := findingOf(fault.Untied)
		f.Stage, f.Summary = "head", fmt.Sprintf("the head has %d parameters of its own", c.VocabSize*c.DModel)
		findings = append(findings, f)
	}
	// A finding may well be why a line fails: a dropped bias changes the count, and gets no gradient.
	found := slices.Concat(report.Findings, findings)
	if slices.ContainsFunc(found, func(f Finding) bool { return !slices.Contains(r.Allow, f.ID) }) {
		return findings
	}
	for _, line := range report.Checklist {
		miscounted := line.ID == CheckParameters && line.Status == CheckFailed && len(found) == 0
		if m, _ := r.measured(line.ID); m.status == CheckFailed || miscounted {
			f := unknown()
			f.Stage, f.Summary = line.ID, line.Measurement
			f.Explanation, f.Fix = "The checklist expects that "+line.Claim+".", "See that line of the checklist."
			return append(findings, f)
		}
	}
	return findings
}

// covers reports whether a finding is among these already. Ignored masks go by three ids.
func covers(findings []Finding, seen Finding) bool {
	return slices.ContainsFunc(findings, func(f Finding) bool {
		return f.ID == seen.ID || seen.ID == "mask-ignored" && (f.ID == "padding-mask-ignored" || f.ID == "memory-padding-ignored")
	})
}

func (r *review) describeModule(report *Report) {
	if r.Module == nil {
		return
	}
	c := r.moduleConfig()
	c.Causal = c.Causal || r.Module.Causal
	report.Config, report.WeightMap, report.Notes = &c, r.Module.WeightMap, append(report.Notes, r.Module.Notes...)
	report.Built, report.Design, report.Constructor = r.Module.Built, r.Module.Design, r.Module.Constructor
	for i, f := range report.Findings {
		report.Findings[i].Source = r.Module.sourceOf(f)
	}
}

// sourceOf returns the line of a finding's stage, or else of the nearest part around it. A stage that does not say
// which layer or expert it is in takes the first, and one that is no part takes the method's first line.
func (m *Module) sourceOf(f Finding) arch.Origin {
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
