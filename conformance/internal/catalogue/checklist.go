package catalogue

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/conformance/internal/diagnose"
	"github.com/torchparity/torchparity/conformance/internal/fault"
	"github.com/torchparity/torchparity/conformance/internal/judge"
	"github.com/torchparity/torchparity/conformance/internal/list"
	"github.com/torchparity/torchparity/conformance/internal/probe"
	"github.com/torchparity/torchparity/conformance/internal/tolerance"
	"github.com/torchparity/torchparity/conformance/suite"
)

// mark is a checklist line's status and measurement.
type mark struct{ status, measurement string }

func markf(passed bool, format string, values ...any) mark {
	if passed {
		return mark{judge.CheckPassed, fmt.Sprintf(format, values...)}
	}
	return mark{judge.CheckFailed, fmt.Sprintf(format, values...)}
}

// and joins two marks of one line, of which the second may be unchecked. Either one fails it.
func (m mark) and(other mark) mark {
	if other.status == judge.CheckFailed {
		m.status = judge.CheckFailed
	}
	m.measurement += "; " + other.measurement
	return m
}

func (r *review) checklist() []judge.ChecklistLine {
	var lines []judge.ChecklistLine
	add := func(id, claim string, m mark) {
		lines = append(lines, judge.ChecklistLine{ID: id, Claim: claim, Status: m.status, Measurement: m.measurement})
	}
	add(judge.CheckNormOrder, "the norm order is the one claimed", r.blame(r.checkNormOrder(), "norm-placement"))
	add(judge.CheckBatch, judge.ClaimOfBatch, r.checkBatch())
	add(judge.CheckFinalNorm, "a pre-norm stack ends in a norm", r.blame(r.checkFinalNorm(), "final-norm-missing"))
	add(judge.CheckCrossAttention, "cross-attention takes Q from the decoder, K and V from memory",
		r.blame(r.checkCrossAttention(), "cross-attention-swapped"))
	add(judge.CheckMask, "the mask hides the future", r.checkMask())
	add(judge.CheckPadding, "padding does not leak", r.checkPadding())
	add(judge.CheckDropout, "eval is deterministic, and train with dropout is not", r.blame(r.checkDropout(), fault.DropoutInEval.ID))
	add(judge.CheckParameters, "the parameter count equals the formula", r.checkParameters())
	dtypes := tolerance.Names()
	if c := r.cases[0].Config; c.IsHalf() {
		dtypes = []string{c.DType}
	}
	add(judge.CheckWeights, "copied weights match in "+strings.Join(dtypes, " and "), r.checkWeights(dtypes))
	for _, line := range [][2]string{{judge.CheckGradientFlow, "every parameter gets a gradient"}, {judge.CheckOverfit, "the block overfits one batch"}} {
		if m, measured := r.measured(line[0]); measured {
			add(line[0], line[1], m)
		}
	}
	return lines
}

func (r *review) measured(id string) (mark, bool) {
	line := list.First(cmp.Or(r.Module, &judge.Module{}).Measured, func(line judge.ChecklistLine) bool { return line.ID == id })
	return mark{line.Status, line.Measurement}, line.ID == id
}

// blame returns the failing mark for the first of these faults that was found, or else m.
func (r *review) blame(m mark, ids ...string) mark {
	for _, cause := range r.Causes {
		if slices.Contains(ids, cause.Family.ID) {
			return markf(false, "%s", cmp.Or(summarise(cause.Changes), cause.Sign))
		}
	}
	return m
}

// matched counts the cases of some sort that equal PyTorch, with the findings' changes if need be, and
// those that the block answered at all.
func (r *review) matched(ofSort func(suite.Config) bool) (matched, answered int) {
	for _, o := range r.Counted {
		if o.Skipped || !ofSort(o.Config) {
			continue
		}
		if answered++; !o.Differs || o.Reproduced {
			matched++
		}
	}
	return matched, answered
}

const hiddenByOthers = "another difference hides it"

func (r *review) checkNormOrder() mark {
	var orders []string
	for _, order := range []string{"pre-norm", "post-norm"} {
		matched, answered := r.matched(func(c suite.Config) bool { return c.NormFirst == (order == "pre-norm") })
		if matched > 0 {
			orders = append(orders, judge.Plural(matched, order+" case"))
		} else if answered > 0 {
			return mark{judge.NotChecked, hiddenByOthers}
		}
	}
	return markf(true, "as claimed in %s", strings.Join(orders, " and "))
}

func (r *review) checkFinalNorm() mark {
	switch matched, answered := r.matched(func(c suite.Config) bool { return c.NormFirst && c.FinalNorm }); {
	case matched > 0:
		return markf(true, "in %s", judge.Plural(matched, "case"))
	case answered > 0:
		return mark{judge.NotChecked, hiddenByOthers}
	}
	return mark{judge.NotChecked, "no pre-norm stack with a final norm was run"}
}

func (r *review) checkCrossAttention() mark {
	m := mark{judge.NotChecked, "no decoder was run"}
	for _, o := range r.Counted {
		size := probe.SizeOf(o.Case)
		if o.Skipped || !o.Config.HasCrossAttention() || len(o.Output().Shape) != 3 {
			continue
		}
		length := o.Output().Shape[1]
		if !o.Config.BatchFirst {
			length = o.Output().Shape[0]
		}
		switch {
		case size.Length != size.Memory && (length == size.Length || length == size.Memory):
			return markf(length == size.Length, "%d tokens and %d of memory give %d", size.Length, size.Memory, length)
		case !o.Differs || o.Reproduced:
			m = markf(true, "matches with equal lengths")
		case m.status == judge.NotChecked:
			m.measurement = hiddenByOthers
		}
	}
	return m
}

// moved compares some tokens of two checks in every group. It returns the largest change, and whether
// rounding explains every change.
func (r *review) moved(first, second string, compared func(probe.Token) bool) (change float64, still, measured bool) {
	still = true
	for _, checks := range r.Checks {
		a, b := diagnose.Find(checks, first), diagnose.Find(checks, second)
		if a == nil || b == nil {
			continue
		}
		size := probe.SizeOf(b.Case)
		for i := range size.Batch * size.Length {
			t := probe.Token{Example: i / size.Length, Position: i % size.Length, Length: size.Length}
			if before, after := a.Token(t.Example, t.Position), b.Token(t.Example, t.Position); compared(t) && before != nil && after != nil {
				gap := diagnose.Gap(before, after)
				change, still, measured = max(change, gap), still && gap <= a.Noise(), true
			}
		}
	}
	return change, still, measured
}

// independence is the mark for a change that must not move some tokens. A block that varies from call to
// call moves them anyway.
func (r *review) independence(first, second, change string, compared func(probe.Token) bool) mark {
	moved, still, measured := r.moved(first, second, compared)
	_, steady, _ := r.moved(probe.Batch, probe.Again, everyToken)
	switch {
	case !measured:
		return mark{judge.NotChecked, "the block did not answer such a case"}
	case !still && (!steady || r.Found(fault.StateLeak)):
		return mark{judge.NotChecked, "answers vary from call to call"}
	}
	return markf(still, "%s by %s", change, judge.Figure(moved))
}

func everyToken(probe.Token) bool { return true }

func (r *review) checkBatch() mark {
	m := r.independence(probe.Batch, probe.Alone, "its neighbours move it", func(t probe.Token) bool { return t.Example == 0 })
	if m.status != judge.CheckFailed {
		return r.blame(m, "batch-layout")
	}
	return m
}

func (r *review) checkMask() mark {
	m := r.independence(probe.Causal, probe.LastChanged, "the last token moves earlier ones", func(t probe.Token) bool { return !t.Last() })
	return r.blame(m, "mask-inverted")
}

func (r *review) checkPadding() mark {
	m := r.independence(probe.Padded, probe.PaddingChanged, "padded tokens move the others", func(t probe.Token) bool { return !t.Padded() })
	if m.status != judge.CheckFailed {
		return r.blame(m, "padding-mask-ignored", "memory-padding-ignored")
	}
	return m
}

func (r *review) checkDropout() mark {
	moved, still, measured := r.moved(probe.Batch, probe.Again, everyToken)
	if !measured {
		return mark{judge.NotChecked, "no case was answered twice"}
	}
	eval := markf(still, "two calls in eval differ by %s", judge.Figure(moved))
	if train, measured := r.measured(judge.CheckDropout); measured {
		return eval.and(train)
	}
	moved, still, measured = r.moved(probe.Batch, probe.Training, everyToken)
	if !measured {
		return eval.and(mark{judge.NotChecked, "train was not checked"})
	}
	// In a tiny block, PyTorch's own dropout may change next to nothing.
	asInPyTorch := !slices.ContainsFunc(r.Counted, func(o *diagnose.Observation) bool { return o.Role == probe.Training && o.Differs })
	return eval.and(markf(!still || asInPyTorch, "dropout moves the output by %s", judge.Figure(moved)))
}

func (r *review) checkParameters() mark {
	if r.Module != nil {
		formula := r.moduleConfig().Parameters()
		m := markf(r.Module.Parameters-r.Module.Harmless == formula, "%d, and the formula gives %d", r.Module.Parameters, formula)
		if r.Module.Harmless != 0 {
			return m.and(markf(true, "%d on one side change no output", max(r.Module.Harmless, -r.Module.Harmless)))
		}
		return m
	}
	return mark{judge.NotChecked, "only a PyTorch class can be counted"}
}

func (r *review) checkWeights(dtypes []string) mark {
	m := mark{status: judge.CheckPassed}
	var parts []string
	for _, dtype := range dtypes {
		passed, failed := 0, 0
		for _, e := range r.book.Counted {
			switch {
			case e.Result.Status == judge.Skipped || e.Config.DType != dtype:
			case e.Ending == judge.Raised && slices.Contains(r.Allow, fault.Raises.ID):
			case e.Fails() && !r.book.Accepts(e):
				failed++
			default:
				passed++
			}
		}
		if failed > 0 {
			m.status = judge.CheckFailed
		}
		if passed+failed == 0 {
			parts = append(parts, dtype+" was not checked")
		} else {
			parts = append(parts, fmt.Sprintf("%d of %d cases in %s", passed, passed+failed, dtype))
		}
	}
	m.measurement = strings.Join(parts, "; ")
	return m
}
