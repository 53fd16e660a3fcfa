package conformance

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/conformance/internal/diagnose"
	"github.com/torchparity/torchparity/conformance/internal/fault"
	"github.com/torchparity/torchparity/conformance/internal/probe"
	"github.com/torchparity/torchparity/conformance/internal/spec"
	"github.com/torchparity/torchparity/conformance/internal/tolerance"
	"github.com/torchparity/torchparity/conformance/suite"
)

func (r *review) findings() []Finding {
	var findings []Finding
	for _, cause := range r.Causes {
		f := findingOf(cause.Family)
		f.Stage, f.Summary, f.Size = cause.Stage, cmp.Or(summarise(cause.Changes), cause.Sign), Number(cause.Size)
		if cause.Case != nil {
			f.Case = cause.Case.ID()
		}
		if len(cause.Changes) > 0 && !slices.ContainsFunc(cause.Changes, func(c fault.Change) bool { return !c.Form.Choice }) {
			f.Kind = KindDesignChoice
		}
		for _, c := range cause.Changes {
			if name := siteName(c.Site); !slices.Contains(f.Sites, name) {
				f.Sites = append(f.Sites, name)
			}
			if c.Form.Fitted() && f.Value == nil {
				f.Value = &c.Value
			}
		}
		findings = append(findings, f)
	}
	if r.Leftover != nil {
		findings = append(findings, r.unexplained(r.Leftover))
	}
	return findings
}

func findingOf(family *fault.Family) Finding {
	f := Finding{ID: family.ID, Explanation: family.Explanation, Fix: family.Fix, Kind: KindBug, Size: noNumber}
	if family.Choice {
		f.Kind = KindDesignChoice
	}
	return f
}

func unknown() Finding { return Finding{ID: Unexplained, Kind: KindUnknown, Size: noNumber} }

// summarise says what the block does, and where.
func summarise(changes fault.Set) string {
	var whats []string
	for _, c := range changes {
		if !slices.Contains(whats, c.What()) {
			whats = append(whats, c.What())
		}
	}
	for i, what := range whats {
		if places := placesOf(changes.Only(func(c fault.Change) bool { return c.What() == what })); places != "" {
			whats[i] += " (" + places + ")"
		}
	}
	return strings.Join(whats, "; ")
}

func placesOf(changes fault.Set) string {
	var names []string
	every, some := ^spec.Trait(0), spec.Trait(0)
	for _, c := range changes {
		every, some = every&c.Site.Traits, some|c.Site.Traits
		if name := siteName(c.Site); name != "" && !slices.Contains(names, name) {
			names = append(names, name)
		}
	}
	places := strings.Join(names, ", ")
	if changes[0].Site.Kind != spec.AtMask {
		return places
	}
	switch {
	case every&spec.Combined != 0:
		return places + "; only when an attention mask and a padding mask are both given"
	case every&spec.PerHead != 0:
		return places + "; 3-D masks"
	case every&spec.Float != 0:
		return places + "; float masks"
	case some&spec.Float == 0:
		return places + "; bool masks"
	}
	return places
}

// siteName returns how a site is written for a reader, or "" where the form's own words say it all.
func siteName(site spec.Site) string {
	switch site.Kind {
	case spec.AtLayer, spec.AtFinalNorm, spec.AtRouter:
		return strings.TrimSuffix(site.Scope, ".")
	case spec.AtActivation:
		return site.Scope + "activation=" + site.Name
	case spec.AtMask:
		if site.Scope != "" {
			return site.Name + " in " + strings.TrimSuffix(site.Scope, ".")
		}
	}
	return site.Scope + site.Name
}

func (r *review) unexplained(left *diagnose.Leftover) Finding {
	f := unknown()
	f.Stage, f.Case, f.Size = left.Stage, left.Case.ID(), Number(left.Size)
	f.Explanation = fmt.Sprintf("No fault in the catalogue reproduces %s, so no name is guessed.", plural(left.Count, "failing case"))
	f.Fix = fmt.Sprintf("Compare %s with PyTorch's on the case %s.", left.Stage, f.Case)
	switch message := r.caseResult(left.Case).Message; {
	case left.Gradient != "":
		f.Summary = fmt.Sprintf("the output is right, and %s is the first wrong result after it, in backward order", left.Gradient)
		f.Fix = "Check the backward step that computes " + left.Gradient + ", and those between it and the gradient before."
		if _, answered := left.Case.Tensors[left.Gradient]; !answered {
			f.Summary, f.Fix = "the answer lacks "+left.Gradient, "Answer every tensor that the case's settings ask for."
		}
	case left.Case.Output().Absent() || strings.HasPrefix(message, suite.Output):
		first, _, _ := strings.Cut(message, "\n")
		f.Summary, f.Fix = "the block gives no usable answer: "+first, "Make the block answer the case "+f.Case+", or skip it."
	case r.IgnoresWeights:
		f = ignoredWeights(f)
	case left.Unsteady != "":
		f.Summary = "the block is not deterministic: " + left.Unsteady
	case left.LocatedBy == "":
		f.Summary, f.Fix = "the output differs, and probes do not confine it to one part", "Compare each step with PyTorch's on the case "+f.Case+"."
		if r.Module == nil && len(left.Case.Tensors) == 1 {
			f.Fix = "Answer the case " + f.Case + " with its stages too, and the review will name the first that differs."
		}
	case left.From != "":
		f.Summary = fmt.Sprintf("the difference starts somewhere from %s to %s (%s)", left.From, left.Stage, left.LocatedBy)
		f.Fix = fmt.Sprintf("Compare those steps with PyTorch's on the case %s.", f.Case)
	case left.LocatedBy == diagnose.ByProbes && strings.HasSuffix(left.Stage, probe.FeedForward):
		f.Summary = fmt.Sprintf("the difference starts in the feed-forward network, from %s to linear2 (%s)", left.Stage, left.LocatedBy)
	default:
		f.Summary = fmt.Sprintf("the difference starts at %s (%s)", left.Stage, left.LocatedBy)
	}
	if onset, known := r.Onsets[left.Case]; known {
		f.Summary = fmt.Sprintf("with %s %d the block is right, and with %d it is not; %s", onset.Axis, onset.Right, onset.Wrong, f.Summary)
	}
	return f
}

func plural(count int, noun string) string {
	if count != 1 {
		noun += "s"
	}
	return fmt.Sprint(count, " ", noun)
}

// proof says how closely the changed spec matches the failing cases.
func (r *review) proof() string {
	worst, usual, reproduced, failing := map[string]float64{}, map[string]float64{}, 0, 0
	for _, o := range r.Counted {
		if !o.Differs {
			continue
		}
		if failing++; !o.Reproduced || o.MatchedWithin == 0 {
			continue
		}
		reproduced++
		dtype := o.Config.DType
		// Hard inputs have large outputs and large errors, so the figure is that of the usual ones.
		if worst[dtype] = max(worst[dtype], o.MatchedTo); o.MatchedWithin <= usualThreshold(dtype) {
			usual[dtype] = max(usual[dtype], o.MatchedTo)
		}
	}
	if reproduced == 0 {
		return ""
	}
	changes := "these changes"
	if len(r.Causes) == 1 {
		changes = "this change"
	}
	cases := "all " + plural(failing, "failing case")
	if reproduced < failing {
		cases = fmt.Sprintf("%d of the %d failing cases", reproduced, failing)
	}
	proof := fmt.Sprintf("PyTorch with %s matches you to rounding on %s", changes, cases)
	if len(usual) > 0 {
		proof += ": " + byDType(usual) + " on inputs of the usual size"
	} else {
		proof += ": " + byDType(worst)
	}
	if reproduced < failing && r.Leftover == nil {
		return proof + ". The findings leave the others with nothing to compare."
	}
	return proof + "."
}

// usualThreshold bounds the thresholds of cases whose values are near 1. It is about 1e-4 in float32.
func usualThreshold(dtype string) float64 { return 1800 * tolerance.Of(dtype).Roundoff }

func byDType(figures map[string]float64) string {
	var parts []string
	for _, dtype := range tolerance.FinestFirst() {
		if figure, measured := figures[dtype]; measured {
			parts = append(parts, fmt.Sprintf("%.0e in %s", figure, dtype))
		}
	}
	return strings.Join(parts, " and ")
}
