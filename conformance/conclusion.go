package conformance

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/conformance/internal/fault"
	"github.com/torchparity/torchparity/conformance/internal/judge"
	"github.com/torchparity/torchparity/conformance/internal/ledger"
	"github.com/torchparity/torchparity/conformance/internal/list"
	"github.com/torchparity/torchparity/conformance/internal/tolerance"
	"github.com/torchparity/torchparity/conformance/suite"
)

// conclude derives a review's report from its ledger, for either engine.
func conclude(book *ledger.Ledger, account ledger.Account, options ReviewOptions) (*Report, error) {
	class, manifest := cmp.Or(options.Module, &Module{}), options.Against.Manifest
	report := &Report{
		Reference: account.Reference, Environment: cmp.Or(manifest.Environment, class.Environment, account.Environment),
		Cautions: manifest.Cautions, Notes: slices.Concat(account.Notes, class.Notes),
		Diagnosis: Diagnosis{
			Checklist: account.Checklist, ErrorByLayer: account.ErrorByLayer, Steps: account.Steps, Precision: account.Precision, Proof: proof(book.Counted, account),
			Predictions: account.Predictions, Built: class.Built, Design: account.Design, Config: account.Config, Constructor: class.Constructor, WeightMap: class.WeightMap,
		},
	}
	report.Findings = slices.Concat(account.Findings, ofErrors(book))
	report.enter(book)
	report.addFindingsOf(class)
	report.allow(book, account.Unproved)
	for i, f := range report.Findings {
		report.Findings[i].Source = cmp.Or(f.Source, class.SourceOf(f))
		if f.Setting != "" {
			report.Findings[i].Fix += fmt.Sprintf(" If that is meant, review the block with %s %s.", cmp.Or(options.SetWith, "the setting"), f.Setting)
		}
	}
	report.Scope = scopeOf(book.Counted, account, class)
	if err := report.decide(book, cmp.Or(book.Trouble, class.Trouble)); err != nil {
		return nil, err
	}
	return report, nil
}

// ofErrors returns one finding for the cases that ended in an error which the engine could not name.
func ofErrors(book *ledger.Ledger) []Finding {
	raised := list.Keep(book.Counted, func(e *ledger.Entry) bool { return e.Ending == Raised && e.Causes == nil })
	// A fault that ends ordinary cases in errors ends extreme ones so too, and cannot be allowed.
	if slices.ContainsFunc(book.Counted, func(e *ledger.Entry) bool { return e.Ending == Raised && e.Causes != nil }) {
		raised = slices.DeleteFunc(raised, func(e *ledger.Entry) bool { return e.HasTag(suite.Extreme) })
	}
	if len(raised) == 0 {
		return nil
	}
	first := raised[0]
	f := judge.Unusable(first.ID(), first.Answer.Err.Error())
	if book.Module != nil {
		f = judge.FindingOf(fault.Raises)
		f.Stage, f.Case = "forward", first.ID()
		f.Summary = fmt.Sprintf("the class raises %s, on %s of which the first is %s", first.Answer.Err, judge.Plural(len(raised), "case"), f.Case)
		for _, e := range raised {
			e.Causes, e.Reproduced = []string{f.ID}, true
		}
	}
	f.Source = first.Answer.Raised
	return []Finding{f}
}

// enter lists every case that counts, with what is allowed applied.
func (r *Report) enter(book *ledger.Ledger) {
	for _, e := range book.Counted {
		result := e.Result
		switch result.Ending = e.Ending; {
		case book.Accepts(e) && e.Ending == Raised:
			result.Status, result.Log = Skipped, ""
		case book.Accepts(e):
			result.Status, result.Stages, result.Divergence = Passed, nil, nil
			result.MaxDiff, result.Threshold = Number(e.MatchedTo), Number(e.MatchedWithin)
			result.Message = "compared with the allowed changes"
		}
		r.Cases = append(r.Cases, result)
	}
	r.Skips = SkipsOf(r.Cases)
	r.Tally()
}

// SkipsOf counts the cases that were skipped for each reason, the commonest first.
func SkipsOf(cases []CaseResult) (skips []Skip) {
	skipped := list.Keep(cases, func(c CaseResult) bool { return c.Status == Skipped })
	for _, alike := range list.Groups(skipped, func(c CaseResult) string { return c.Message }) {
		skips = append(skips, Skip{Ending: alike[0].Ending, Reason: alike[0].Message, Cases: len(alike)})
	}
	slices.SortStableFunc(skips, func(a, b Skip) int { return b.Cases - a.Cases })
	return skips
}

// addFindingsOf adds what a class showed by itself, and the weights that only one side has.
func (r *Report) addFindingsOf(class *Module) {
	for _, seen := range class.Findings {
		// Ignored masks go by three ids.
		if !slices.ContainsFunc(r.Findings, func(f Finding) bool {
			return f.ID == seen.ID || seen.ID == "mask-ignored" && (f.ID == "padding-mask-ignored" || f.ID == "memory-padding-ignored")
		}) {
			f := judge.FindingOf(fault.Lookup(seen.ID))
			f.Stage, f.Summary, f.Size, f.Source = seen.Stage, seen.Summary, seen.Size, seen.Source
			r.Findings = append(r.Findings, f)
		}
	}
	for _, f := range class.Unmatched {
		if r.Failed == 0 {
			r.Notes = append(r.Notes, "No case fails for it, but "+f.Summary+".")
			continue
		}
		f.ID, f.Kind, f.Size = WeightUnmatched, KindBug, judge.NoNumber
		f.Explanation = "A checkpoint of the reference cannot be loaded whole, and the two compute something else without it."
		f.Fix = "Give each side the same weights, or build the class so that it has them."
		// It comes before what nothing explains, which it is likely to be the cause of.
		if at := slices.IndexFunc(r.Findings, func(f Finding) bool { return f.ID == Unexplained }); at >= 0 {
			r.Findings = slices.Insert(r.Findings, at, f)
		} else {
			r.Findings = append(r.Findings, f)
		}
	}
}

// allow marks the findings that were accepted, and were reproduced in every case that has them.
func (r *Report) allow(book *ledger.Ledger, unproved []string) {
	for _, id := range book.Allow {
		isFound := false
		isProved := !slices.Contains(unproved, id) &&
			!slices.ContainsFunc(book.Counted, func(e *ledger.Entry) bool { return slices.Contains(e.Causes, id) && !e.Reproduced })
		for i, f := range r.Findings {
			if f.ID == id {
				r.Findings[i].Allowed, isFound = isProved, true
			}
		}
		if !isFound {
			r.Notes = append(r.Notes, id+" is allowed, but the block does not have it. Take it off the list.")
		} else if !isProved {
			r.Notes = append(r.Notes, id+" still fails: it is allowed only where the reference with that change matches the block.")
		}
	}
}

// decide settles the verdict. Its error says why there is none.
func (r *Report) decide(book *ledger.Ledger, trouble error) error {
	if slices.ContainsFunc(r.Findings, func(f Finding) bool { return !f.Allowed }) {
		r.Verdict, r.Error = VerdictFail, ""
	}
	judged := list.Keep(book.Counted, func(e *ledger.Entry) bool { return e.Ending == Judged })
	// A norm does nothing to one feature, and attention has no choice with one token.
	isTelling := func(e *ledger.Entry) bool {
		size := ledger.SizesOf(e.Case)
		return size.DModel != 1 && size.Length != 1
	}
	uncallable := slices.IndexFunc(book.Counted, func(e *ledger.Entry) bool { return e.Answer.Sign == judge.OfBuild })
	modes := [][2]string{{"gradients", "gradients"}, {"training", "train"}}
	demanded := slices.IndexFunc(modes, func(mode [2]string) bool {
		return isOfModule(book.Cases) && book.Only == nil && book.Settings.Values()[mode[0]] == true && !slices.Contains(r.Scope.Modes, mode[1])
	})
	switch {
	case len(judged) == 0 && uncallable >= 0:
		e := book.Counted[uncallable]
		return fmt.Errorf("the class cannot be called on any case, so nothing was checked: built as %s, on %s it raised %w", r.Built, e.ID(), e.Answer.Err)
	case r.Verdict == VerdictFail:
		if trouble != nil {
			r.Notes = append(r.Notes, "The review also met trouble: "+judge.Gist(trouble.Error()))
		}
	case trouble != nil:
		return trouble
	case r.Verdict == VerdictError:
		return fmt.Errorf("the block skipped every case, so nothing was checked (the commonest reason: %s); "+
			"if it is built for one size or setting, name that in the %w", r.Skips[0].Reason, suite.ErrSettings)
	case demanded >= 0:
		return fmt.Errorf("%w: %s is asked for, and no such case was judged", suite.ErrSettings, modes[demanded][0])
	case book.Only == nil && !slices.ContainsFunc(judged, isTelling):
		return fmt.Errorf("too little was checked for a pass: the block answered no case with both a d_model above 1 and "+
			"more than one token, and most faults cannot show without those. It answered %s", r.Scope)
	}
	return nil
}

// proof says how closely the changed reference matches the failing cases.
func proof(entries []*ledger.Entry, account ledger.Account) string {
	failing := list.Keep(entries, func(e *ledger.Entry) bool { return e.Fails() && e.Ending == Judged })
	reproduced := list.Keep(failing, func(e *ledger.Entry) bool { return e.Reproduced && e.MatchedWithin != 0 })
	worst, usual, causes := map[string]float64{}, map[string]float64{}, map[string]bool{}
	for _, e := range reproduced {
		for _, id := range e.Causes {
			causes[id] = true
		}
		// Hard inputs have large outputs and large errors. With values near 1, a threshold is below 1e-4 in float32.
		dtype := e.Config.DType
		if worst[dtype] = max(worst[dtype], e.MatchedTo); e.MatchedWithin <= 1800*tolerance.Of(dtype).Roundoff {
			usual[dtype] = max(usual[dtype], e.MatchedTo)
		}
	}
	if len(reproduced) == 0 {
		return ""
	}
	changes, cases, figures, rest := "these changes", "all "+judge.Plural(len(failing), "failing case"), byDType(worst), ""
	if len(causes) == 1 {
		changes = "this change"
	}
	if len(usual) > 0 {
		figures = byDType(usual) + " on inputs of the usual size"
	}
	if len(reproduced) < len(failing) {
		cases = fmt.Sprintf("%d of the %d failing cases", len(reproduced), len(failing))
		if !slices.ContainsFunc(account.Findings, func(f Finding) bool { return f.ID == Unexplained }) {
			rest = " The others are too large to run again, or are left with nothing to compare."
		}
	}
	return fmt.Sprintf("%s with %s matches you to rounding on %s: %s.%s", account.Name, changes, cases, figures, rest)
}

func byDType(figures map[string]float64) string {
	var parts []string
	for _, dtype := range tolerance.FinestFirst() {
		if figure, measured := figures[dtype]; measured {
			parts = append(parts, fmt.Sprintf("%.0e in %s", figure, dtype))
		}
	}
	return strings.Join(parts, " and ")
}
