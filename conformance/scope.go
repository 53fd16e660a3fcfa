package conformance

import (
	"fmt"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/conformance/internal/probe"
	"github.com/torchparity/torchparity/conformance/internal/tolerance"
	"github.com/torchparity/torchparity/conformance/suite"
)

// Scope is what a verdict covers. Each size is the largest in any case that was judged.
type Scope struct {
	MaxLength      int      `json:"max_length"`
	MaxBatch       int      `json:"max_batch"`
	MaxDModel      int      `json:"max_d_model"`
	MaxHeads       int      `json:"max_heads"`
	MaxHeadWidth   int      `json:"max_head_width"`
	MaxFeedForward int      `json:"max_feedforward"`
	DTypes         []string `json:"dtypes"`
	// Modes holds those of "eval", "train", "gradients" and "cache" that were judged.
	Modes []string `json:"modes"`
	// Untried lists the kinds of case, the options and the arguments of which the verdict says nothing.
	Untried []string `json:"untried"`
	// Unseen lists the ids of faults that are too faint for a half precision, so that a block with one may pass.
	Unseen []string `json:"unseen,omitempty"`
}

// String returns the scope in one line.
func (s *Scope) String() string {
	sizes := []string{
		fmt.Sprint("length ", s.MaxLength), fmt.Sprint("batch ", s.MaxBatch), fmt.Sprint("d_model ", s.MaxDModel),
		plural(s.MaxHeads, "head"), fmt.Sprint("head width ", s.MaxHeadWidth), fmt.Sprint("feed-forward ", s.MaxFeedForward),
	}
	// A reference module may not state them all.
	sizes = slices.DeleteFunc(sizes, func(size string) bool { return slices.Contains(strings.Fields(size), "0") })
	line := fmt.Sprintf("up to %s; %s; %s", strings.Join(sizes, ", "), strings.Join(s.DTypes, ", "), strings.Join(s.Modes, ", "))
	if len(s.Untried) > 0 {
		line += "; not tried: " + strings.Join(s.Untried, ", ")
	}
	if len(s.Unseen) > 0 {
		line += "; this dtype may not show: " + strings.Join(s.Unseen, ", ")
	}
	return line
}

// kind is a kind of case.
type kind struct {
	name string
	is   func(*suite.Case) bool
}

func hasInput(suffix string, is func(rank int, float bool) bool) func(*suite.Case) bool {
	return func(c *suite.Case) bool {
		for _, owner := range []string{"src", "tgt", "memory"} {
			if t := c.Inputs[owner+suffix]; t != nil && (is == nil || is(len(t.Shape), t.DType.IsFloat())) {
				return true
			}
		}
		return false
	}
}

func named(part string) func(*suite.Case) bool {
	return func(c *suite.Case) bool { return strings.Contains(c.Name, part) }
}

var (
	hasMask, hasPadding = hasInput("_mask", nil), hasInput("_key_padding_mask", nil)

	dtypes = func() (kinds []kind) {
		for _, dtype := range tolerance.CoarsestFirst() {
			kinds = append(kinds, kind{dtype, func(c *suite.Case) bool { return c.Config.DType == dtype }})
		}
		return kinds
	}()
	modes = []kind{
		{"eval", func(c *suite.Case) bool { return !c.Config.DropsOut() }},
		{"train", func(c *suite.Case) bool { return c.Config.DropsOut() }},
		{"gradients", func(c *suite.Case) bool { return c.Config.Gradients || c.Config.Optimizer != "" }},
		{"cache", func(c *suite.Case) bool { return c.Config.Chunks != nil || c.Config.Generate > 0 }},
	}
	// alwaysListed are untried whenever no such case was judged.
	alwaysListed = slices.Concat(dtypes[len(dtypes)-len(tolerance.Names()):], modes[1:3], []kind{
		{"attention masks", func(c *suite.Case) bool { return hasMask(c) || c.Config.IsModel() }},
		{"padding masks", hasPadding},
		{"large activations", named("activations")},
		{"extreme scores", named("scores")},
	})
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

// scopeOf describes the cases that were judged, out of those that were offered.
func scopeOf(judged, offered []*suite.Case) *Scope {
	s := &Scope{}
	for _, c := range judged {
		size := probe.SizeOf(c)
		s.MaxLength, s.MaxBatch = max(s.MaxLength, size.Length), max(s.MaxBatch, size.Batch)
		s.MaxDModel, s.MaxFeedForward = max(s.MaxDModel, c.Config.DModel), max(s.MaxFeedForward, c.Config.DimFeedforward)
		s.MaxHeads, s.MaxHeadWidth = max(s.MaxHeads, c.Config.NHead), max(s.MaxHeadWidth, c.Config.HeadWidth())
	}
	s.DTypes, s.Modes, s.Untried = among(dtypes, judged, true), among(modes, judged, true), among(alwaysListed, judged, false)
	optional := listedIfDeclined
	if slices.ContainsFunc(judged, hasMask) {
		optional = slices.Concat(optional, kindsOfMask)
	}
	s.Untried = append(s.Untried, declined(optional, judged, offered)...)
	return s
}

// among names the kinds that some of the cases are of or, if present is false, that none is.
func among(kinds []kind, cases []*suite.Case, present bool) (names []string) {
	for _, k := range kinds {
		if slices.ContainsFunc(cases, k.is) == present {
			names = append(names, k.name)
		}
	}
	return names
}

func declined(kinds []kind, judged, offered []*suite.Case) []string {
	return slices.DeleteFunc(among(kinds, offered, true), func(name string) bool { return slices.Contains(among(kinds, judged, true), name) })
}

const unstretched = "real sizes (they follow once the causes are fixed)"

// judged returns the cases that decide a review.
func (r *review) judged() (cases []*suite.Case) {
	for _, o := range r.Counted {
		if !o.Skipped {
			cases = append(cases, o.Case)
		}
	}
	return cases
}

// isTelling reports whether a case is large enough for a norm to do anything, and for attention to have a choice.
func isTelling(c *suite.Case) bool { return c.Config.DModel > 1 && probe.SizeOf(c).Length > 1 }

func (r *review) scope() *Scope {
	offered := make([]*suite.Case, len(r.Counted))
	for i, o := range r.Counted {
		offered[i] = o.Case
	}
	s := scopeOf(r.judged(), offered)
	for _, family := range r.Unseen {
		s.Unseen = append(s.Unseen, family.ID)
	}
	if r.Unstretched {
		s.Untried = append(s.Untried, unstretched)
	}
	if r.Module != nil {
		s.Modes = append(s.Modes, r.Module.Modes...)
		s.Untried = append(slices.DeleteFunc(s.Untried, func(name string) bool { return slices.Contains(s.Modes, name) }), r.Module.Untried...)
	}
	return s
}
