package conformance

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"slices"

	"gonum.org/v1/gonum/floats"

	"github.com/torchparity/torchparity/conformance/internal/fault"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/arch"
)

// LayerError is how far a quantised graph is from the reference after one layer.
type LayerError struct {
	// Layer is the reference's path for it. Node is the one whose result is nearest to that layer's.
	Layer string `json:"layer"`
	Node  string `json:"node"`
	// Error is the length of the difference, as a share of the length of the reference's result.
	Error Number `json:"error"`
}

// Rounding adds up little by little. An error that grows by leap times at once, and past gross, is something else too.
const leap, gross = 3, 0.25

// unrelated is an error at which two tensors have little in common.
const unrelated = 0.7

// explainQuantised says where precision is lost. No threshold bounds that loss, so the file fails.
func (g *graphReview) explainQuantised(ctx context.Context) ([]Finding, error) {
	wrong := slices.DeleteFunc(g.failing(), func(t *trial) bool { return t.result.Message != "" })
	t := plainest(wrong)
	in, err := g.measure(ctx, t)
	if err != nil {
		return nil, err
	}
	layers := slices.Concat(in.layers, []LayerError{{suite.Output, g.nodes[len(g.nodes)-1].Name, Number(t.relativeError())}})
	g.report.ErrorByLayer = layers

	quantised := slices.DeleteFunc(slices.Clone(g.nodes), func(n Node) bool { return !n.Quantised })
	f := findingOf(fault.ReducedPrecision)
	f.Kind, f.Stage, f.Case, f.Size, f.Source = KindDesignChoice, suite.Output, t.ID(), t.result.MaxDiff, arch.Origin{Node: quantised[0].Name}
	f.Summary = fmt.Sprintf("the file is quantised, in %s, and its output is off by %s", plural(len(quantised), "node"), percent(t.relativeError()))
	f.Explanation = "Quantised weights and activations keep a few bits each. No threshold bounds what that loses, and it hides any smaller fault."
	f.Fix = "Review the file that it was made from, and judge this loss on your own task. Leave a layer that adds much of it unquantised."
	findings := []Finding{f}

	place, node := in.place()
	if node >= 0 {
		findings[0].Stage, findings[0].ReferenceSource = place.Stage, place.ReferenceSource
	}
	most, added := 0, 0.0
	for i, layer := range layers {
		before := 0.0
		if i > 0 {
			before = float64(layers[i-1].Error)
		}
		now := float64(layer.Error)
		if now-before > added {
			most, added = i, now-before
		}
		if len(findings) == 1 && !(now <= max(gross, leap*before)) {
			findings = append(findings, beyondRounding(t, layer.Layer, layer.Node,
				fmt.Sprintf("the error leaps from %s to %s in %s", percent(before), percent(now), layer.Layer)))
		}
	}
	if len(layers) > 1 && len(findings) == 1 {
		findings[0].Summary += "; the error grows most at " + layers[most].Layer
	}
	if worst := slices.MaxFunc(wrong, func(a, b *trial) int { return cmp.Compare(a.relativeError(), b.relativeError()) }); len(findings) == 1 &&
		worst.relativeError() > max(gross, leap*t.relativeError()) {
		findings = append(findings, beyondRounding(worst, suite.Output, "",
			fmt.Sprintf("the error is %s in the case %s, and %s in %s", percent(worst.relativeError()), worst.Name, percent(t.relativeError()), t.Name)))
	}
	return findings, nil
}

func beyondRounding(t *trial, stage, node, summary string) Finding {
	f := unknown()
	f.Stage, f.Layer, f.Source, f.Case, f.Summary = stage, layerPath.FindString(stage), arch.Origin{Node: node}, t.ID(), summary
	f.Explanation = "That is more than rounding to a few bits usually adds at once. It may be a fault in the graph, or a range that is badly calibrated."
	f.Fix = "Review the file that it was made from, which tells the two apart."
	return f
}

// errorByLayer finds, for each layer in turn, the node whose result is nearest to that layer's.
func (in *inside) errorByLayer(ofOutput float64) (layers []LayerError) {
	index, from := -1, 0
	for _, step := range in.steps {
		if step.Ends == "" {
			continue
		}
		index++
		nearest, least := -1, math.Inf(1)
		for i := from; i < len(in.nodes); i++ {
			for _, name := range in.nodes[i].Outputs {
				if distances := in.measured[name].Distances; len(distances) > index && distances[index] < least {
					nearest, least = i, distances[index]
				}
			}
		}
		// Where no node is near though the output is, the graph has that layer's result in another layout or not at all.
		if nearest >= 0 && (least < unrelated || ofOutput >= unrelated) {
			layers, from = append(layers, LayerError{step.Ends, in.nodes[nearest].Name, Number(least)}), nearest+1
		}
	}
	return layers
}

// relativeError is the length of the output's difference, as a share of its own.
func (t *trial) relativeError() float64 {
	want := t.Expected[0].Value.Data
	share := floats.Distance(t.answer.Tensors[suite.Output].Data, want, 2) / floats.Norm(want, 2)
	if math.IsNaN(share) {
		return math.Inf(1)
	}
	return share
}

func percent(share float64) string {
	if share >= 0.1 {
		return fmt.Sprintf("%.0f%%", 100*share)
	}
	return fmt.Sprintf("%.2g%%", 100*share)
}
