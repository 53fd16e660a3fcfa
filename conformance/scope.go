package conformance

import (
	"fmt"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/conformance/internal/judge"
	"github.com/torchparity/torchparity/conformance/internal/ledger"
	"github.com/torchparity/torchparity/conformance/internal/list"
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
	// Limits lists the sizes and the kinds of case that were planned, and that the block's own limits left out.
	Limits []string `json:"limits,omitempty"`
	// Excused lists the checks that the reference itself fails, which accuse nobody.
	Excused []string `json:"excused,omitempty"`
	// Unseen lists the ids of the faults, and the fields of a reference's config, that no judged case would have
	// shown. A block that has one wrong may pass.
	Unseen []string `json:"unseen,omitempty"`
}

// String returns the scope in one line.
func (s *Scope) String() string {
	sizes := []string{
		fmt.Sprint("length ", s.MaxLength), fmt.Sprint("batch ", s.MaxBatch), fmt.Sprint("d_model ", s.MaxDModel),
		judge.Plural(s.MaxHeads, "head"), fmt.Sprint("head width ", s.MaxHeadWidth), fmt.Sprint("feed-forward ", s.MaxFeedForward),
	}
	// A reference module may not state them all.
	sizes = slices.DeleteFunc(sizes, func(size string) bool { return slices.Contains(strings.Fields(size), "0") })
	line := fmt.Sprintf("up to %s; %s; %s", strings.Join(sizes, ", "), strings.Join(s.DTypes, ", "), strings.Join(s.Modes, ", "))
	if len(s.DTypes) == 0 {
		return "no case was answered"
	}
	if len(s.Untried) > 0 {
		line += "; not tried: " + strings.Join(s.Untried, ", ")
	}
	if len(s.Excused) > 0 {
		line += "; the reference itself fails: " + strings.Join(s.Excused, ", ")
	}
	if len(s.Unseen) > 0 {
		line += "; no case would show: " + strings.Join(s.Unseen, ", ")
	}
	return line
}

// scopeOf describes the cases that were judged, out of those that were planned.
func scopeOf(entries []*ledger.Entry, account ledger.Account, class *Module) *Scope {
	tried, planned, barred := slices.Clone(class.Modes), slices.Clone(account.Expected), []string{}
	var reached, stopped suite.Sizes
	for _, e := range entries {
		kinds := append(modesOf(e.Config), e.Config.DType)
		kinds, size := append(kinds, e.Kinds...), ledger.SizesOf(e.Case)
		switch planned = append(planned, e.Kinds...); {
		case e.Ending == Judged && !ignoresChunks(e, entries):
			tried, reached = append(tried, kinds...), largest(reached, size)
		case e.Ending == Declined || e.Ending == Limited || e.Ending == Raised:
			barred, stopped = append(barred, kinds...), largest(stopped, size)
		}
	}
	isTried := func(kind string) bool { return slices.Contains(tried, kind) }
	untried := func(kinds []string) (left []string) {
		for _, kind := range kinds {
			if !isTried(kind) && !slices.Contains(left, kind) {
				left = append(left, kind)
			}
		}
		return left
	}
	s := &Scope{
		MaxLength: reached.Length, MaxBatch: reached.Batch, MaxDModel: reached.DModel,
		MaxHeads: reached.Heads, MaxHeadWidth: reached.HeadWidth, MaxFeedForward: reached.FeedForward,
		DTypes: list.Keep(tolerance.CoarsestFirst(), isTried), Modes: list.Keep([]string{"eval", "train", "gradients", "cache"}, isTried),
		Untried: slices.Concat(untried(slices.Concat(tolerance.Names(), []string{"train", "gradients"}, planned)), account.Untried, class.Untried),
		Unseen:  account.Unseen, Excused: slices.Concat(account.Excused, class.Excused),
	}
	for _, axis := range []struct {
		name             string
		reached, stopped int
	}{
		{"lengths", reached.Length, max(stopped.Length, class.MaxLength+1)}, {"batches", reached.Batch, stopped.Batch},
		{"d_model", reached.DModel, stopped.DModel}, {"head counts", reached.Heads, stopped.Heads},
	} {
		if axis.reached > 0 && axis.stopped > axis.reached {
			s.Limits = append(s.Limits, fmt.Sprint(axis.name, " above ", axis.reached))
		}
	}
	s.Limits = append(s.Limits, untried(append(barred, class.Limits...))...)
	return s
}

func modesOf(c suite.Config) []string {
	modes := []string{"eval"}
	if c.DropsOut() {
		modes = []string{"train"}
	}
	if c.Gradients || c.Optimizer != "" {
		modes = append(modes, "gradients")
	}
	if c.Chunks != nil || c.Generate > 0 {
		modes = append(modes, "cache")
	}
	return modes
}

// ignoresChunks reports whether a case that asks for a cache got the very bits of the block's full pass.
func ignoresChunks(e *ledger.Entry, all []*ledger.Entry) bool {
	output := e.Answer.Tensors[suite.Output].Data
	return e.Module != nil && e.Config.Chunks != nil && slices.ContainsFunc(all, func(other *ledger.Entry) bool {
		return other != e && slices.Equal(other.Answer.Tensors[suite.Output].Data, output)
	})
}

func largest(a, b suite.Sizes) suite.Sizes {
	return suite.Sizes{
		Batch: max(a.Batch, b.Batch), Length: max(a.Length, b.Length), DModel: max(a.DModel, b.DModel),
		Heads: max(a.Heads, b.Heads), HeadWidth: max(a.HeadWidth, b.HeadWidth), FeedForward: max(a.FeedForward, b.FeedForward),
	}
}
