package catalogue

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/conformance/internal/diagnose"
	"github.com/torchparity/torchparity/conformance/internal/fault"
	"github.com/torchparity/torchparity/conformance/internal/judge"
	"github.com/torchparity/torchparity/conformance/internal/ledger"
	"github.com/torchparity/torchparity/conformance/internal/list"
	"github.com/torchparity/torchparity/conformance/internal/probe"
	"github.com/torchparity/torchparity/conformance/internal/spec"
	"github.com/torchparity/torchparity/conformance/suite"
)

func (r *review) findings() []judge.Finding {
	var findings []judge.Finding
	for _, cause := range r.Causes {
		f := judge.FindingOf(cause.Family)
		f.Stage, f.Summary, f.Size = cause.Stage, cmp.Or(summarise(cause.Changes), cause.Sign), judge.Number(cause.Size)
		if f.Setting = cause.Setting; cause.Case != nil {
			f.Case = cause.Case.ID()
		}
		if len(cause.Changes) > 0 && !slices.ContainsFunc(cause.Changes, func(c fault.Change) bool { return !c.Form.Choice }) {
			f.Kind = judge.KindDesignChoice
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

// summarise says what the block does, and where.
func summarise(changes fault.Set) string {
	var whats []string
	for _, alike := range list.Groups(changes, fault.Change.What) {
		what := alike[0].What()
		if places := placesOf(alike); places != "" {
			what += " (" + places + ")"
		}
		whats = append(whats, what)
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

func (r *review) unexplained(left *diagnose.Leftover) judge.Finding {
	f := judge.Unknown()
	f.Stage, f.Case, f.Size = left.Stage, left.Case.ID(), judge.Number(left.Size)
	f.Explanation = fmt.Sprintf("No fault in the catalogue reproduces %s, so no name is guessed.", judge.Plural(left.Count, "failing case"))
	f.Fix = fmt.Sprintf("Compare %s with PyTorch's on the case %s.", left.Stage, f.Case)
	switch message := r.judged(left.Case).Result.Message; {
	case left.Gradient != "":
		f.Summary = fmt.Sprintf("the output is right, and %s is the first wrong result after it, in backward order", left.Gradient)
		f.Fix = "Check the backward step that computes " + left.Gradient + ", and those between it and the gradient before."
		if _, answered := left.Case.Tensors[left.Gradient]; !answered {
			f.Summary, f.Fix = "the answer lacks "+left.Gradient, "Answer every tensor that the case's settings ask for."
		}
	case left.Case.Output().Absent() || strings.HasPrefix(message, suite.Output):
		f = judge.Unusable(f.Case, message)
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

// describeClass adds what a class was compared with, and what only its parameters and its own measures show.
func (r *review) describeClass(account *ledger.Account) {
	c := r.moduleConfig()
	untied := c.TieWeights && r.Module.Parameters == c.Parameters()+c.VocabSize*c.DModel
	if untied && !slices.ContainsFunc(account.Findings, func(f judge.Finding) bool { return f.ID == fault.Untied.ID }) {
		f := judge.FindingOf(fault.Untied)
		f.Stage, f.Summary = "head", fmt.Sprintf("the head has %d parameters of its own", c.VocabSize*c.DModel)
		account.Findings = append(account.Findings, f)
	}
	c.Causal = c.Causal || r.Module.Causal
	account.Config, account.Design = &c, r.Module.Design

	// A finding may well be why a line fails: a dropped bias changes the count, and gets no gradient.
	found := slices.Concat(account.Findings, r.Module.Findings)
	if slices.ContainsFunc(found, func(f judge.Finding) bool { return !slices.Contains(r.Allow, f.ID) }) {
		return
	}
	for _, line := range account.Checklist {
		miscounted := line.ID == judge.CheckParameters && line.Status == judge.CheckFailed && len(found) == 0
		isNamed := line.ID == judge.CheckDropout && len(r.Module.Findings) > 0
		if m, _ := r.measured(line.ID); m.status == judge.CheckFailed && !isNamed || miscounted {
			f := judge.Unknown()
			f.Stage, f.Summary = line.ID, line.Measurement
			f.Explanation, f.Fix = "The checklist expects that "+line.Claim+".", "See that line of the checklist."
			account.Findings = append(account.Findings, f)
			return
		}
	}
}
