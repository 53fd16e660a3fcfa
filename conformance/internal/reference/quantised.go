package reference

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"slices"

	"gonum.org/v1/gonum/floats"

	"github.com/torchparity/torchparity/conformance/internal/fault"
	"github.com/torchparity/torchparity/conformance/internal/judge"
	"github.com/torchparity/torchparity/conformance/internal/steps"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/arch"
)

// An error that leaps past this is more than rounding.
const gross = 0.25

// explainQuantised says where precision is lost. No threshold bounds that loss, so the file fails.
func (g *graphReview) explainQuantised(ctx context.Context) error {
	wrong := g.chosen(isWrong)
	t := plainest(wrong)
	in, err := g.measure(ctx, t)
	if err != nil {
		return err
	}
	layers := slices.Concat(in.Layers, []judge.LayerError{{Layer: suite.Output, Node: g.nodes[len(g.nodes)-1].Name, Error: judge.Number(t.relativeError())}})
	g.account.ErrorByLayer = layers

	quantised := slices.DeleteFunc(slices.Clone(g.nodes), func(n steps.Node) bool { return !n.Quantised })
	f := judge.FindingOf(fault.ReducedPrecision)
	f.Kind, f.Stage, f.Case, f.Size, f.Source = judge.KindDesignChoice, suite.Output, t.ID(), t.Result.MaxDiff, arch.Origin{Node: quantised[0].Name}
	f.Summary = fmt.Sprintf("the file is quantised, in %s, and its output is off by %s", judge.Plural(len(quantised), "node"), percent(t.relativeError()))
	f.Explanation = "Quantised weights and activations keep a few bits each. No threshold bounds what that loses, and it hides any smaller fault."
	f.Fix = "Review the file that it was made from, and judge this loss on your own task. Leave a layer that adds much of it unquantised."
	findings := []judge.Finding{f}

	place, node := in.Place()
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
		if len(findings) == 1 && !(now <= max(gross, steps.Leap*before)) {
			findings = append(findings, beyondRounding(t, layer.Layer, layer.Node,
				fmt.Sprintf("the error leaps from %s to %s in %s", percent(before), percent(now), layer.Layer)))
		}
	}
	if len(layers) > 1 && len(findings) == 1 {
		findings[0].Summary += "; the error grows most at " + layers[most].Layer
	}
	if worst := slices.MaxFunc(wrong, func(a, b *trial) int { return cmp.Compare(a.relativeError(), b.relativeError()) }); len(findings) == 1 &&
		worst.relativeError() > max(gross, steps.Leap*t.relativeError()) {
		findings = append(findings, beyondRounding(worst, suite.Output, "",
			fmt.Sprintf("the error is %s in the case %s, and %s in %s", percent(worst.relativeError()), worst.Name, percent(t.relativeError()), t.Name)))
	}
	g.account.Findings, g.account.Unproved = append(g.account.Findings, findings...), []string{f.ID}
	return nil
}

func beyondRounding(t *trial, stage, node, summary string) judge.Finding {
	f := judge.Unknown()
	f.Stage, f.Layer, f.Source, f.Case, f.Summary = stage, steps.LayerOf(stage), arch.Origin{Node: node}, t.ID(), summary
	f.Explanation = "That is more than rounding to a few bits usually adds at once. It may be a fault in the graph, or a range that is badly calibrated."
	f.Fix = "Review the file that it was made from, which tells the two apart."
	return f
}

// relativeError is the length of the output's difference, as a share of its own.
func (t *trial) relativeError() float64 {
	want := t.Expected[0].Value.Data
	share := floats.Distance(t.Answer.Tensors[suite.Output].Data, want, 2) / floats.Norm(want, 2)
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
