package conformance

import (
	"context"
	"fmt"
	"slices"
	"sort"
	"strings"

	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/arch"
)

// RuntimeOptimiser is the id for a graph whose answers depend on whether its runtime optimises it.
const RuntimeOptimiser = "runtime-optimiser"

// graphReview is the rest of a review against a reference, once a Graph has answered the cases.
type graphReview struct {
	*against
	graph  Graph
	nodes  []Node
	report *Report
}

func (a *against) reviewGraph(ctx context.Context, graph Graph, report *Report) (*Report, error) {
	g := &graphReview{against: a, graph: graph, nodes: graph.Nodes(), report: report}
	notes, err := g.findCauses(ctx)
	if err == nil {
		g.placeErrors()
		err = a.conclude(report)
	}
	if err != nil {
		return nil, err
	}
	remarks, untried := graph.Remarks()
	report.Notes, report.Scope.Untried = slices.Concat(report.Notes, remarks, notes), append(report.Scope.Untried, untried...)
	return report, nil
}

// findCauses sets the report's findings.
func (g *graphReview) findCauses(ctx context.Context) (notes []string, err error) {
	t := plainest(slices.DeleteFunc(g.failing(), func(t *trial) bool { return t.result.Message != "" }))
	switch {
	case t != nil && slices.ContainsFunc(g.nodes, func(n Node) bool { return n.Quantised }):
		g.report.Findings, err = g.explainQuantised(ctx)
		g.report.Findings = append(g.report.Findings, g.unusable()...)
		return nil, err
	case t != nil:
		plain, err := g.partly(ctx, t, 0)
		if err != nil {
			return nil, err
		}
		if plain.result.Status == Passed {
			f, err := g.explainOptimiser(ctx, t)
			g.report.Findings = append([]Finding{f}, g.unusable()...)
			return nil, err
		}
		notes = []string{"The file is wrong with the runtime's optimiser off too."}
	case len(g.failing()) == 0:
		if notes, err = g.tryUnoptimised(ctx); err != nil {
			return nil, err
		}
	}
	g.placeOf = func(wrong []*trial) (Place, error) { return g.locate(ctx, plainest(wrong)) }
	g.report.Findings, g.report.Proof, err = g.explain(ctx)
	return notes, err
}

// placeErrors puts a finding for a case that ended in an error at the node that failed.
func (g *graphReview) placeErrors() {
	for i, f := range g.report.Findings {
		for _, t := range g.trials {
			if t.ID() != f.Case || t.answer.Raised.Node == "" {
				continue
			}
			f.Source, f.Fix = t.answer.Raised, "See what shapes that node is given. An export can keep a size of its example where the axis is declared free."
			// A fused node's name begins with that of one that it replaced.
			for _, n := range g.nodes {
				if n.Module != "" && (f.Source.Node == n.Name || strings.HasPrefix(f.Source.Node, n.Name+"/")) {
					f.Stage, f.Layer = n.Module, layerPath.FindString(n.Module)
				}
			}
			g.report.Findings[i] = f
		}
	}
}

// plainest returns the trial in which values inside are easiest to compare, or nil if there is none. Correct code
// disagrees at padded positions, and most of all on the left.
func plainest(trials []*trial) *trial {
	if len(trials) == 0 {
		return nil
	}
	endsLayer := func(step suite.Step) bool { return step.Ends != "" }
	drawbacks := func(t *trial) (all []int) {
		for _, has := range []bool{t.Module.Steps == nil, !slices.ContainsFunc(t.Module.Steps, endsLayer), t.Module.Padded != nil, named("left")(t.Case)} {
			all = append(all, map[bool]int{true: 1}[has])
		}
		return all
	}
	return slices.MinFunc(trials, func(a, b *trial) int { return slices.Compare(drawbacks(a), drawbacks(b)) })
}

// partly runs a trial's case again, with only the first few nodes left to the optimiser.
func (g *graphReview) partly(ctx context.Context, t *trial, optimised int) (*trial, error) {
	answer, err := g.graph.RunPartly(ctx, t.Case, optimised)
	again := &trial{Case: t.Case, answer: answer}
	again.overlookPadded()
	again.result, again.inFloat32 = g.judge(again.Case, again.answer)
	return again, err
}

// tryUnoptimised runs one case of a file that passes with the optimiser off. A fusion can replace wrong nodes with
// what they were meant to be, and the file is then wrong in any other runtime.
func (g *graphReview) tryUnoptimised(ctx context.Context) (notes []string, err error) {
	t := plainest(slices.DeleteFunc(slices.Clone(g.trials), func(t *trial) bool { return t.result.Status != Passed }))
	if t == nil {
		return nil, nil
	}
	plain, err := g.partly(ctx, t, 0)
	switch {
	case err != nil || plain.result.Status == Passed || plain.result.Message != "":
		return nil, ctx.Err() // some operators run only once they are fused
	case t.Config.IsHalf(): // the nodes of one operation then round more often, which no user sees
		return []string{"With the runtime's optimiser off, the file has more error than " + t.Config.DType + " explains."}, nil
	}
	*t = *plain
	return []string{"The case " + t.Name + " is judged with the runtime's optimiser off. With it on every case passes, since it replaces the wrong nodes, " +
		"but other runtimes compute what the file says."}, nil
}

// explainOptimiser finds the first node that the optimiser cannot be left, for a case that is right without it.
func (g *graphReview) explainOptimiser(ctx context.Context, t *trial) (f Finding, err error) {
	first := sort.Search(len(g.nodes), func(i int) bool {
		again, errRun := g.partly(ctx, t, i+1)
		if errRun != nil {
			err = errRun
		}
		return err != nil || again.result.Status != Passed
	})
	if err != nil {
		return f, err
	}
	node := g.nodes[min(first, len(g.nodes)-1)]
	f = Finding{
		ID: RuntimeOptimiser, Kind: KindBug, Stage: suite.Output, Case: t.ID(), Size: t.result.MaxDiff, Source: arch.Origin{Node: node.Name},
		Summary:     fmt.Sprintf("the file is right with the runtime's optimiser off, and only that makes it wrong: first where it rewrites the nodes up to %s", node),
		Explanation: "The optimiser replaces groups of nodes with what it takes them to be, and it is on unless a user turns it off.",
		Fix:         "Export that part in another form, or lower the runtime's optimisation level. Report it to the runtime's makers.",
	}
	// The reference's name for the place is that of the first step that this node or a later one computes.
	seen, err := g.measure(ctx, t)
	for i := first; err == nil && i < len(g.nodes) && f.Stage == suite.Output; i++ {
		if step := slices.IndexFunc(seen.twins, func(twins []int) bool { return slices.Contains(twins, i) }); step >= 0 {
			f.Stage, f.ReferenceSource = seen.steps[step].Module, seen.steps[step].Source
			f.Layer = layerPath.FindString(f.Stage)
		}
	}
	return f, err
}
