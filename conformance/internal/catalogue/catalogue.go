// Package catalogue is the engine that reviews a block against the spec and PyTorch's fixtures. It names faults from
// the catalogue, and needs no Python.
package catalogue

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/conformance/internal/diagnose"
	"github.com/torchparity/torchparity/conformance/internal/fault"
	"github.com/torchparity/torchparity/conformance/internal/judge"
	"github.com/torchparity/torchparity/conformance/internal/ledger"
	"github.com/torchparity/torchparity/conformance/internal/list"
	"github.com/torchparity/torchparity/conformance/internal/probe"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/fixtures"
)

// review is one review of one block.
type review struct {
	ledger.Request
	cases       []*suite.Case
	reference   string
	environment suite.Environment
	inquiry     *diagnose.Inquiry
	untold      bool // the block has its own weights, though the caller did not say so

	book    *ledger.Ledger
	entries map[*suite.Case]*ledger.Entry
	*diagnose.Result
}

// New chooses the cases.
func New(request ledger.Request) (ledger.Engine, error) { return newReview(request, false) }

// Plan implements ledger.Engine.
func (r *review) Plan() []*suite.Case { return r.inquiry.Everything(r.cases) }

// Examine implements ledger.Engine.
func (r *review) Examine(ctx context.Context, book *ledger.Ledger) (account ledger.Account, err error) {
	r.book, r.entries = book, map[*suite.Case]*ledger.Entry{}
	r.inquiry.Ask = func(cases []*suite.Case) ([]diagnose.Reply, error) { return r.ask(ctx, cases) }
	if r.Result, err = r.inquiry.Run(ctx, r.cases); err != nil {
		return account, err
	}
	if r.IgnoresWeights && r.inquiry.Recorded && !r.untold {
		return r.examineUntold(ctx)
	}
	book.Counted = append(book.Counted, list.Map(r.Counted, r.judged)...)
	account = ledger.Account{
		Reference: r.reference, Name: "PyTorch", Environment: r.environment, Expected: Label(book.Counted),
		Findings: r.findings(), Checklist: r.checklist(), Notes: r.maskedRowNotes(),
	}
	for _, cause := range r.Causes {
		if cause.Changes == nil && cause.Family != fault.ReducedPrecision && cause.Family != fault.ScoresOverflow {
			account.Unproved = append(account.Unproved, cause.Family.ID)
		}
	}
	for _, family := range r.Unseen {
		account.Unseen = append(account.Unseen, family.ID)
	}
	if r.Unstretched {
		account.Untried = []string{ledger.Unstretched}
	}
	if r.Module != nil {
		r.describeClass(&account)
	}
	return account, nil
}

func (r *review) ask(ctx context.Context, cases []*suite.Case) ([]diagnose.Reply, error) {
	entries, err := r.book.Ask(ctx, cases)
	replies := make([]diagnose.Reply, len(cases))
	for i, e := range entries {
		if r.entries[e.Case] = e; e.Answer.Err != nil {
			replies[i].Failure = e.Answer.Err.Error()
		} else {
			replies[i] = diagnose.Reply{Tensors: e.Answer.Tensors, Others: e.Answer.Others, Skipped: e.Answer.Skip != ""}
		}
	}
	return replies, err
}

// judged returns an observation's entry, judged by its output and gradients but for what fully masked rows reach.
func (r *review) judged(o *diagnose.Observation) *ledger.Entry {
	e, c := r.entries[o.Case], *o.Case
	switch c.Expected = o.Want; {
	case e.Answer.Skip != "":
	case o.Excuse != "":
		e.Skip(judge.Excused, o.Excuse)
	case o.Skipped && o.HasTag(suite.FullyMaskedRows):
		e.Skip(judge.Excused, "fully masked rows leave nothing to compare")
	case o.Skipped && !o.HasTag(suite.Extreme):
		e.Skip(judge.Limited, "the block fails on a probe, which these fixtures do not ask it to take")
	case o.Unjudged != nil:
		e.Answer.Tensors = maps.Clone(e.Answer.Tensors)
		e.Answer.Tensors[suite.Output] = o.Judged()
	}
	e.Result, e.Causes = judge.Compare(&c, e.Answer), nil
	for _, cause := range r.Causes {
		if o.Has(cause) || o.Differs && o.Failure != "" && !o.StrayError && !o.Reproduced {
			e.Causes = append(e.Causes, cause.Family.ID)
		}
	}
	e.Reproduced, e.MatchedTo, e.MatchedWithin = o.Reproduced, o.MatchedTo, o.MatchedWithin
	return e
}

func (r *review) maskedRowNotes() []string {
	count := len(list.Keep(r.Counted, func(o *diagnose.Observation) bool { return o.Unjudged != nil && !o.Differs }))
	if count == 0 {
		return nil
	}
	return []string{fmt.Sprintf("In %d cases with a fully masked row, the block does not give that row zero attention weights. "+
		"PyTorch's own paths disagree there, so what such rows reach is not judged.", count)}
}

const specReference = "the Go spec, which is tested against PyTorch's fixtures"

func newReview(options ledger.Request, untold bool) (r *review, err error) {
	maker := &probe.Maker{Settings: options.Settings}
	r = &review{Request: options, untold: untold, inquiry: &diagnose.Inquiry{Maker: maker, Lenient: len(options.Allow) > 0}}
	if module := options.Module; module != nil {
		maker.Fixed, maker.Varies, maker.Causal = true, module.Varies, module.Causal
		maker.MaxLength, maker.FixedFeedForward, r.inquiry.Class = module.MaxLength, module.FixedFeedForward, true
	}
	switch err = r.keepToOwnWeights(); {
	case err != nil:
	case options.Cases != nil && len(options.Cases) == 0:
		err = errors.New("there is no case to review")
	case options.Cases != nil:
		r.cases, r.reference = options.Cases, "the fixtures given; for probes, the Go spec"
		r.keepToCases()
	case options.Module != nil:
		err = r.makeForModule()
		r.reference = specReference
	default:
		err = r.chooseCases(maker)
	}
	if err == nil && options.Exported != nil {
		err = r.takeExported()
	}
	if err == nil && options.Only != nil {
		if r.cases = slices.DeleteFunc(r.inquiry.Everything(r.cases), func(c *suite.Case) bool { return !options.Only(c) }); len(r.cases) == 0 {
			return nil, errors.New("the pattern matches no case")
		}
		r.inquiry = &diagnose.Inquiry{Maker: maker, Narrow: r.inquiry.Narrow, Class: r.inquiry.Class, Closed: true, OwnWeights: r.OwnWeights, Untold: r.untold}
		r.keepToCases()
	}
	return r, err
}

// keepToCases holds probes to the settings that the cases have. The block may be written for no others.
func (r *review) keepToCases() {
	var varies []string
	for _, c := range r.cases {
		like := list.First(r.cases, func(other *suite.Case) bool { return other.Config.Layer == c.Config.Layer })
		varies = append(varies, c.Config.Differences(like.Config)...)
	}
	maker := r.inquiry.Maker
	slices.Sort(varies)
	maker.Fixed, maker.Varies, r.inquiry.Recorded = true, slices.Compact(varies), true
}

// takeExported puts the exported cases in place of those that an export would hold today. Recorded cases have
// their expected values in the fixtures, and made ones get theirs from the spec.
func (r *review) takeExported() error {
	recorded := r.Cases
	if recorded == nil {
		stored, err := suite.Load(fixtures.FS, func(c *suite.Case) bool {
			return slices.ContainsFunc(r.Exported, func(exported *suite.Case) bool { return exported.Name == c.Name })
		})
		if err != nil {
			return err
		}
		recorded = stored.Cases
	}

	var cases, probes []*suite.Case
	for _, exported := range r.Exported {
		c := cmp.Or(list.First(recorded, func(c *suite.Case) bool { return c.ID() == exported.ID() }), probe.Recognise(exported))
		switch {
		case c == nil || c.Group != probe.ProbeGroup && c.Group != probe.ExtremeGroup && !r.Settings.Match(c.Config):
			return fmt.Errorf("%s is not a case of this review: judge with the settings and fixtures that exported it", exported.ID())
		case c.Group == probe.ProbeGroup:
			probes = append(probes, c)
		default:
			cases = append(cases, c)
		}
	}
	if r.cases, r.inquiry.Closed = cases, true; len(cases) == 0 {
		r.cases = probes
	}
	return nil
}

// chooseCases takes the embedded cases that have the settings, and makes more where those may not be enough.
func (r *review) chooseCases(maker *probe.Maker) error {
	const enough = 40
	s := r.Settings
	stored, err := suite.Load(fixtures.FS, func(c *suite.Case) bool {
		return !s.Has("batch") && !s.Has("seq") && s.Match(c.Config) && s.Cover(c.Config)
	})
	if err != nil {
		return err
	}
	r.cases, r.environment = thinned(stored.Cases), stored.Manifest.Environment
	recorded := fmt.Sprintf("PyTorch %s's recorded results", stored.Manifest.Environment.Torch)
	r.reference = recorded + "; for probes, the Go spec"

	sized := slices.ContainsFunc([]string{"d_model", "nhead", "dim_feedforward"}, s.Has)
	if s.Has("optimizer") && len(r.cases) > 0 || len(r.cases) >= enough && !sized && s.Apply(suite.Default()).IsBasic() {
		return nil
	}
	made, err := maker.Generate(suite.Config{})
	if err != nil {
		return fmt.Errorf("%w %s: %w", suite.ErrSettings, s, err)
	}
	if r.reference = specReference; len(r.cases) > 0 {
		r.reference = fmt.Sprintf("the Go spec, and for %d cases %s", len(r.cases), recorded)
	}
	r.cases = append(r.cases, made...)
	return nil
}

// thinned drops from the grid of layers, activations, masks and modes each case that brings no new pair of
// them. What a block does with a mask seldom depends on dropout and the activation at once.
func thinned(cases []*suite.Case) []*suite.Case {
	seen := map[string]bool{}
	return list.Drop(cases, func(c *suite.Case) bool {
		if c.Group != suite.Encoder && c.Group != suite.Decoder {
			return false
		}
		var masks []string
		for _, name := range c.Inputs.Names() {
			if m := c.Inputs[name]; strings.HasSuffix(name, "_mask") {
				masks = append(masks, fmt.Sprint(name, m.DType, m.Shape))
			}
		}
		config, repeats := c.Config, true
		for _, pair := range []string{
			fmt.Sprint(masks, config.Causal, config.Activation),
			fmt.Sprint(len(masks) > 0, config.Activation, config.Dropout, config.Training),
			fmt.Sprint(masks, config.DropsOut()),
		} {
			key := fmt.Sprint(config.Layer, config.NormFirst, config.DType, pair)
			repeats, seen[key] = repeats && seen[key], true
		}
		return repeats && (config.Training || config.Dropout > 0)
	})
}

// makeForModule makes a class's cases. A huge one also gets narrow cases for its gradients.
func (r *review) makeForModule() (err error) {
	maker, narrow, config := r.inquiry.Maker, *r.inquiry.Maker, r.moduleConfig()
	if r.cases, err = maker.Generate(config); err != nil || r.Module.Narrow.Keys() == nil || !(probe.Size{Config: config}).Huge() {
		return err
	}
	narrow.Settings = r.Module.Narrow
	for _, key := range r.Settings.Keys() {
		narrow.Settings = narrow.Settings.With(key, r.Settings.Value(key))
	}
	if r.inquiry.Narrow = &narrow; r.Settings.Has("gradients") {
		return nil
	}
	small, err := narrow.Generate(narrow.Settings.Apply(config))
	r.cases = append(r.cases, slices.DeleteFunc(small, func(c *suite.Case) bool { return !c.Config.Gradients })...)
	return err
}

// moduleConfig returns the configuration of the cases that a class is sent.
func (r *review) moduleConfig() suite.Config {
	c := r.Settings.Apply(r.Module.Config)
	c.Protocol, c.Training, c.DType = suite.Protocol, false, cmp.Or(c.DType, suite.Float32)
	return c
}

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
