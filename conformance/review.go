package conformance

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/conformance/internal/diagnose"
	"github.com/torchparity/torchparity/conformance/internal/fault"
	"github.com/torchparity/torchparity/conformance/suite"
)

// Review checks an implementation and names the causes of any difference. It calls Run three times for a block
// that conforms, and a few times more for one that does not. An error means that the review could not run,
// that it checked too little, or that an id in Allow is unknown or was not found.
func Review(ctx context.Context, impl Implementation, options ReviewOptions) (*Report, error) {
	for _, id := range options.Allow {
		if fault.Lookup(id) == nil {
			return nil, fmt.Errorf("%q is not the id of a fault, so it cannot be allowed; the ids are %s", id, strings.Join(faultIDs(), ", "))
		}
	}
	if isOfModule(options.Cases) {
		return reviewAgainst(ctx, impl, options)
	}
	r, err := newReview(options)
	if err != nil {
		return nil, err
	}
	if err := r.inquire(ctx, impl); err != nil {
		return nil, err
	}
	if r.IgnoresWeights && r.inquiry.Recorded {
		return r.reviewUntold(ctx, impl)
	}
	return r.report()
}

func faultIDs() []string {
	var ids []string
	for _, family := range fault.Catalogue {
		ids = append(ids, family.ID)
	}
	return ids
}

// review is one call of Review.
type review struct {
	ReviewOptions
	cases     []*suite.Case
	reference string
	inquiry   *diagnose.Inquiry

	answers map[*suite.Case]Answer
	*diagnose.Result
}

func (r *review) inquire(ctx context.Context, impl Implementation) (err error) {
	r.answers = map[*suite.Case]Answer{}
	r.inquiry.Ask = func(cases []*suite.Case) ([]diagnose.Reply, error) {
		asking := ask
		if ordinary := func(c *suite.Case) bool { return !c.HasTag(suite.Extreme) }; r.Exported == nil && !slices.ContainsFunc(cases, ordinary) {
			asking = askPastLimits
		}
		answers, err := asking(ctx, impl, r.asSent(cases))
		if err != nil {
			return nil, err
		}
		replies := make([]diagnose.Reply, len(cases))
		for i, answer := range answers {
			if r.answers[cases[i]] = answer; answer.Err == nil {
				replies[i] = diagnose.Reply{Tensors: answer.Tensors, Skipped: answer.Skip != ""}
			} else {
				replies[i].Failure = answer.Err.Error()
			}
		}
		return replies, nil
	}
	r.Result, err = r.inquiry.Run(ctx, r.cases)
	return err
}

func (r *review) report() (*Report, error) {
	report := &Report{Reference: r.reference, Findings: r.findings(), Diagnosis: Diagnosis{Proof: r.proof()}}
	for _, o := range r.Counted {
		report.Cases = append(report.Cases, r.caseResult(o))
	}
	report.Skips = skipsOf(report.Cases)
	if report.Tally(); report.Verdict == VerdictError {
		return nil, fmt.Errorf("the block skipped every case, so nothing was checked (the commonest reason: %s); "+
			"if it is built for one size or setting, name that in the %w", report.Skips[0].Reason, suite.ErrSettings)
	}

	report.Scope, report.Checklist = r.scope(), r.checklist(report)
	report.Findings = append(report.Findings, r.moduleFindings(report)...)
	report.Notes = r.maskedRowNotes()
	for _, id := range r.Allow {
		index := slices.IndexFunc(report.Findings, func(f Finding) bool { return f.ID == id })
		if index < 0 && r.Module != nil && (id == fault.ReducedPrecision.ID || slices.Contains(r.Module.Settled, id)) {
			continue // in a class, a cast to float32 is a note, and a design has settings
		} else if index < 0 {
			return nil, fmt.Errorf("%s is allowed, but the block does not have it (%s); take it off the list", id, found(report.Findings))
		}
		if report.Findings[index].Allowed = r.canAllow(id); !report.Findings[index].Allowed {
			report.Notes = append(report.Notes, id+" still fails: it is allowed only where PyTorch with that change matches the block.")
		}
	}
	if slices.ContainsFunc(report.Findings, func(f Finding) bool { return !f.Allowed }) {
		report.Verdict = VerdictFail
	}
	if report.Verdict == VerdictPass && r.Only == nil && !slices.ContainsFunc(r.judged(), isTelling) {
		return nil, fmt.Errorf("too little was checked for a pass: the block answered no case with both a d_model above 1 and "+
			"more than one token, and most faults cannot show without those. It answered %s", report.Scope)
	}
	r.describeModule(report)
	return report, nil
}

func found(findings []Finding) string {
	var ids []string
	for _, f := range findings {
		ids = append(ids, f.ID)
	}
	return "found: " + cmp.Or(strings.Join(ids, ", "), "nothing")
}

// caseResult judges a case by its output and gradients, leaving out what fully masked rows reach.
func (r *review) caseResult(o *diagnose.Observation) CaseResult {
	c, answer := *o.Case, r.answers[o.Case]
	c.Expected = o.Want
	switch {
	case o.Skipped && answer.Skip != "":
	case o.Excuse != "":
		answer = Answer{Skip: o.Excuse}
	case o.Skipped && o.Unjudged != nil:
		answer = Answer{Skip: "fully masked rows leave nothing to compare"}
	case o.Skipped && answer.Err != nil && o.HasTag(suite.Extreme):
		answer = Answer{Skip: "past the block's limits: " + gist(answer.Err.Error())}
	case o.Skipped:
		answer = Answer{Skip: "the block fails on a probe, which these fixtures do not ask it to take"}
	case o.Unjudged != nil:
		answer.Tensors = maps.Clone(answer.Tensors)
		answer.Tensors[suite.Output] = o.Judged()
	}

	result := Compare(&c, answer)
	if result.Status == Failed && c.Changed == nil && r.allows(o) {
		result.Status, result.Stages, result.Divergence = Passed, nil, nil
		result.MaxDiff, result.Threshold = Number(o.MatchedTo), Number(o.MatchedWithin)
		result.Message = "compared with PyTorch with the allowed changes"
	}
	return result
}

// gist returns the line that sums up an error: the last of a Python traceback, and otherwise the first.
func gist(message string) string {
	lines := strings.Split(message, "\n")
	if strings.HasPrefix(message, "Traceback") {
		return lines[len(lines)-1]
	}
	return lines[0]
}

// allows reports whether a failing case is reproduced by allowed findings alone.
func (r *review) allows(o *diagnose.Observation) bool {
	return o.Reproduced && !slices.ContainsFunc(r.Causes, func(cause diagnose.Cause) bool {
		return o.Has(cause) && !slices.Contains(r.Allow, cause.Family.ID)
	})
}

// canAllow reports whether every case that a finding touches is reproduced.
func (r *review) canAllow(id string) bool {
	return !slices.ContainsFunc(r.Causes, func(cause diagnose.Cause) bool {
		return cause.Family.ID == id && (cause.Changes == nil && cause.Family != fault.ReducedPrecision && cause.Family != fault.ScoresOverflow ||
			slices.ContainsFunc(r.Counted, func(o *diagnose.Observation) bool { return o.Has(cause) && !o.Reproduced }))
	})
}

func skipsOf(cases []CaseResult) []Skip {
	var skips []Skip
	for _, c := range cases {
		if c.Status != Skipped {
			continue
		}
		index := slices.IndexFunc(skips, func(s Skip) bool { return s.Reason == c.Message })
		if index < 0 {
			index, skips = len(skips), append(skips, Skip{Reason: c.Message})
		}
		skips[index].Cases++
	}
	slices.SortStableFunc(skips, func(a, b Skip) int { return b.Cases - a.Cases })
	return skips
}

func (r *review) maskedRowNotes() []string {
	count := 0
	for _, o := range r.Counted {
		if o.Unjudged != nil && !o.Differs {
			count++
		}
	}
	if count == 0 {
		return nil
	}
	return []string{fmt.Sprintf("In %d cases with a fully masked row, the block does not give that row zero attention weights. "+
		"PyTorch's own paths disagree there, so what such rows reach is not judged.", count)}
}
