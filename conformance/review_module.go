package conformance

import (
	"fmt"
	"reflect"
	"slices"
	"strconv"

	"github.com/torchparity/torchparity/conformance/internal/fault"
	"github.com/torchparity/torchparity/conformance/internal/spec"
)

// correctedModule turns into settings the findings that a PyTorch constructor could ask for.
func (r *review) correctedModule() (module *Module, differs bool) {
	if r.Module == nil {
		return nil, false
	}
	corrected := *r.Module
	c := &corrected.Config
	for _, cause := range r.Causes {
		for _, form := range cause.Changes.Forms() {
			changes := cause.Changes.Only(fault.Of(form))
			if form.Setting == "" || r.Settings.Has(form.Setting) || !r.everywhere(changes) {
				continue
			}
			switch form.Setting {
			case "norm_first":
				c.NormFirst = !c.NormFirst
			case "layer_norm_eps":
				c.LayerNormEps = changes[0].Value
			case "causal":
				corrected.Causal, c.Causal = true, true
			case "nhead":
				c.NHead, _ = strconv.Atoi(form.To)
			case "activation":
				if c.Activation == "relu" || c.Activation == "gelu" {
					c.Activation = form.To
				}
			}
		}
		// The tanh approximation is a GELU, whatever the class was taken for.
		if cause.Family.Area == "Feed-forward" && cause.Changes[0].Form.Setting == "" && c.Activation == "relu" && !r.Settings.Has("activation") {
			c.Activation = "gelu"
		}
	}
	return &corrected, !reflect.DeepEqual(corrected.Config, r.Module.Config) || corrected.Causal != r.Module.Causal
}

// everywhere reports whether one form, with one value, sits in every norm, sublayer or attention.
func (r *review) everywhere(changes fault.Set) bool {
	names := map[string]bool{}
	for _, c := range changes {
		if names[c.Site.Name] = true; c.Value != changes[0].Value || c.Site.Scope != "" {
			return false
		}
	}
	attentions := 1
	if r.Module.Config.HasCrossAttention() {
		attentions = 2
	}
	switch changes[0].Site.Kind {
	case spec.AtNorm, spec.AtSublayer:
		return len(names) > attentions
	case spec.AtAttention:
		return len(names) == attentions
	}
	return true
}

// moduleFindings returns what only the class itself shows: its parameters, and the lines that it measured.
func (r *review) moduleFindings(report *Report) []Finding {
	if r.Module == nil {
		return nil
	}
	var findings []Finding
	c := r.moduleConfig()
	untied := c.TieWeights && r.Module.Parameters == spec.Parameters(c)+c.VocabSize*c.DModel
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

func (r *review) describeModule(report *Report) {
	if r.Module == nil {
		return
	}
	c := r.moduleConfig()
	c.Causal = c.Causal || r.Module.Causal
	report.Config, report.WeightMap, report.Notes = &c, r.Module.WeightMap, append(report.Notes, r.Module.Notes...)
	report.Built = r.Module.Built
	if r.Module.Constructor != nil {
		report.Constructor = r.Module.Constructor(c)
	}
}
