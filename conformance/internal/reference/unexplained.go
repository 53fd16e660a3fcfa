package reference

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"slices"
	"strings"

	"gonum.org/v1/gonum/floats"

	"github.com/torchparity/torchparity/conformance/internal/fault"
	"github.com/torchparity/torchparity/conformance/internal/judge"
	"github.com/torchparity/torchparity/conformance/internal/list"
	"github.com/torchparity/torchparity/conformance/internal/steps"
	"github.com/torchparity/torchparity/conformance/internal/tolerance"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/arch"
	"github.com/torchparity/torchparity/goblock/tensor"
)

// unexplained says what is known of the failing cases that no edit reproduces.
func (a *against) unexplained(ctx context.Context, wrong []*trial, left Cause, said *Explanation, place steps.Place, followsEdits bool) judge.Finding {
	t := wrong[max(0, slices.IndexFunc(wrong, func(t *trial) bool { return t.ID() == left.Case }))]
	f := judge.Unknown()
	f.Case, f.Size, f.Layer = t.ID(), t.Result.MaxDiff, cmp.Or(left.Layer, place.Layer)
	f.Stage = cmp.Or(left.Stage, place.Stage, suite.Output)
	f.Source, f.ReferenceSource = cmp.Or(left.Source, place.Source), cmp.Or(left.ReferenceSource, place.ReferenceSource)
	f.Explanation = "No edit of the reference reproduces " + judge.Plural(len(wrong), "failing case") + ", so no name is guessed."
	if a.Against.Explainer == nil {
		f.Explanation = "Recorded cases cannot be edited, so no name is guessed. A review against the reference itself tries edits of it."
	}
	var clauses []string
	switch {
	case left.Source != arch.Origin{}:
		clauses, f.Fix = []string{"the two first differ at these lines"}, "Compare the two lines, and what they are given."
	case f.Stage != suite.Output:
		clauses, f.Fix = []string{cmp.Or(place.Summary, "the difference starts in "+f.Stage)}, "Compare the steps of "+f.Stage+" on the case "+f.Case+"."
	default:
		clauses = []string{"the output differs"}
		f.Fix = "Answer the case " + f.Case + " with other tensors too, under any names, and the review will name the first that differs."
	}
	if !said.Got.Absent() {
		want := suite.Expected{Value: said.Want, OwnError: 1e-8 * tolerance.Largest(said.Want.Data)}
		clauses = append(clauses, relations("your values there", said.Got, want, t.Module.Sizes)...)
	}
	want, stage := t.focus()
	if want.IsFurtherOutput() {
		clauses = append(clauses, "the main output is right, and "+want.Name+" is not")
	}
	if !followsEdits {
		want.OwnError *= float64(stage.Threshold) / want.Limit()
		clauses = append(clauses, relations("the outputs", t.Answer.Tensors[want.Name], want, t.Module.Sizes)...)
	}
	if only := a.onlyWith(wrong); only != "" {
		clauses = append(clauses, only)
	}
	f.Summary, f.Setting = strings.Join(clauses, "; "), a.causalSetting(wrong)

	half := a.halfLike(wrong)
	switch {
	case left.ID == fault.ReducedPrecision.ID || half != "" && a.Module == nil && a.isNoise(t):
		family := judge.FindingOf(fault.ReducedPrecision)
		f.ID, f.Kind, f.Explanation, f.Fix = family.ID, family.Kind, family.Explanation, family.Fix
		f.Summary = "the class is right in float64, and " + left.What + " at this line in " + t.Config.DType
		if left.What == "" {
			f.Summary, f.Setting = "the error is noise of the size of "+half+"'s rounding", "dtype="+half
		}
	case half != "" && a.isOnlyRounded(ctx, wrong):
		f.ID, f.Kind = fault.ReducedPrecision.ID, judge.KindDesignChoice
		f.Summary = "the error is noise of the size of " + half + "'s rounding"
		f.Explanation = "No edit reproduces it, and it becomes another when the weights move a little. Over a whole model, such noise can hide a fault."
		f.Fix = "Answer with each layer's result too, under any names. Rounding can then be told from a fault, and allowed."
		a.account.Unproved = append(a.account.Unproved, f.ID)
	case a.takesWeights() && place.Layer == "" && a.ignoresWeights(ctx, t):
		f.Summary += "; the block gives one answer to two sets of weights, so it loads its own, and those must be the reference's"
	}
	return f
}

// isOnlyRounded reports whether the plainest trial is wrong as noise is, and no ordinary one is far more so.
func (a *against) isOnlyRounded(ctx context.Context, wrong []*trial) bool {
	first := a.trials[0]
	isLouder := func(t *trial) bool {
		return len(t.Module.Traits) <= 1 && !t.Module.Has(suite.SharpScores) && t.relativeError() > 10*first.relativeError()
	}
	return slices.Contains(wrong, first) && !slices.ContainsFunc(wrong, isLouder) && a.changesLikeNoise(ctx, first)
}

// onlyWith says what the failing cases have in common, if the plainest passes.
func (a *against) onlyWith(wrong []*trial) string {
	names := list.Map(wrong, func(t *trial) string { return t.Name })
	slices.Sort(names)
	if names = slices.Compact(names); !isRight(a.trials[0]) || len(names) > 4 {
		return ""
	}
	return "only these cases show it: " + strings.Join(names, ", ")
}

// halfLike returns the half precision whose rounding has the size of the error in the plainest float32 case.
func (a *against) halfLike(wrong []*trial) string {
	for _, t := range a.trials {
		if slices.Contains(wrong, t) && t.Config.DType == suite.Float32 {
			return tolerance.HalfLike(float64(t.Result.MaxDiff), t.Expected[0].OwnError)
		}
	}
	return ""
}

// isNoise reports whether every output is a half-precision number, which no fault in float32 brings about.
func (a *against) isNoise(t *trial) bool {
	output := t.Answer.Tensors[suite.Output].Data
	short := 0
	for _, value := range output {
		if math.Float32bits(float32(value))&(1<<13-1) == 0 {
			short++
		}
	}
	return 2*short > len(output)
}

// relativeError is the length of the output's difference, as a share of its own.
func (t *trial) relativeError() float64 {
	want, got := t.Expected[0].Value.Data, t.Answer.Tensors[suite.Output].Data
	if len(got) == len(want) {
		if share := floats.Distance(got, want, 2) / floats.Norm(want, 2); !math.IsNaN(share) {
			return share
		}
	}
	return math.Inf(1)
}

func percent(share float64) string {
	if share >= 0.1 {
		return fmt.Sprintf("%.0f%%", 100*share)
	}
	return fmt.Sprintf("%.2g%%", 100*share)
}

// relations says how wrong values are related to the right ones, in clauses about a plural subject.
func relations(subject string, got tensor.Tensor[float64], want suite.Expected, sizes suite.Sizes) []string {
	if !got.Shape.Equal(want.Value.Shape) {
		return nil
	}
	if slices.ContainsFunc(got.Data, isNotFinite) {
		return []string{subject + " hold NaN or infinity"}
	}
	fits := func(a, b []float64, scale, shift float64) bool {
		for i, value := range b {
			if math.Abs(a[i]-scale*value-shift) > want.Limit()*max(1, math.Abs(scale)) {
				return false
			}
		}
		return true
	}
	var product, square, shift float64
	for i, value := range want.Value.Data {
		product, square, shift = product+value*got.Data[i], square+value*value, shift+(got.Data[i]-value)/float64(len(got.Data))
	}
	sorted := func(values []float64) []float64 { return slices.Sorted(slices.Values(values)) }
	switch {
	case fits(got.Data, want.Value.Data, 1, 0):
		return nil
	case square > 0 && fits(got.Data, want.Value.Data, product/square, 0):
		return []string{fmt.Sprintf("%s are %.6g times the reference's", subject, product/square)}
	case fits(got.Data, want.Value.Data, 1, shift):
		return []string{fmt.Sprintf("%s are the reference's %+.6g", subject, shift)}
	case len(got.Data) < 1<<22 && fits(sorted(got.Data), sorted(want.Value.Data), 1, 0):
		return []string{subject + " are the reference's in another order"}
	}
	return confinements(subject, got, want, sizes)
}

// confinements names each axis along which only some of the values are wrong.
func confinements(subject string, got tensor.Tensor[float64], want suite.Expected, sizes suite.Sizes) (clauses []string) {
	stride, names := len(got.Data), axisNames(got.Shape, sizes)
	for axis, size := range got.Shape {
		stride /= size
		isWrong := make([]bool, size)
		for i, value := range got.Data {
			isWrong[i/stride%size] = isWrong[i/stride%size] || math.Abs(value-want.Value.Data[i]) > want.Limit()
		}
		var wrong []int
		for index := range size {
			if isWrong[index] {
				wrong = append(wrong, index)
			}
		}
		switch first, count := slices.Index(isWrong, true), len(wrong); {
		case count == 0 || count == size || names[axis] == "":
		case count == 1:
			clauses = append(clauses, fmt.Sprintf("%s differ only at %s %d", subject, names[axis], first))
		case first+count == size:
			clauses = append(clauses, fmt.Sprintf("%s differ only from %s %d", subject, names[axis], first))
		case wrong[count-1] == first+count-1:
			clauses = append(clauses, fmt.Sprintf("%s differ only at %ss %d to %d", subject, names[axis], first, wrong[count-1]))
		}
	}
	return clauses
}

// axisNames goes by sizes, which the cases keep apart.
func axisNames(shape tensor.Shape, sizes suite.Sizes) []string {
	names := make([]string, len(shape))
	for axis, size := range shape {
		switch {
		case size == sizes.Length && slices.Contains(names, "position"):
			names[axis] = "key"
		case size == sizes.Length:
			names[axis] = "position"
		case axis == len(shape)-1:
			names[axis] = "feature"
		case size == sizes.Heads:
			names[axis] = "head"
		case size == sizes.Batch:
			names[axis] = "example"
		}
	}
	return names
}
