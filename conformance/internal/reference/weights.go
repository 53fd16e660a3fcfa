package reference

import (
	"context"
	"maps"
	"slices"
	"sort"
	"strings"

	"github.com/torchparity/torchparity/conformance/internal/judge"
	"github.com/torchparity/torchparity/conformance/internal/ledger"
	"github.com/torchparity/torchparity/conformance/internal/steps"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/tensor"
	"github.com/torchparity/torchparity/goblock/tensorfile"
)

// This file learns about a program that gives only its output, by sending it a case again with some weights at zero.

func (a *against) takesWeights() bool {
	return a.Module == nil && !a.OwnWeights && a.Exported == nil && a.placeOf == nil
}

// zeroed returns the answer to a case without the weights that are chosen, and their names.
func (a *against) zeroed(ctx context.Context, c *suite.Case, chosen func(name string, shape tensor.Shape) bool) (answer judge.Answer, names []string) {
	other := *c
	other.Weights = maps.Clone(c.Weights)
	for name, weight := range c.Weights {
		if weight.DType.IsFloat() && chosen(name, weight.Shape) {
			other.Weights[name], names = tensorfile.From(tensor.New[float32](weight.Shape...)).As(weight.DType), append(names, name)
		}
	}
	entries, err := a.Ask(ctx, []*suite.Case{&other})
	if err != nil {
		return judge.Answer{Err: err}, names
	}
	return entries[0].Answer, names
}

func (a *against) ignoresWeights(ctx context.Context, t *trial) bool {
	answer, _ := a.zeroed(ctx, t.Case, func(_ string, shape tensor.Shape) bool { return shape.Len() <= 1<<16 })
	again := a.judged(&ledger.Entry{Case: t.Case, Answer: answer})
	return slices.Equal(again.Answer.Tensors[suite.Output].Data, t.Answer.Tensors[suite.Output].Data)
}

// findLayer looks for the one layer whose matrices the difference needs.
func (a *against) findLayer(ctx context.Context, t *trial, layers []string) steps.Place {
	agreesWithout := func(silent []string) bool {
		answer, names := a.zeroed(ctx, t.Case, func(name string, shape tensor.Shape) bool {
			return len(shape) > 1 && slices.ContainsFunc(silent, func(layer string) bool { return strings.HasPrefix(name, layer+".") })
		})
		outputs, err := a.Against.Explainer.Zeroed(ctx, t.Case, names)
		return err == nil && a.judgeBy(outputs, t.Case, answer).Status == judge.Passed
	}
	if len(layers) < 2 {
		return steps.Place{}
	}
	last := sort.Search(len(layers), func(i int) bool { return agreesWithout(layers[:i+1]) })
	if last == len(layers) || last > 0 && !agreesWithout(layers[last:last+1]) {
		return steps.Place{}
	}
	layer := layers[last]
	return steps.Place{Stage: layer, Layer: layer, Suspects: []string{layer}, Summary: "the difference goes when the matrices of " + layer + " are zero on both sides"}
}
