package reference

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sort"
	"strings"

	"github.com/torchparity/torchparity/conformance/internal/fault"
	"github.com/torchparity/torchparity/conformance/internal/judge"
	"github.com/torchparity/torchparity/conformance/internal/ledger"
	"github.com/torchparity/torchparity/conformance/internal/list"
	"github.com/torchparity/torchparity/conformance/internal/steps"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/arch"
	"github.com/torchparity/torchparity/goblock/tensor"
)

// Graph is an Implementation that is made of nodes, as an ONNX file is, and whose runtime optimises them.
// A review against a reference looks inside it for the first node that is wrong.
type Graph interface {
	judge.Implementation
	// Nodes returns those that lead from the inputs to the output, in an order in which they can run.
	Nodes() []steps.Node
	// RunPartly answers a case with only the first few nodes left to the optimiser. With 0 it is off.
	RunPartly(ctx context.Context, c *suite.Case, optimised int) (judge.Answer, error)
	// Results runs a case with the optimiser off, and returns the output and every node's floating-point results.
	Results(ctx context.Context, c *suite.Case) (map[string]tensor.Tensor[float64], error)
	// Remarks says how the cases were fitted to the graph, and what of it they left untried.
	Remarks() (notes, untried []string)
}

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
	case t != nil && a.statesPrecision() && a.Against.Explainer == nil:
		g.reportQuantised(t)
		return nil
	case t != nil && !a.statesPrecision():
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
	return g.explain(ctx)
}

func isQuantised(n steps.Node) bool { return n.Quantised }

// reportQuantised is for recorded cases, in which rounding cannot be told from a fault.
func (g *graphReview) reportQuantised(t *trial) {
	f := judge.FindingOf(fault.ReducedPrecision)
	f.Kind, f.Stage, f.Case, f.Size = judge.KindDesignChoice, suite.Output, t.ID(), t.Result.MaxDiff
	f.Source.Node = list.First(g.nodes, isQuantised).Name
	f.Summary = "the file is quantised, and its output is off by " + percent(t.relativeError())
	f.Explanation, f.Fix = "End to end, that loss hides any smaller fault.", "Review it against the reference itself, which judges each step."
	g.report(f)
	g.account.Unproved = []string{f.ID}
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
	drawbacks := func(t *trial) (all []int) {
		for _, has := range []bool{t.Module.Steps == nil, t.HasTag(suite.Extreme), t.Module.Padded != nil, t.Module.Has(suite.LeftPadding)} {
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
	if followed := g.followShown(ctx, []*trial{t}); followed != nil {
		step := list.First(followed.steps[t.Name], func(step Followed) bool {
			return slices.ContainsFunc(g.nodes[first:], func(n steps.Node) bool { return slices.Contains(n.Outputs, step.Tensor) })
		})
		f.Stage, f.ReferenceSource, f.Layer = cmp.Or(step.Stage, f.Stage), step.ReferenceSource, step.Layer
	}
	g.report(f)
	return nil
}
