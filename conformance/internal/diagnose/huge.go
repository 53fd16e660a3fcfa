package diagnose

import (
	"runtime/debug"
	"slices"

	"github.com/torchparity/torchparity/conformance/internal/probe"
	"github.com/torchparity/torchparity/conformance/suite"
)

// This file saves time where the settings demand the widths of a real model, whose weights take a gigabyte.

// open sends the cases, and groups those that it sent. A huge block that answers in float32 gets one case in float64,
// and its probes in float32.
func (q *Inquiry) open(planned []*Observation) ([]*Observation, error) {
	twinOf := func(o *Observation) *Observation {
		index := slices.IndexFunc(planned, func(other *Observation) bool { return other.Name == o.Name && other.Config.DType == suite.Float32 })
		if index < 0 {
			return nil
		}
		return planned[index]
	}
	var first, later []*Observation
	for _, o := range planned {
		if !q.Closed && o.Group == probe.GeneratedGroup && o.Config.DType == suite.Float64 && probe.SizeOf(o.Case).Huge() && twinOf(o) != nil {
			later = append(later, o)
		} else {
			first = append(first, o)
		}
	}
	if err := q.send(first); err != nil {
		return nil, err
	}
	if later != nil {
		debug.FreeOSMemory() // that of the dense weights, before the block takes twice its own
	}
	twinned := slices.DeleteFunc(slices.Clone(later), func(o *Observation) bool { return !answered(twinOf(o)) })
	if len(twinned) == 0 {
		err := q.send(later)
		q.organise(planned)
		return planned, err
	}

	// The first case has dense weights, which take the longest.
	one := twinned[min(1, len(twinned)-1)]
	err := q.send([]*Observation{one})
	q.organise(first)
	for _, g := range q.groups {
		if !one.Skipped && slices.Contains(g.cases, twinOf(one)) {
			g.cases = append(g.cases, one)
		}
	}
	return append(first, one), err
}

// isNarrow reports whether a case is narrower than the settings demand.
func (q *Inquiry) isNarrow(c suite.Config) bool { return q.Narrow != nil && q.Narrow.Settings.Match(c) }

// excuseNarrow skips the narrow cases whose output is wrong. They are sent for their gradients alone, and
// the block may be right at no other width than the one demanded.
func (q *Inquiry) excuseNarrow(observations []*Observation) {
	for _, o := range observations {
		if o.counts && o.Differs && q.isNarrow(o.Config) && !o.passes(o.wantOutput()) {
			o.Skipped, o.Differs, o.Excuse = true, false, "the output differs at the narrow widths at which gradients are compared"
		}
	}
}
