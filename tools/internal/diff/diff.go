// Package diff compares two sets of tensors exactly, or two fixture folders up to PyTorch's own rounding.
// It streams the data, so its memory does not grow with the files.
package diff

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"math"
	"runtime"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/dustin/go-humanize"
	"github.com/dustin/go-humanize/english"
	"golang.org/x/sync/errgroup"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/tensor"
	"github.com/torchparity/torchparity/goblock/tensorfile"
)

const (
	maxWorkers = 4 // each may hold two blocks of strided tensors

	// An error map needs both tensors in memory, so only the first few failures of moderate size get one.
	maxMaps, maxMappedElements = 8, 1 << 20
)

// Tensors compares two sets of tensors by name. Any difference in a value, a shape or a name fails.
// progress is told of the bytes read from a, by several goroutines.
func Tensors(ctx context.Context, a, b tensorfile.Tensors, progress func(bytes int64)) (*conformance.Report, error) {
	a, b = nameUnnamed(a, b), nameUnnamed(b, a)
	diffs, err := compareAll(ctx, a, b, progress)
	if err != nil {
		return nil, err
	}
	report := &conformance.Report{}
	mapped := 0
	for _, d := range diffs {
		result := caseOf(d)
		if result.Divergence != nil && d.Kind == conformance.OtherValues && mapped < maxMaps && d.A.Shape.Len() <= maxMappedElements {
			mapped++
			if result.Divergence.Map, err = errorMap(a[d.Name], b[d.Name]); err != nil {
				return nil, err
			}
		}
		report.Cases = append(report.Cases, result)
	}
	if report.Tally(); report.Failed == 0 && report.Skipped > 0 {
		report.Verdict, report.Error = conformance.VerdictError, "some tensors cannot be read, so the files may still differ"
	}
	summarise(report, diffs, "tensor")
	if note := prefixNote(a, b); note != "" {
		report.Notes = append(report.Notes, note)
	}
	return report, nil
}

// nameUnnamed lets the one tensor of an npy file stand against the one tensor of another file, whatever its name.
func nameUnnamed(tensors, other tensorfile.Tensors) tensorfile.Tensors {
	if t := tensors[tensorfile.Unnamed]; t != nil && len(tensors) == 1 && len(other) == 1 {
		return tensorfile.Tensors{other.Names()[0]: t}
	}
	return tensors
}

func compareAll(ctx context.Context, a, b tensorfile.Tensors, progress func(int64)) ([]conformance.TensorDiff, error) {
	names := namesIn(a, b)
	diffs := make([]conformance.TensorDiff, len(names))

	group, ctx := errgroup.WithContext(ctx)
	var taken atomic.Int64
	for range min(runtime.GOMAXPROCS(0), maxWorkers) {
		group.Go(func() (err error) {
			m := newMeter(progress)
			for i := int(taken.Add(1)) - 1; i < len(names) && err == nil; i = int(taken.Add(1)) - 1 {
				diffs[i], err = m.compare(ctx, names[i], a[names[i]], b[names[i]])
			}
			return err
		})
	}
	return diffs, group.Wait()
}

// namesIn returns the names that either side has.
func namesIn[M ~map[string]V, V any](a, b M) []string {
	names := slices.AppendSeq(slices.Collect(maps.Keys(a)), maps.Keys(b))
	slices.SortFunc(names, tensorfile.CompareNames)
	return slices.Compact(names)
}

// caseOf states a tensor's outcome as a case, which is what JUnit and the HTML page list.
func caseOf(d conformance.TensorDiff) conformance.CaseResult {
	result := conformance.CaseResult{
		Name: d.Name, DType: cmp.Or(d.A, d.B).DType, Status: d.Status, MaxDiff: maxDiff(d), Message: explain(d),
	}
	if d.Status == conformance.Failed && d.Index != nil {
		result.Divergence = divergenceOf(d, d.Name, 0)
	}
	return result
}

func maxDiff(d conformance.TensorDiff) conformance.Number {
	if d.NaNMismatches > 0 {
		return conformance.Number(math.NaN())
	}
	return conformance.Number(d.MaxAbs)
}

// explain says what the figures alone do not.
func explain(d conformance.TensorDiff) string {
	switch {
	case d.Status == conformance.Passed:
		return ""
	case d.A == nil || d.B == nil:
		return string(d.Kind)
	case d.NaNMismatches > 0:
		return fmt.Sprintf("NaN on one side only, in %d of %d elements", d.NaNMismatches, d.A.Shape.Len())
	}
	return d.Message
}

// divergenceOf takes A as what is wanted.
func divergenceOf(d conformance.TensorDiff, stage string, threshold float64) *conformance.Divergence {
	return &conformance.Divergence{
		Stage: stage, MaxDiff: maxDiff(d), Threshold: conformance.Number(threshold),
		Index: d.Index, Want: conformance.Number(d.A.Value), Got: conformance.Number(d.B.Value),
	}
}

// errorMap pools the differences as a failing case's are, by judging b as the answer to a.
func errorMap(a, b *tensorfile.Tensor) (*conformance.ErrorMap, error) {
	want, errA := tensorfile.Values[float64](a)
	got, errB := tensorfile.Values[float64](b)
	if err := cmp.Or(errA, errB); err != nil {
		return nil, err
	}
	for i, value := range want.Data {
		if value == got.Data[i] || math.IsNaN(value) && math.IsNaN(got.Data[i]) { // infinities and NaNs that agree
			want.Data[i], got.Data[i] = 0, 0
		}
	}
	c := &suite.Case{Config: suite.Config{BatchFirst: true}, Expected: []suite.Expected{{Name: suite.Output, Value: want}}}
	result := conformance.Compare(c, conformance.Answer{Tensors: map[string]tensor.Tensor[float64]{suite.Output: got}})
	if result.Divergence == nil { // integers that differ beyond a float64's digits
		return nil, nil
	}
	return result.Divergence.Map, nil
}

// summarise lists the tensors that are not identical, and puts a tallied report into words.
func summarise(report *conformance.Report, diffs []conformance.TensorDiff, unit string) {
	for _, status := range []conformance.Status{conformance.Failed, conformance.Skipped, conformance.Passed} {
		for _, d := range diffs {
			if d.Status == status && d.Kind != conformance.Identical {
				report.Tensors = append(report.Tensors, d)
			}
		}
	}
	some := func(kind conformance.Difference) bool {
		return slices.ContainsFunc(diffs, func(d conformance.TensorDiff) bool { return d.Kind == kind })
	}
	compared := english.Plural(report.Passed+report.Failed, unit, "")
	switch {
	case report.Failed > 0:
		report.Summary = fmt.Sprintf("A and B differ in %s of %s.", humanize.Comma(int64(report.Failed)), compared)
	case report.Passed == 0:
		report.Summary = "Nothing was compared."
	case some(conformance.Rounding):
		report.Summary = fmt.Sprintf("A and B differ only by rounding in %s.", compared)
	case some(conformance.EqualValues):
		report.Summary = fmt.Sprintf("A and B hold equal values in %s, though not the same bits.", compared)
	default:
		report.Summary = fmt.Sprintf("A and B are identical in %s.", compared)
	}
	if report.Skipped > 0 {
		report.Summary += fmt.Sprintf(" %s could not be compared.", english.Plural(report.Skipped, unit, ""))
	}
}

// prefixNote spots sides that share no name only because one is wrapped, as in "module." or "state_dict.".
func prefixNote(a, b tensorfile.Tensors) string {
	for name := range a {
		if b[name] != nil {
			return ""
		}
	}
	for _, side := range []struct {
		label          string
		wrapped, plain tensorfile.Tensors
	}{{"A", a, b}, {"B", b, a}} {
		if prefix := commonestPrefix(side.wrapped, side.plain); prefix != "" {
			return fmt.Sprintf("%s has the other side's names under %q: add --prefix-%s %s to compare them.",
				side.label, prefix, strings.ToLower(side.label), prefix)
		}
	}
	return ""
}

// commonestPrefix returns the prefix whose removal turns most of wrapped's names into plain's.
func commonestPrefix(wrapped, plain tensorfile.Tensors) (best string) {
	counts := map[string]int{}
	for _, name := range wrapped.Names() {
		for i := range len(name) {
			if name[i] == '.' && plain[name[i+1:]] != nil {
				if counts[name[:i]]++; counts[name[:i]] > counts[best] {
					best = name[:i]
				}
			}
		}
	}
	return best
}
