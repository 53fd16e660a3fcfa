package reference

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sort"
	"strings"

	"github.com/torchparity/torchparity/conformance/internal/judge"
	"github.com/torchparity/torchparity/conformance/internal/ledger"
	"github.com/torchparity/torchparity/conformance/internal/steps"
	"github.com/torchparity/torchparity/conformance/internal/tolerance"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/arch"
	"github.com/torchparity/torchparity/goblock/tensor"
)

// graphReview is the rest of a review against a reference, once a Graph has answered the cases.
type graphReview struct {
	*against
	graph Graph
	nodes []steps.Node
}

func (a *against) explainGraph(ctx context.Context, graph Graph) error {
	g := &graphReview{against: a, graph: graph, nodes: graph.Nodes()}
	remarks, untried := graph.Remarks()
	a.account.Notes, a.account.Untried = append(a.account.Notes, remarks...), untried
	g.placeError()
	switch t := plainest(g.chosen(isWrong)); {
	case t != nil && slices.ContainsFunc(g.nodes, func(n steps.Node) bool { return n.Quantised }):
		return g.explainQuantised(ctx)
	case t != nil:
		plain, err := g.partly(ctx, t, 0)
		if err != nil {
			return err
		} else if isRight(plain) {
			return g.explainOptimiser(ctx, t)
		}
		g.note("The file is wrong with the runtime's optimiser off too.")
	case !slices.ContainsFunc(g.Counted, (*ledger.Entry).Fails):
		g.tryUnoptimised(ctx)
	}
	g.placeOf = func(wrong []*trial) (steps.Place, error) { return g.locate(ctx, plainest(wrong)) }
	return g.explain(ctx)
}

// placeError reports the first case that ended in an error at a node.
func (g *graphReview) placeError() {
	raised := g.chosen(func(t *trial) bool { return t.Ending == judge.Raised && t.Answer.Raised.Node != "" })
	if len(raised) == 0 {
		return
	}
	f := judge.Unusable(raised[0].ID(), raised[0].Result.Message)
	f.Source, f.Fix = raised[0].Answer.Raised, "See what shapes that node is given. An export can keep a size of its example where the axis is declared free."
	// A fused node's name begins with that of one that it replaced.
	for _, n := range g.nodes {
		if n.Module != "" && (f.Source.Node == n.Name || strings.HasPrefix(f.Source.Node, n.Name+"/")) {
			f.Stage, f.Layer = n.Module, steps.LayerOf(n.Module)
		}
	}
	g.report(f)
	for _, t := range raised {
		t.Causes = []string{f.ID}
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
		for _, has := range []bool{t.Module.Steps == nil, !slices.ContainsFunc(t.Module.Steps, endsLayer), t.Module.Padded != nil, t.Module.Has(suite.LeftPadding)} {
			all = append(all, map[bool]int{true: 1}[has])
		}
		return all
	}
	return slices.MinFunc(trials, func(a, b *trial) int { return slices.Compare(drawbacks(a), drawbacks(b)) })
}

// partly runs a trial's case again, with only the first few nodes left to the optimiser.
func (g *graphReview) partly(ctx context.Context, t *trial, optimised int) (*trial, error) {
	answer, err := g.graph.RunPartly(ctx, t.Case, optimised)
	return g.judged(&ledger.Entry{Case: t.Case, Answer: answer, Ending: t.Ending, Kinds: t.Kinds}), err
}

// tryUnoptimised runs one case of a file that passes with the optimiser off. A fusion can replace wrong nodes with
// what they were meant to be, and the file is then wrong in any other runtime.
func (g *graphReview) tryUnoptimised(ctx context.Context) {
	t := plainest(g.chosen(isRight))
	if t == nil {
		return
	}
	plain, err := g.partly(ctx, t, 0)
	switch err = cmp.Or(err, plain.Answer.Err); {
	case err != nil: // some operators run only once they are fused
		g.note("With the runtime's optimiser off, the file does not run: " + judge.Gist(err.Error()))
	case !isWrong(plain):
	case t.Config.IsHalf(): // the nodes of one operation then round more often, which no user sees
		g.note("With the runtime's optimiser off, the file has more error than " + t.Config.DType + " explains.")
	default:
		*t.Entry = *plain.Entry
		g.note("The case " + t.Name + " is judged with the runtime's optimiser off. With it on every case passes, since it replaces the wrong nodes, " +
			"but other runtimes compute what the file says.")
	}
}

// explainOptimiser finds the first node that the optimiser cannot be left, for a case that is right without it.
func (g *graphReview) explainOptimiser(ctx context.Context, t *trial) (err error) {
	first := sort.Search(len(g.nodes), func(i int) bool {
		again, errRun := g.partly(ctx, t, i+1)
		if errRun != nil {
			err = errRun
		}
		return err != nil || again.Result.Status != judge.Passed
	})
	if err != nil {
		return err
	}
	node := g.nodes[min(first, len(g.nodes)-1)]
	f := judge.Finding{
		ID: judge.RuntimeOptimiser, Kind: judge.KindBug, Stage: suite.Output, Case: t.ID(), Size: t.Result.MaxDiff, Source: arch.Origin{Node: node.Name},
		Summary:     fmt.Sprintf("the file is right with the runtime's optimiser off, and only that makes it wrong: first where it rewrites the nodes up to %s", node),
		Explanation: "The optimiser replaces groups of nodes with what it takes them to be, and it is on unless a user turns it off.",
		Fix:         "Export that part in another form, or lower the runtime's optimisation level. Report it to the runtime's makers.",
	}
	// The reference's name for the place is that of the first step that this node or a later one computes.
	seen, err := g.measure(ctx, t)
	for i := first; err == nil && i < len(g.nodes) && f.Stage == suite.Output; i++ {
		if step, found := seen.StepOf(i); found {
			f.Stage, f.ReferenceSource, f.Layer = step.Module, step.Source, steps.LayerOf(step.Module)
		}
	}
	g.report(f)
	return err
}

// measure runs a trial's case with every node's result in sight.
func (g *graphReview) measure(ctx context.Context, t *trial) (*steps.Inside, error) {
	if t.Module.Steps == nil {
		return &steps.Inside{}, nil
	}
	ranks, wholes := map[int][]int{}, []tensor.Tensor[float64]{}
	for _, step := range t.Module.Steps {
		if ranks[step.Count] = step.Ranks; step.Ends != "" {
			wholes = append(wholes, step.Whole)
		}
	}
	measured, err := g.graph.Measure(ctx, t.Case, ranks, wholes)
	if err != nil {
		// The verdict stands without a place, as when all the results do not fit in memory.
		g.note("The nodes' results could not be looked at: " + judge.Gist(err.Error()))
		return &steps.Inside{}, ctx.Err()
	}
	// A faint fault must show in a step before it does in the output.
	return steps.InNodes(t.Case, g.nodes, measured, min(tolerance.Margin, max(2, t.loudness()/20)), t.relativeError()), nil
}

func (g *graphReview) locate(ctx context.Context, t *trial) (steps.Place, error) {
	in, err := g.measure(ctx, t)
	place, _ := in.Place()
	return place, err
}
