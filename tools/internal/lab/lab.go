// Package lab runs the block experiments. They are composed from goblock's public layers and operations,
// so the production block has no switches for them.
package lab

import (
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/conformance/suite"
)

// Range sums up one figure over the seeds.
type Range struct {
	Median float64 `json:"median"`
	Min    float64 `json:"min"`
	Max    float64 `json:"max"`
}

// rangeOf is all NaN if any value is, since a run that diverged must not be hidden by the others.
func rangeOf(values []float64) Range {
	sorted := slices.Sorted(slices.Values(values)) // NaN comes first
	if first := sorted[0]; math.IsNaN(first) {
		return Range{first, first, first}
	}
	last := len(sorted) - 1
	return Range{(sorted[last/2] + sorted[(last+1)/2]) / 2, sorted[0], sorted[last]}
}

// across returns the range at each index of curves that are equally long.
func across(curves [][]float64) []Range {
	ranges, column := make([]Range, len(curves[0])), make([]float64, len(curves))
	for i := range ranges {
		for j, curve := range curves {
			column[j] = curve[i]
		}
		ranges[i] = rangeOf(column)
	}
	return ranges
}

// size is a whole-number key of --set, with where it goes and its bounds.
type size struct {
	key       string
	value     *int
	low, high int
}

// readSettings fills in the sizes that text gives. Any key but theirs and the others named is an error.
func readSettings(text string, sizes []size, others ...string) (suite.Settings, error) {
	keys := slices.Clone(others)
	for _, s := range sizes {
		keys = append(keys, s.key)
	}
	for pair := range strings.SplitSeq(text, ",") {
		key, _, _ := strings.Cut(pair, "=")
		if key = strings.TrimSpace(key); key != "" && !slices.Contains(keys, key) {
			return suite.Settings{}, fmt.Errorf("--set: this experiment has no key %q; its keys are %s", key, strings.Join(keys, ", "))
		}
	}
	settings, err := suite.ParseSettings(text, keys...)
	if err != nil {
		return settings, err
	}
	for _, s := range sizes {
		if *s.value, err = settings.Int(s.key, *s.value); err != nil {
			return settings, err
		}
		if *s.value < s.low || *s.value > s.high {
			return settings, fmt.Errorf("--set: %s is %d, and must be from %d to %d", s.key, *s.value, s.low, s.high)
		}
	}
	return settings, nil
}
