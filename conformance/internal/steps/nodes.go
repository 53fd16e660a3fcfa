package steps

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"

	"gonum.org/v1/gonum/floats"

	"github.com/torchparity/torchparity/conformance/internal/judge"
	"github.com/torchparity/torchparity/conformance/internal/tolerance"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/arch"
)

// This file finds the first wrong node by value. A step of the reference is right if some node has its values, and so
// is all that it was computed from. Likewise for the nodes. What comes first of the rest marks the fault on each side.

// Inside is what a graph's nodes computed in one case, beside the reference's steps.
type Inside struct {
	steps    []suite.Step
	nodes    []Node
	measured map[string]Measured
	// matches gives the nodes that have each step's values.
	matches [][]int
	// Layers has the error after each layer.
	Layers []judge.LayerError
}

// InNodes matches a graph's nodes with a case's steps, within margin times each step's own error. ofOutput is the
// relative error of the graph's output.
func InNodes(c *suite.Case, nodes []Node, measured map[string]Measured, margin, ofOutput float64) *Inside {
	in := &Inside{steps: c.Module.Steps, nodes: nodes, measured: measured}
	for _, step := range in.steps {
		var matches []int
		for i := range in.nodes {
			if in.distance(step, i) <= margin*step.OwnError {
				matches = append(matches, i)
			}
		}
		in.matches = append(in.matches, matches)
	}
	in.Layers = in.errorByLayer(ofOutput)
	in.distrust(margin, tolerance.Of(c.Config.DType).Roundoff)
	return in
}

// distrust takes their matches from the steps that come of one that is plainly wrong. A norm's sorted values say
// little, so in half precision they can look right after a gross fault.
func (in *Inside) distrust(margin, roundoff float64) {
	type kind struct {
		module string
		source arch.Origin
		repeat int // one line may compute several steps
	}
	kinds, repeats, shown := make([]kind, len(in.steps)), map[kind]int{}, map[kind]bool{}
	for i, step := range in.steps {
		own := kind{module: step.Module, source: step.Source}
		kinds[i] = kind{anyLayer(step.Module), step.Source, repeats[own]}
		repeats[own]++
	}
	// The layer in which the error grows by the most times is wrong, whatever those before it are.
	leaps, most := "", float64(Leap)
	for i, layer := range in.Layers {
		before := 4 * roundoff
		if i > 0 {
			before = max(before, float64(in.Layers[i-1].Error))
		}
		if times := float64(layer.Error) / before; times > most {
			leaps, most = layer.Layer, times
		}
	}

	wrong := make([]bool, len(in.steps))
	for i, step := range in.steps {
		// A step that the graph showed in an earlier layer has not been fused away.
		isMissed := shown[kinds[i]] && len(in.matches[i]) == 0
		for node := 0; isMissed && node < len(in.nodes); node++ {
			isMissed = in.distance(step, node) > 2*margin*step.OwnError
		}
		wrong[i] = isMissed || step.Ends != "" && step.Ends == leaps || slices.ContainsFunc(step.From, func(from int) bool { return wrong[from] })
		if wrong[i] {
			in.matches[i] = nil
		}
		shown[kinds[i]] = shown[kinds[i]] || len(in.matches[i]) > 0
	}
}

// distance returns the largest difference between a step's sorted values and a node's. It is infinite for another size.
func (in *Inside) distance(step suite.Step, node int) float64 {
	least := math.Inf(1)
	for _, name := range in.nodes[node].Outputs {
		if m := in.measured[name]; m.Size == step.Count && len(m.Ranked) == len(step.Values) && !floats.HasNaN(m.Ranked) {
			least = min(least, floats.Distance(m.Ranked, step.Values, math.Inf(1)))
		}
	}
	return least
}

// StepOf returns the first step whose values a node has.
func (in *Inside) StepOf(node int) (suite.Step, bool) {
	if step := slices.IndexFunc(in.matches, func(matches []int) bool { return slices.Contains(matches, node) }); step >= 0 {
		return in.steps[step], true
	}
	return suite.Step{}, false
}

// Place returns where the fault is, and the index of the first node in doubt or else -1.
func (in *Inside) Place() (place Place, node int) {
	if len(in.steps) == 0 {
		return place, -1
	}
	right := make([]bool, len(in.steps))
	for i, matches := range in.matches {
		right[i] = len(matches) > 0
	}
	withAncestors(in.steps, right)
	frontier := slices.Index(right, false)
	node, moved := in.firstInDoubt()
	if node >= 0 {
		place.Source = arch.Origin{Node: in.nodes[node].Name}
	}
	if frontier < 0 || node < 0 {
		place.Stage, place.Summary = suite.Output, "every step is right, and the output is laid out or finished in another way"
		if frontier >= 0 {
			place.Stage, place.ReferenceSource = in.steps[frontier].Module, in.steps[frontier].Source
			place.Summary, place.Layer = "every node is right, and none computes "+place.Stage, LayerOf(place.Stage)
		}
		return place, node
	}

	// One node may do several steps, as a fused attention does. All of those are then in doubt.
	doubted, layer := make([]bool, len(in.steps)), LayerOf(in.steps[frontier].Module)
	last, least, near := frontier, math.Inf(1), nearMiss
	if strings.Contains(in.nodes[node].Operator, "Attention") {
		near = 1 // it is known to, however far off its result is
	}
	for i := frontier; i < len(in.steps) && LayerOf(in.steps[i].Module) == layer; i++ {
		if distance := in.distance(in.steps[i], node); !right[i] && distance < min(least, near*tolerance.Largest(in.steps[i].Values)) {
			last, least = i, distance
		}
	}
	doubted[frontier], doubted[last] = true, true
	withAncestors(in.steps, doubted)
	for i, step := range in.steps {
		if doubted[i] && !right[i] && !slices.Contains(place.Suspects, step.Module) {
			place.Suspects = append(place.Suspects, step.Module)
		}
	}
	place.Stage, place.ReferenceSource = cmp.Or(commonModule(place.Suspects), place.Suspects[0]), in.steps[frontier].Source
	place.Layer = LayerOf(place.Stage)
	place.Summary = fmt.Sprintf("the difference starts in %s: the first node whose values the reference lacks is %s", place.Stage, in.nodes[node])
	if end := in.counterpart(in.steps[last], node); end != node {
		place.Summary = fmt.Sprintf("the difference starts in %s: the nodes from %s to %s are given right values, and make wrong ones", place.Stage, in.nodes[node], in.nodes[end])
	}
	if moved >= 0 {
		place.Summary += fmt.Sprintf(", unless values are put in a wrong order from %s on", in.nodes[moved])
	}
	return place, node
}

// counterpart returns the node that is meant to have a step's values, of the few that follow from a first one.
func (in *Inside) counterpart(step suite.Step, first int) int {
	const few = 10 // a norm or an activation, written out
	made, best := slices.Clone(in.nodes[first].Outputs), first
	for i, followers := first+1, 0; i < len(in.nodes) && followers < few; i++ {
		if slices.ContainsFunc(in.nodes[i].Inputs, func(name string) bool { return slices.Contains(made, name) }) {
			made, followers = append(made, in.nodes[i].Outputs...), followers+1
			if in.distance(step, i) < in.distance(step, best) && in.distance(step, i) < 10*nearMiss*tolerance.Largest(step.Values) && !in.nodes[i].Moves {
				best = i
			}
		}
	}
	return best
}

// firstInDoubt returns the first node that computes something from right values, and that no right value comes from.
// Sorted values do not show a wrong order, so it also returns the first node that rearranges what that one is given.
func (in *Inside) firstInDoubt() (node, moved int) {
	makers := map[string]int{}
	for i, n := range in.nodes {
		for _, name := range n.Outputs {
			makers[name] = i
		}
	}
	parents := func(i int) (found []int) {
		for _, name := range in.nodes[i].Inputs {
			if maker, made := makers[name]; made && maker < i && in.isFloat(maker) {
				found = append(found, maker)
			}
		}
		return found
	}
	cleared, followsMatch := make([]bool, len(in.nodes)), make([]bool, len(in.nodes))
	for _, matching := range slices.Concat(in.matches...) {
		if !in.nodes[matching].Moves {
			cleared[matching], followsMatch[matching] = true, true
		}
	}
	hasMatches := slices.Contains(cleared, true)
	for i := range slices.Backward(in.nodes) {
		for _, parent := range parents(i) {
			cleared[parent] = cleared[parent] || cleared[i]
		}
	}
	for i, n := range in.nodes {
		followsMatch[i] = followsMatch[i] || slices.ContainsFunc(parents(i), func(parent int) bool { return followsMatch[parent] })
		// With nothing right before it, as in a lookup, only a node of some step's size is more than a mask or a table.
		isStep := slices.ContainsFunc(n.Outputs, func(name string) bool { return len(in.measured[name].Ranked) > 0 })
		if cleared[i] || n.Moves || !in.isFloat(i) || !followsMatch[i] && !isStep || hasMatches && !followsMatch[i] && len(parents(i)) > 0 {
			continue
		}
		moved = -1
		for queue := parents(i); len(queue) > 0; queue = queue[1:] {
			if at := queue[0]; in.nodes[at].Moves && !cleared[at] {
				if queue = append(queue, parents(at)...); in.nodes[at].Rearranges && (moved < 0 || at < moved) {
					moved = at
				}
			}
		}
		return i, moved
	}
	return -1, -1
}

func (in *Inside) isFloat(node int) bool {
	return slices.ContainsFunc(in.nodes[node].Outputs, func(name string) bool { _, is := in.measured[name]; return is })
}
