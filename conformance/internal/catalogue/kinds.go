package catalogue

import (
	"slices"

	"github.com/torchparity/torchparity/conformance/internal/judge"
	"github.com/torchparity/torchparity/conformance/internal/ledger"
	"github.com/torchparity/torchparity/conformance/internal/list"
	"github.com/torchparity/torchparity/conformance/internal/probe"
	"github.com/torchparity/torchparity/conformance/suite"
)

// kind is a kind of case, in the scope's words.
type kind struct {
	name string
	is   func(*suite.Case) bool
}

func hasInput(suffix string, is func(rank int, float bool) bool) func(*suite.Case) bool {
	return func(c *suite.Case) bool {
		return slices.ContainsFunc([]string{"src", "tgt", "memory"}, func(owner string) bool {
			t := c.Inputs[owner+suffix]
			return t != nil && (is == nil || is(len(t.Shape), t.DType.IsFloat()))
		})
	}
}

var (
	hasMask, hasPadding = hasInput("_mask", nil), hasInput("_key_padding_mask", nil)

	// alwaysListed are untried whenever no such case was judged.
	alwaysListed = []kind{
		{"attention masks", func(c *suite.Case) bool { return hasMask(c) || c.Config.IsModel() }},
		{"padding masks", hasPadding},
		{"large activations", probe.HasLargeActivations},
		{"extreme scores", probe.HasExtremeScores},
	}
	// listedIfDeclined are untried only if the block was offered one.
	listedIfDeclined = []kind{
		{"encoder layers", func(c *suite.Case) bool { return !c.Config.HasCrossAttention() }},
		{"decoder layers", func(c *suite.Case) bool { return c.Config.HasCrossAttention() }},
		{"pre-norm", func(c *suite.Case) bool { return c.Config.NormFirst }},
		{"post-norm", func(c *suite.Case) bool { return !c.Config.NormFirst }},
		{"ReLU", func(c *suite.Case) bool { return c.Config.Activation == "relu" }},
		{"GELU", func(c *suite.Case) bool { return c.Config.Activation == "gelu" }},
		{"batch-first inputs", func(c *suite.Case) bool { return c.Config.BatchFirst }},
		{"sequence-first inputs", func(c *suite.Case) bool { return !c.Config.BatchFirst }},
		{"layers with no bias", func(c *suite.Case) bool { return !c.Config.Bias }},
		{"attention that is not causal", func(c *suite.Case) bool { return !c.Config.Causal }},
	}
	// kindsOfMask are listed as those are, for a block that takes some attention mask.
	kindsOfMask = []kind{
		{"float masks", hasInput("_mask", func(_ int, float bool) bool { return float })},
		{"bool masks", hasInput("_mask", func(_ int, float bool) bool { return !float })},
		{"masks for each head", hasInput("_mask", func(rank int, _ bool) bool { return rank == 3 })},
		{"both masks at once", func(c *suite.Case) bool { return hasMask(c) && hasPadding(c) }},
	}
)

// Label gives each entry its kinds, and returns those that a scope always speaks of.
func Label(entries []*ledger.Entry) (expected []string) {
	kinds := slices.Concat(alwaysListed, listedIfDeclined)
	if slices.ContainsFunc(entries, func(e *ledger.Entry) bool { return e.Ending == judge.Judged && hasMask(e.Case) }) {
		kinds = append(kinds, kindsOfMask...)
	}
	for _, k := range kinds {
		for _, e := range entries {
			if k.is(e.Case) {
				e.Kinds = append(e.Kinds, k.name)
			}
		}
	}
	return list.Map(alwaysListed, func(k kind) string { return k.name })
}
