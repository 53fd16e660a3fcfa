package drift

import (
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/tensorfile"
)

// Ordinary is the pattern that selects every case outside the groups where PyTorch is known to disagree
// with itself.
const Ordinary = "ordinary"

// BuiltinCases returns the cases of PyTorch's known disagreements with itself, and those of the embedded
// suite, which is passed in. Recorded cases that meet a known disagreement move to its group.
//
// Patterns are as for Select. With none, the suite is thinned to a selection that runs in seconds.
func BuiltinCases(recorded []*suite.Case, patterns ...string) ([]*suite.Case, error) {
	var cases, usual []*suite.Case
	for _, original := range recorded {
		c := *original
		var err error
		if c.Group, err = groupOf(original); err != nil {
			return nil, err
		}
		if cases = append(cases, &c); isUsual(original) {
			usual = append(usual, &c)
		}
	}
	if len(patterns) == 0 {
		return append(usual, knownCases()...), nil
	}
	if slices.Equal(patterns, []string{Ordinary}) {
		cases = usual
	}
	return Select(append(cases, knownCases()...), patterns...)
}

// isUsual leaves out what needs more than torch.nn's classes, and most of the grid of layer options: in
// it, norm order goes with activation, and training with dropout.
func isUsual(c *suite.Case) bool {
	config := c.Config
	inGrid := c.Group == suite.Encoder || c.Group == suite.Decoder
	return isTorchNN(config) && (!inGrid || config.NormFirst == (config.Activation == "gelu") && config.Training == (config.Dropout > 0))
}

// isTorchNN reports whether one forward call of one of torch.nn's Transformer classes runs the case.
func isTorchNN(config suite.Config) bool {
	if config.IsModel() {
		return false
	}
	config.Layer, config.NumLayers, config.NumDecoderLayers, config.FinalNorm = suite.Encoder, 0, 0, false
	if config.Activation == "gelu_tanh" {
		config.Activation = "gelu"
	}
	return config.IsBasic()
}

func groupOf(c *suite.Case) (string, error) {
	switch {
	case !isTorchNN(c.Config):
		return c.Group, nil
	case c.HasTag(suite.FullyMaskedRows):
		return maskedRows, nil
	case !c.Config.Bias:
		return noBias, nil
	}
	for name, stored := range c.Inputs {
		if !strings.HasSuffix(name, "_mask") || !stored.DType.IsFloat() {
			continue
		}
		mask, err := tensorfile.Values[float64](stored)
		if err != nil {
			return "", err
		}
		if slices.ContainsFunc(mask.Data, func(x float64) bool { return x != 0 && !math.IsInf(x, -1) }) {
			return finiteMask, nil
		}
	}
	return c.Group, nil
}

// Select keeps the cases whose name or group matches one of the glob patterns, or all if there is none.
// A pattern that matches nothing is an error.
func Select(cases []*suite.Case, patterns ...string) ([]*suite.Case, error) {
	if len(patterns) == 0 {
		return cases, nil
	}
	var filters []suite.Filter
	for _, pattern := range patterns {
		matches, err := suite.Glob(pattern)
		if err != nil {
			return nil, err
		}
		if pattern == Ordinary {
			matches = func(c *suite.Case) bool { return !slices.Contains(knownGroups, c.Group) }
		}
		if !slices.ContainsFunc(cases, matches) {
			return nil, fmt.Errorf("no case or group matches %q", pattern)
		}
		filters = append(filters, matches)
	}
	return slices.DeleteFunc(slices.Clone(cases), func(c *suite.Case) bool {
		return !slices.ContainsFunc(filters, func(matches suite.Filter) bool { return matches(c) })
	}), nil
}
