package diagnose

import (
	"cmp"
	"maps"
	"slices"

	"github.com/torchparity/torchparity/conformance/internal/fault"
	"github.com/torchparity/torchparity/conformance/internal/list"
	"github.com/torchparity/torchparity/conformance/internal/probe"
	"github.com/torchparity/torchparity/conformance/internal/tolerance"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/arch"
	"github.com/torchparity/torchparity/goblock/tensorfile"
)

// This file is for a block that loads its own weights. Only its inputs can vary, so it gets no ladder. It knows which
// layer it is running, so each layer is a group of its own, and a fault is put in the layers that show it.

// ignoresWeights reports whether the ladders' probes that differ only in their weights all got one answer.
func (q *Inquiry) ignoresWeights() bool {
	return !q.Class && slices.ContainsFunc(q.groups, func(g *group) bool {
		whole := Find(g.ladder, probe.Whole)
		if whole == nil || !whole.Differs || tolerance.Largest(whole.Output().Data) == 0 {
			return false
		}
		pairs := 0
		for _, o := range g.ladder {
			if o == whole || o.Skipped || o.Output().Absent() || o.Config.Differences(whole.Config) != nil || !equalTensors(o.Inputs, whole.Inputs) {
				continue
			}
			if pairs++; !o.Differs || (repeat{whole, o}).differs() {
				return false
			}
		}
		return pairs > 0
	})
}

func equalTensors(a, b tensorfile.Tensors) bool {
	return maps.EqualFunc(a, b, func(a, b *tensorfile.Tensor) bool {
		first, errFirst := tensorfile.Values[float64](a)
		second, errSecond := tensorfile.Values[float64](b)
		return errFirst == nil && errSecond == nil && slices.Equal(first.Data, second.Data)
	})
}

// groupsByWeights gives each set of weights its own groups. Only the first few groups get every probe, so the first
// of each kind of layer goes to the front.
func groupsByWeights(observations []*Observation) []*group {
	var firsts, others []*group
	for _, alike := range list.Groups(observations, func(o *Observation) string { return o.WeightsPrefix }) {
		for _, g := range groupsOf(alike) {
			if slices.ContainsFunc(firsts, func(first *group) bool { return first.template.Config.Layer == alike[0].Config.Layer }) {
				others = append(others, g)
			} else {
				firsts = append(firsts, g)
			}
		}
	}
	return append(firsts, others...)
}

// makerFor returns what makes a group's probes.
func (q *Inquiry) makerFor(g *group) *probe.Maker {
	if !q.OwnWeights {
		return q.Maker
	}
	if g.maker == nil {
		g.maker = q.Maker.Keeping(g.template.Case)
	}
	return g.maker
}

// planFor plans some probes of a group. On trained weights the spec can round less than PyTorch does, so they are
// allowed at least the share of their size that PyTorch's own error is in the recorded case.
func (q *Inquiry) planFor(g *group, probes []probe.Probe) []*Observation {
	if q.Untold && g.template.LayerPath() != "" {
		return nil
	}
	planned := q.planProbes(probes, true)
	if q.OwnWeights {
		for _, o := range planned {
			o.leastShare = errorShare(g.template.Case, o.Config.DType)
		}
	}
	return planned
}

// errorShare returns PyTorch's own error in a recorded case, as a share of the output's size and in some dtype.
func errorShare(recorded *suite.Case, dtype string) float64 {
	want, _ := recorded.Expect(suite.Output)
	if size := tolerance.Largest(want.Value.Data); size > 0 && !want.Half && !tolerance.Of(dtype).Half {
		return want.OwnError / size * tolerance.Of(dtype).Roundoff / tolerance.Of(recorded.Config.DType).Roundoff
	}
	return 0
}

// planSmallest gives every layer and model a few tiny cases, which its search takes first.
func (q *Inquiry) planSmallest() []*Observation {
	var all []*Observation
	for _, g := range q.groups {
		if c := g.template.Config; q.OwnWeights && len(g.template.Expected) > 0 && c.Generate == 0 && c.Chunks == nil {
			planned := q.planFor(g, q.makerFor(g).Smallest(g.ownSize(q.Maker)))
			g.checks, all = slices.Concat(planned, g.checks), append(all, planned...)
		}
	}
	return all
}

// path returns which layer of a model the group is, or "".
func (g *group) path() string { return g.template.LayerPath() }

func isWholeModel(g *group) bool { return g.path() == "" }

// searchByLayer searches each layer alone, and then each whole model from what was found in its layers.
func (q *Inquiry) searchByLayer(groups []*group) error {
	const laterShare, afterMiss = 1, 0.05
	var hints fault.Set
	inLayers := map[string]fault.Set{} // by model
	share := 1.0
	if probe.SizeOf(groups[0].template.Case).Large() {
		share = 8 // a real layer cannot be made narrow, so each run of the spec costs more
	}
	for _, g := range slices.Concat(list.Drop(groups, isWholeModel), list.Keep(groups, isWholeModel)) {
		s := search{forms: fault.Forms, hints: hints}
		if isWholeModel(g) {
			s.set = inLayers[g.template.WeightsPrefix]
		}
		if layers := g.layers(); len(layers) > 1 { // no probe says which layer to suspect
			s.scopes = list.Map(layers, (*arch.Block).Scope)
		}
		q.search(g, s, share)
		if share = min(share, laterShare); len(g.unexplained) > 0 {
			share = afterMiss
		}
		hints = hints.With(allChanges(g)...)
		if model := g.template.ModelPrefix(); !isWholeModel(g) {
			inLayers[model] = inLayers[model].With(scoped(allChanges(g), g.path())...)
		}
	}
	return q.ctx.Err()
}

// scoped returns the changes of a layer as they act in its model.
func scoped(set fault.Set, path string) fault.Set {
	set = slices.Clone(set)
	for i := range set {
		if path != "" {
			set[i].Site.Scope = path + "." + set[i].Site.Scope
		}
	}
	return set
}

// placeInLayers makes the result say which layer each cause is in, and where what is left begins.
func (q *Inquiry) placeInLayers(failing []*group) {
	layers := list.Drop(failing, isWholeModel)
	if left := q.result.Leftover; left != nil {
		count := left.Count
		for _, g := range layers {
			if g.source != nil {
				count -= len(list.Keep(g.unexplained, differs))
			}
		}
		first := list.First(layers, func(g *group) bool { return leftoverOf([]*group{g}, "") != nil })
		if first != nil {
			left = first.leftoverInModel(q.unsteady)
		} else if left.Gradient == "" && !left.Case.Output().Absent() {
			left.startAfterRightStages(failing)
		}
		if left.Count, q.result.Leftover = count, left; count <= 0 {
			q.result.Leftover = nil
		}
	}

	var all fault.Set
	for _, g := range failing {
		all = append(all, scoped(allChanges(g), g.path())...)
		for _, o := range g.counted() {
			o.Changes = scoped(o.Changes, g.path())
		}
	}
	for i := range q.result.Causes {
		cause := &q.result.Causes[i]
		if cause.Changes != nil {
			cause.Changes = q.joinLayers(all.Only(cause.Changes.Holds))
		}
		if cause.Case != nil && cause.Case.LayerPath() != "" && cause.Changes != nil {
			cause.Stage = cause.Case.LayerPath() + "." + cause.Stage
		}
	}
}

// leftoverInModel is what a layer leaves unexplained, under the paths that it has in its model.
func (g *group) leftoverInModel(unsteady string) *Leftover {
	left := leftoverOf([]*group{g}, unsteady)
	if left.LocatedBy != "" {
		at := place{left.From, left.Stage}.within(g.path() + ".")
		left.From, left.Stage = at.From, at.Stage
	}
	if left.LocatedBy == "" || left.Stage == g.path()+"."+suite.Output {
		left.From, left.Stage, left.LocatedBy = "", g.path(), ByLayers
	}
	if g.source != nil {
		left.Case = g.source
	}
	return left
}

// startAfterRightStages allows for the stages that the block has no tensor for. It may not give them, or they may
// be too far off to be recognised.
func (l *Leftover) startAfterRightStages(groups []*group) {
	for _, g := range groups {
		for _, o := range g.cases {
			stages := list.Keep(o.Expected, suite.Expected.IsStage)
			if !slices.Contains(g.unexplained, o) || len(stages) == 0 || len(o.Tensors) < 2 || len(allChanges(g)) > 0 {
				continue
			}
			at, next := g.firstDivergingStage(o), 0
			for i, want := range stages {
				if want.Name == cmp.Or(at.From, at.Stage) {
					break
				}
				if !o.Tensors[want.Name].Absent() {
					next = i + 1
				}
			}
			switch {
			case next == len(stages) || next == 0 && at.Stage == "":
				return
			case at.Stage == "":
				l.From, l.Stage, l.LocatedBy = "", stages[next].Name, ByEarlierStages
			case stages[next].Name == at.Stage:
				l.From, l.Stage, l.LocatedBy = "", at.Stage, ByStages
			default:
				l.From, l.Stage, l.LocatedBy = stages[next].Name, at.Stage, ByStages
			}
			l.Case = o
			return
		}
	}
}

// joinLayers writes a change that every layer has just once, with no scope.
func (q *Inquiry) joinLayers(set fault.Set) fault.Set {
	var joined fault.Set
	for _, c := range set {
		everywhere := c
		everywhere.Site.Scope = ""
		lacks := func(path string) bool { return !set.Holds(scoped(fault.Set{everywhere}, path)[0]) }
		if len(q.layerPaths) > 1 && !slices.ContainsFunc(q.layerPaths, lacks) {
			c = everywhere
		}
		if !joined.Holds(c) {
			joined = joined.With(c)
		}
	}
	return joined
}
