package drift

import (
	"fmt"
	"maps"
	"math"
	"math/rand/v2"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/tensor"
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

// The groups of cases on which PyTorch is known to disagree with itself, between versions or between paths.
const (
	maskedRows    = "masked-rows"
	finiteMask    = "finite-mask"
	geluModule    = "gelu-module"
	causalHint    = "causal-hint"
	paddedStack   = "padded-stack"
	noBias        = "no-bias"
	narrowMask    = "float32-mask"
	copiedDecoder = "copied-decoder"
)

var knownGroups = []string{maskedRows, finiteMask, geluModule, causalHint, paddedStack, noBias, narrowMask, copiedDecoder}

// Inputs that ask pyref/replaying/case.py for what no config.json describes.
const (
	isCausalInput         = "is_causal"
	activationModuleInput = "activation_module"
)

// The sizes are tiny, so that a reproducer is short. The fused kernel takes only an even number of heads.
const (
	knownBatch, knownLength, knownMemory = 2, 4, 3
	knownWidth, knownHeads, knownHidden  = 8, 2, 12
)

// knownCases have no expected values: which version is right is the very question.
func knownCases() []*suite.Case {
	type settings = func(*suite.Config)
	var (
		postReLU   = func(c *suite.Config) { c.NormFirst, c.Activation = false, "relu" }
		decoder    = func(c *suite.Config) { c.Layer = suite.Decoder }
		stack      = func(c *suite.Config) { c.Layer, c.NumLayers = c.Layer+"_stack", 1 }
		tanh       = func(c *suite.Config) { c.Activation = "gelu_tanh" }
		unbiased   = func(c *suite.Config) { c.Bias = false }
		inTraining = func(c *suite.Config) { c.Training = true }
	)
	const vectorLength = 16 // a shorter row is not vectorised, and is read correctly
	var (
		yes         = tensorfile.From(tensor.Of([]bool{true}))
		causal      = grid(knownLength, knownLength, func(query, key int) bool { return key > query })
		checkered   = grid(knownLength, knownLength, func(query, key int) bool { return (query+key)%2 == 1 })
		leftPadding = grid(knownBatch, knownLength, func(example, key int) bool { return key < example })
		padding     = grid(knownBatch, knownLength, func(example, key int) bool { return key >= knownLength-example })
		alibi       = grid(knownLength, knownLength, func(query, key int) float64 { return -0.5 * math.Abs(float64(query-key)) })
		narrow      = grid(vectorLength, vectorLength, func(query, key int) float32 {
			if key > query {
				return float32(math.Inf(-1))
			}
			return 0
		})
	)
	type inputs = tensorfile.Tensors

	var cases []*suite.Case
	for _, dtype := range conformance.DTypes() {
		add := func(group, name string, length int, given inputs, changes ...settings) {
			cases = append(cases, knownCase(group, name, dtype, length, given, changes))
		}
		// Ordinary cases that reach the fused kernel, which few of the suite's do.
		for i, masks := range []inputs{nil, {"src_mask": causal}, {"src_key_padding_mask": padding}} {
			name := []string{"nomask", "causal", "padding"}[i]
			add("fusable", "pre-"+name, knownLength, masks)
			add("fusable", "post-"+name, knownLength, masks, postReLU)
		}
		add("fusable", "decoder", knownLength, inputs{"tgt_mask": causal}, decoder)

		add(maskedRows, "left-padding", knownLength, inputs{"src_mask": causal, "src_key_padding_mask": leftPadding}, postReLU)
		add(finiteMask, "alibi", knownLength, inputs{"src_mask": alibi.As(tensorfile.DType(dtype))}, postReLU)
		add(geluModule, "tanh", knownLength, inputs{activationModuleInput: yes}, postReLU, tanh)
		add(causalHint, "no-mask", knownLength, inputs{isCausalInput: yes})
		add(causalHint, "other-mask", knownLength, inputs{isCausalInput: yes, "src_mask": checkered})
		add(paddedStack, "encoder", knownLength, inputs{"src_key_padding_mask": padding}, postReLU, stack)
		add(noBias, "eval", knownLength, nil, unbiased)
		add(noBias, "train", knownLength, nil, unbiased, inTraining)
		add(copiedDecoder, "gelu-module", knownLength, inputs{activationModuleInput: yes}, decoder, stack)
		if dtype == suite.Float64 {
			add(narrowMask, "causal", vectorLength, inputs{"src_mask": narrow})
		}
	}
	return cases
}

func knownCase(group, name, dtype string, length int, given tensorfile.Tensors, changes []func(*suite.Config)) *suite.Case {
	config := suite.Default()
	config.DModel, config.NHead, config.DimFeedforward = knownWidth, knownHeads, knownHidden
	config.NormFirst, config.Activation, config.Dropout, config.DType = true, "gelu", 0, dtype
	for _, change := range changes {
		change(&config)
	}

	random := rand.New(rand.NewPCG(1, 1))
	draw := func(bound float64, shape ...int) *tensorfile.Tensor {
		values := tensor.New[float32](shape...)
		for i := range values.Data {
			values.Data[i] = float32(bound * (2*random.Float64() - 1))
		}
		return tensorfile.From(values).As(tensorfile.DType(dtype))
	}
	c := &suite.Case{Name: group + "-" + name, Group: group, Config: config, Weights: tensorfile.Tensors{}, Inputs: tensorfile.Tensors{}}
	if config.HasCrossAttention() {
		c.Inputs["tgt"], c.Inputs["memory"] = draw(2, knownBatch, length, knownWidth), draw(2, knownBatch, knownMemory, knownWidth)
	} else {
		c.Inputs["src"] = draw(2, knownBatch, length, knownWidth)
	}
	for _, p := range config.Model().Params() {
		c.Weights[p.Path] = draw(0.6, p.Shape...)
	}
	maps.Copy(c.Inputs, given)
	return c
}

func grid[T tensor.Element](rows, columns int, at func(row, column int) T) *tensorfile.Tensor {
	values := tensor.New[T](rows, columns)
	for i := range values.Data {
		values.Data[i] = at(i/columns, i%columns)
	}
	return tensorfile.From(values)
}
