package reference

import (
	"context"
	"maps"
	"slices"
	"sort"
	"strings"

	"gonum.org/v1/gonum/floats"
	"gonum.org/v1/gonum/stat"

	"github.com/torchparity/torchparity/conformance/internal/judge"
	"github.com/torchparity/torchparity/conformance/internal/ledger"
	"github.com/torchparity/torchparity/conformance/internal/list"
	"github.com/torchparity/torchparity/conformance/internal/steps"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/tensor"
	"github.com/torchparity/torchparity/goblock/tensorfile"
)

// This file learns about a program that gives only its output, by sending it a case again with other weights.

func (a *against) takesWeights() bool {
	return a.Module == nil && !a.OwnWeights && a.Exported == nil
}

// scaled returns the answer to a case with the weights that are chosen multiplied by a factor, and their names.
func (a *against) scaled(ctx context.Context, c *suite.Case, factor float32, chosen func(name string, shape tensor.Shape) bool) (answer judge.Answer, names []string) {
	other := *c
	other.Weights = maps.Clone(c.Weights)
	for name, weight := range c.Weights {
		if !weight.DType.IsFloat() || !chosen(name, weight.Shape) {
			continue
		}
		values, err := tensorfile.Values[float32](weight)
		if err != nil {
			return judge.Answer{Err: err}, names
		}
		values.Data = list.Map(values.Data, func(value float32) float32 { return value * factor })
		other.Weights[name], names = tensorfile.From(values).As(weight.DType), append(names, name)
	}
	entries, err := a.Ask(ctx, []*suite.Case{&other})
	if err != nil {
		return judge.Answer{Err: err}, names
	}
	return entries[0].Answer, names
}

func (a *against) ignoresWeights(ctx context.Context, t *trial) bool {
	answer, _ := a.scaled(ctx, t.Case, 0, func(_ string, shape tensor.Shape) bool { return shape.Len() <= 1<<16 })
	again := a.judged(&ledger.Entry{Case: t.Case, Answer: answer})
	return slices.Equal(again.Answer.Tensors[suite.Output].Data, t.Answer.Tensors[suite.Output].Data)
}

// changesLikeNoise reports whether a trial's error becomes quite another when the weights move by a few roundings of
// half precision. That of a fault hardly changes.
func (a *against) changesLikeNoise(ctx context.Context, t *trial) bool {
	const factor, alike = 1.013, 0.5
	if !a.takesWeights() || a.Against.Explainer == nil {
		return false
	}
	answer, names := a.scaled(ctx, t.Case, factor, func(string, tensor.Shape) bool { return true })
	moved, err := a.Against.Explainer.Scaled(ctx, t.Case, names, factor)
	want, got := moved.Truth[suite.Output].Data, answer.Tensors[suite.Output].Data
	before := floats.SubTo(make([]float64, len(t.Expected[0].Value.Data)), t.Answer.Tensors[suite.Output].Data, t.Expected[0].Value.Data)
	if err != nil || len(want) != len(before) || len(got) != len(before) || t.Module.Padded != nil {
		return false
	}
	after := floats.SubTo(make([]float64, len(got)), got, want)
	return stat.Correlation(before, after, nil) < alike && floats.Norm(after, 2) < 4*floats.Norm(before, 2)
}

// findLayer looks for the one layer whose matrices the difference needs.
func (a *against) findLayer(ctx context.Context, t *trial, layers []string) steps.Place {
	agreesWithout := func(silent []string) bool {
		answer, names := a.scaled(ctx, t.Case, 0, func(name string, shape tensor.Shape) bool {
			return len(shape) > 1 && slices.ContainsFunc(silent, func(layer string) bool { return strings.HasPrefix(name, layer+".") })
		})
		outputs, err := a.Against.Explainer.Scaled(ctx, t.Case, names, 0)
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
