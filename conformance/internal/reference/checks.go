package reference

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/torchparity/torchparity/conformance/internal/fault"
	"github.com/torchparity/torchparity/conformance/internal/judge"
	"github.com/torchparity/torchparity/conformance/internal/tolerance"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/tensor"
)

// check names the failures that need no edit.
func (a *against) check() {
	a.checkRepeats(suite.Alone, judge.ChecklistLine{ID: judge.CheckBatch, Claim: judge.ClaimOfBatch})
	leaked := a.checkRepeats(suite.SecondCall, judge.ChecklistLine{ID: judge.CheckDropout, Claim: "a second call gives the same as the first"})
	if leaked != nil {
		// A class is reset before each case. In a program, what leaks may have reached any of them.
		spoilt := a.chosen(func(t *trial) bool { return isWrong(t) && (a.Module == nil || t.Module.Has(suite.SecondCall)) })
		a.name(fault.StateLeak, spoilt, judge.Finding{Summary: "the case " + leaked.Module.Repeats + " gets another answer after other calls"})
	}
	if spoilt := a.chosen(func(t *trial) bool { return slices.Contains(t.Causes, fault.PaddingNotFinite.ID) }); len(spoilt) > 0 {
		f := judge.FindingOf(fault.PaddingNotFinite)
		f.Stage, f.Case, f.Source = suite.Output, spoilt[0].ID(), spoilt[0].Answer.Raised
		f.Summary = "the output holds NaN or infinity at padded positions, where the reference is finite"
		a.report(f)
	}
	if a.Module != nil && a.Module.Misloaded != nil {
		loaded := a.chosen(func(t *trial) bool { return t.Module.Has(suite.AsLoaded) && isWrong(t) })
		a.name(fault.WeightDiffers, loaded, *a.Module.Misloaded)
		for _, t := range loaded {
			t.Reproduced = true // those weights are all that the other cases do not try
		}
	}
	if wrong := a.chosen(isWrong); len(wrong) > 0 && !slices.ContainsFunc(wrong, func(t *trial) bool { return t.Config.Chunks == nil }) {
		summary := fmt.Sprint("every full pass is right, and the block is wrong in pieces of ", wrong[0].Config.Chunks, " tokens")
		if wrong[0].Module.Has(suite.LeftPadding) {
			summary += ", with padding on the left"
		} else if wrong[0].Module.Padded != nil {
			summary += ", of which the first is padded on the right"
		}
		a.name(fault.CacheMismatch, wrong, judge.Finding{Summary: summary})
	}
	if misshapen := a.chosen(func(t *trial) bool { return t.Fails() && t.Ending == judge.Judged && !isWrong(t) && !t.isNamed }); len(misshapen) > 0 {
		a.report(judge.Unusable(misshapen[0].ID(), misshapen[0].Result.Message))
	}
}

func (a *against) report(f judge.Finding) { a.account.Findings = append(a.account.Findings, f) }

// name reports a fault as the cause of some trials, if there are any.
func (a *against) name(family *fault.Family, trials []*trial, seen judge.Finding) {
	for _, t := range trials {
		t.Causes, t.isNamed = append(t.Causes, family.ID), true
	}
	if len(trials) > 0 {
		f := judge.FindingOf(family)
		f.Stage, f.Summary, f.Source = cmp.Or(seen.Stage, suite.Output), seen.Summary, seen.Source
		f.Case, f.Size = trials[0].ID(), trials[0].Result.MaxDiff
		a.report(f)
	}
}

// checkRepeats compares the cases of one trait with those that they repeat, and fills in that line of the checklist.
// It returns the first that gives another answer.
func (a *against) checkRepeats(trait suite.Trait, line judge.ChecklistLine) (differing *trial) {
	canCompare := func(t *trial) bool { return t.Ending == judge.Judged && t.Result.Message == "" }
	moved := -1.0
	for _, again := range a.chosen(func(t *trial) bool { return t.Module.Has(trait) && canCompare(t) }) {
		for _, first := range a.chosen(func(t *trial) bool { return t.Name == again.Module.Repeats && t.Config.DType == again.Config.DType }) {
			// A program that is wrong at first may vary at random, which is no leak.
			if !canCompare(first) || a.Module == nil && first.Fails() {
				continue
			}
			output := again.Answer.Tensors[suite.Output]
			earlier := lastExample(first.Answer.Tensors[suite.Output], output.Shape)
			if len(earlier) != len(output.Data) {
				continue
			}
			gap := tolerance.Gap(output.Data, earlier)
			if moved = max(moved, gap); differing == nil && (first.Fails() || again.Fails()) && gap > float64(first.Result.Threshold)/2 {
				differing = again
			}
		}
	}
	if line.Status, line.Measurement = judge.CheckPassed, "they differ by "+judge.Figure(moved); differing != nil {
		line.Status = judge.CheckFailed
	}
	if moved >= 0 {
		a.account.Checklist = append(a.account.Checklist, line)
	}
	return differing
}

// lastExample cuts an output down to a shape that has one example, on whichever axis the batch is.
func lastExample(output tensor.Tensor[float64], shape tensor.Shape) (values []float64) {
	for axis, size := range output.Shape {
		if len(shape) == len(output.Shape) && output.Shape[axis:].Len() > shape[axis:].Len() && size > shape[axis] {
			for block := range slices.Chunk(output.Data, output.Shape[axis:].Len()) {
				values = append(values, block[len(block)-shape[axis:].Len():]...)
			}
			return values
		}
	}
	return output.Data
}
