package diagnose

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"github.com/torchparity/torchparity/conformance/internal/fault"
	"github.com/torchparity/torchparity/conformance/internal/list"
	"github.com/torchparity/torchparity/conformance/internal/probe"
	"github.com/torchparity/torchparity/conformance/internal/tolerance"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/arch"
)

// group holds the observations of one kind of layer, with one norm order and the same variants. Each group is
// searched by itself, because a fault may sit in only one.
type group struct {
	cases, checks []*Observation
	ladder, signs []*Observation // these do not count
	// uncounted are further probes that magnify, in half precision.
	uncounted []*Observation
	// template is the most ordinary case that the block answered. Probes are modelled on it.
	template *Observation
	// For a block with its own weights: what makes the probes and, for a layer that was taken out of a whole model's
	// answer, that answer.
	maker  *probe.Maker
	source *Observation

	// sets holds what the search found, by dtype.
	sets        map[string]fault.Set
	unexplained []*Observation
}

func groupKey(c suite.Config) string {
	return fmt.Sprint(c.Design(), c.Chunks != nil || c.Generate > 0)
}

func groupsOf(observations []*Observation) []*group {
	taken := list.Drop(observations, func(o *Observation) bool { return o.Skipped })
	return list.Map(list.Groups(taken, func(o *Observation) string { return groupKey(o.Config) }), func(cases []*Observation) *group {
		template := slices.MinFunc(cases, func(a, b *Observation) int { return slices.Compare(drawbacks(a), drawbacks(b)) })
		return &group{cases: cases, template: template}
	})
}

// drawbacks lists what would make a case a poor template, with the worst first.
func drawbacks(o *Observation) []float64 {
	size, c := probe.SizeOf(o.Case), o.Config
	return list.Map([]bool{
		o.Tensors == nil, o.HasTag(suite.Extreme), c.Optimizer != "", c.Generate > 0, min(c.NHead, c.HeadWidth(), c.DimFeedforward) < 2, size.Length < 3, size.Batch < 2,
		!c.Bias, c.NumKVHeads == 1, c.Activation == "relu", c.LayerNormEps != suite.Default().LayerNormEps, !c.BatchFirst,
		c.Training, c.Dropout > 0, c.Gradients, size.Large(), c.DType != suite.Float64,
	}, oneIf)
}

func (g *group) counted() []*Observation { return slices.Concat(g.checks, g.cases) }

func (g *group) fails() bool { return slices.ContainsFunc(g.counted(), differs) }

// failingDType returns the finest precision in which a case fails, or "".
func (g *group) failingDType() string {
	return firstDType(tolerance.FinestFirst(), g.counted(), differs)
}

// shortestFailure returns the length of the shortest failing case, or 0 if that is not long.
func (g *group) shortestFailure() int {
	shortest := math.MaxInt32
	for _, o := range list.Keep(g.counted(), differs) {
		shortest = min(shortest, int(oneIf(isLong(o)))*lengthOf(o))
	}
	return shortest
}

// firstDType returns the first of some dtypes in which an observation passes a test, or "".
func firstDType(dtypes []string, observations []*Observation, test func(*Observation) bool) string {
	return list.First(dtypes, func(dtype string) bool {
		return slices.ContainsFunc(observations, func(o *Observation) bool { return o.Config.DType == dtype && test(o) })
	})
}

// inOrder returns the answered observations in some dtypes as the search takes them: the ladder, the checks,
// and the cases from the smallest.
func (g *group) inOrder(dtypes ...string) []*Observation {
	cases := slices.Clone(g.cases)
	work := map[*Observation]float64{}
	for _, o := range cases {
		work[o] = max(o.cost, g.template.cost)
		if o.Config.Generate > 0 || o.Config.Optimizer != "" {
			work[o] *= 1000
		}
	}
	slices.SortStableFunc(cases, func(a, b *Observation) int { return cmp.Compare(work[a], work[b]) })
	return slices.DeleteFunc(slices.Concat(g.ladder, g.checks, cases), func(o *Observation) bool {
		return o.Skipped || !slices.Contains(dtypes, o.Config.DType)
	})
}

// ownSize returns the template's size, in eval mode and with no training unless the settings ask for it.
func (g *group) ownSize(m *probe.Maker) probe.Size {
	size := probe.SizeOf(g.template.Case)
	c := &size.Config
	if c.Training, c.Gradients, c.Loss, c.Optimizer = false, false, "", ""; !m.Fixes("dropout") {
		c.Dropout = 0
	}
	if c.Generate > 0 && c.Chunks == nil {
		c.Chunks, size.Length = []int{2, 1, 2}, 5
	}
	*c = m.Settings.Apply(*c)
	c.Generate = 0
	return size
}

// seemsFree reports whether the block can be sent other values of a size. It cannot if it was offered several and
// answered only one.
func seemsFree(observations []*Observation, sizeOf func(probe.Size) [2]int) bool {
	offered, taken := map[[2]int]bool{}, map[[2]int]bool{}
	for _, o := range observations {
		if size := sizeOf(probe.SizeOf(o.Case)); !o.HasTag(suite.Extreme) {
			if offered[size] = true; !o.Skipped {
				taken[size] = true
			}
		}
	}
	return len(offered) == 1 || len(taken) > 1
}

// smallSize returns the smallest size that shows every fault. Its axes have equal lengths, so that a block
// which mixes two of them up gives numbers to reproduce, and not just an error.
func (q *Inquiry) smallSize(g *group) probe.Size {
	size := g.ownSize(q.Maker)
	c, s := &size.Config, q.Maker.Settings
	if q.Narrow != nil {
		size = g.ownSize(q.Narrow)
	}
	if q.freeWidths && !q.Class {
		if !slices.ContainsFunc([]string{"d_model", "nhead", "num_kv_heads", "head_dim"}, s.Has) {
			probe.Narrow(c)
		}
		c.DimFeedforward, c.VocabSize, c.Context = c.DModel, min(c.VocabSize, 29), min(c.Context, max(16, s.Seq(0), size.Length))
		*c = s.Apply(*c)
		c.Generate = 0
	}
	if q.freeLengths {
		if c.Chunks == nil {
			size.Length = s.Seq(min(size.Length, 4))
		}
		if size.Batch, size.Memory = s.Batch(size.Length), size.Length; size.Length > 8 {
			size.Batch = s.Batch(2)
		}
	}
	return size
}

func (g *group) layers() []*arch.Block { return g.template.Config.Model().Blocks() }
