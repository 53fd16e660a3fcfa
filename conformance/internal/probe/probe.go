// Package probe makes cases. It computes no expected values, and the same request always gives the same tensors.
//
// A recipe says how a case differs from a plain random one, and its role is its name. Four kinds of case are made:
//
//   - Generated cases are ordinary ones, at any size and settings.
//   - Checks are the pairs that the checklist compares, such as a sequence with and without its last token changed.
//   - Extremes have hard values, rare masks or the sizes of real models.
//   - The ladder is a series of tiny cases for a block that has failed. Their weights switch off all but one part
//     of the block, and each lets one more thing act than those before it, so a fault shows by itself.
package probe

import (
	"fmt"
	"hash/fnv"
	"math/rand/v2"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/conformance/internal/list"
	"github.com/torchparity/torchparity/conformance/internal/spec"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/arch"
	"github.com/torchparity/torchparity/goblock/tensor"
	"github.com/torchparity/torchparity/goblock/tensorfile"
)

// The groups of the cases made here.
const (
	GeneratedGroup = "generated"
	ProbeGroup     = "probes"
	ExtremeGroup   = "extremes"
)

// Plain is the role of the generated case that has dense weights at any size.
const Plain = "plain"

// Recognise returns a case that was made here and written out, with its group and tags again. It returns nil for
// any other case.
func Recognise(written *suite.Case) *suite.Case {
	c := *written
	switch c.Group, _, _ = strings.Cut(c.Name, "-"); c.Group {
	case ExtremeGroup:
		c.Tags = extremeTags(&c)
	case GeneratedGroup, ProbeGroup:
	default:
		return nil
	}
	return &c
}

// Probe is a case, and what it is for.
type Probe struct {
	*suite.Case
	// Role is the name of its recipe, and empty for a recorded case.
	Role string
	// Part is the submodule that alone acts in it, if any.
	Part string
	// Special is set when its weights are so plain that a fault might pass for another.
	Special bool

	silent []string // the parts whose weights are all zero
}

// Silences reports whether the probe's weights keep whatever is done at a site from reaching the output.
// A mask can give NaN, which no weight silences.
func (p Probe) Silences(site spec.Site) bool {
	switch site.Kind {
	case spec.AtWeight, spec.AtBias, spec.AtAttention, spec.AtProjection, spec.AtActivation, spec.AtRouter:
		return slices.Contains(p.silent, PartOf(site))
	}
	return false
}

// PartOf returns the branch that a site is in, or else its own stage.
func PartOf(site spec.Site) string {
	switch site.Stage {
	case "linear_gate", "activation", "linear2", "router":
		return FeedForward
	}
	return site.Stage
}

// Size is a configuration and the shape of its inputs.
type Size struct {
	Config                suite.Config
	Batch, Length, Memory int
}

// SizeOf returns a case's size. Memory is the length of what a decoder attends to, or else Length.
func SizeOf(c *suite.Case) Size {
	size := Size{Config: c.Config}
	for _, name := range []string{"memory", "src", "tgt", "input_ids", "decoder_input_ids"} {
		x := c.Inputs[name]
		if x == nil || len(x.Shape) < 2 {
			continue
		}
		if size.Batch, size.Length = x.Shape[0], x.Shape[1]; !c.Config.BatchFirst {
			size.Batch, size.Length = size.Length, size.Batch
		}
		if size.Memory == 0 {
			size.Memory = size.Length
		}
	}
	return size
}

// Work estimates the multiply-adds of a forward pass.
func (s Size) Work() float64 {
	tokens := float64(s.Batch) * float64(max(s.Length, s.Memory))
	return tokens*float64(s.Config.Parameters()) + 2*s.Scores()*float64(s.Config.HeadWidth())
}

// Scores counts the attention scores of a forward pass.
func (s Size) Scores() (scores float64) {
	m := s.Config.Model()
	for _, block := range m.Blocks() {
		for _, branch := range block.Branches() {
			if a := branch.Attention; a != nil {
				queries, keys := s.lengths(m, block, a)
				scores += float64(s.Batch) * float64(a.Heads) * float64(queries) * float64(keys)
			}
		}
	}
	return scores
}

// lengths returns how many tokens go through a branch, and how many its attention, which may be nil, looks at.
func (s Size) lengths(m *arch.Model, block *arch.Block, a *arch.Attention) (queries, keys int) {
	switch {
	case m.Encoder != nil && !block.Decodes():
		return s.Memory, s.Memory
	case a != nil && a.Cross:
		return s.Length, s.Memory
	}
	return s.Length, s.Length
}

// Large reports whether cases of this size are slow enough to be worth sending few of.
func (s Size) Large() bool { return s.Work() > 2e7 || s.Config.Parameters() > 3e5 }

// Huge reports whether the weights take so long to make and read that they, and not the lengths, set the time.
func (s Size) Huge() bool { return s.Config.Parameters() > MostParameters }

// MostParameters is the size of the largest model that is not huge.
const MostParameters = 30e6

// Maker makes cases for one review. Its cases share equal weights. It is not safe for concurrent use.
type Maker struct {
	// Settings are kept in every case.
	Settings suite.Settings
	// Fixed is set when the block has one configuration, so that a recipe may change only its dtype, whether
	// it is causal, and the keys in Varies.
	Fixed  bool
	Varies []string
	// FixedFeedForward is set when a fixed dim_feedforward is one number, and no multiple of d_model.
	FixedFeedForward bool
	// Causal is set when the block hides the future by itself.
	Causal bool
	// MaxLength, if not 0, is the longest sequence that the block takes.
	MaxLength int
	// Weights, if not nil, are given to every case in place of made ones.
	Weights tensorfile.Tensors

	weights map[weightKey]*tensorfile.Tensor
	casts   map[castKey]*tensorfile.Tensor
	own     *suite.Case // see Keeping
}

// Fixes reports whether the block has only one value for a key.
func (m *Maker) Fixes(key string) bool { return m.Fixed && !slices.Contains(m.Varies, key) }

// mayVary reports whether cases may differ in a key.
func (m *Maker) mayVary(key string) bool { return !m.Fixes(key) && !m.Settings.Has(key) }

// recipe says how a case differs from a plain one of its size.
type recipe struct {
	role, part string
	special    bool
	weights    []rule
	dense      bool // random matrices have no zeros, however large
	masks      []string
	configure  func(*suite.Config)
	inputs     inputs
}

// configure returns a recipe's configuration and masks, and whether the settings allow them.
func (m *Maker) configure(plain suite.Config, r recipe) (c suite.Config, masks []string, possible bool) {
	if c = plain; r.configure != nil {
		r.configure(&c)
		changed := c.Differences(plain)
		if len(changed) == 0 || slices.ContainsFunc(changed, m.Fixes) {
			return c, nil, false
		}
	}
	// Training is only ever recorded, and experts have no keep-masks.
	if c.Optimizer != "" || c.NumExperts > 0 && c.DropsOut() {
		return c, nil, false
	}
	masks, possible = m.masksFor(c, r.masks)
	c.Causal = slices.ContainsFunc(masks, isCausal)
	// A probe of greedy decoding asks for logits in chunks instead, as token ids say too little.
	asked, demanded := c, m.Settings.Apply(c)
	asked.Generate = demanded.Generate
	return c, masks, possible && m.Settings.Match(asked) && c.Validate() == nil
}

// make returns a case of some group for each recipe that the settings allow.
func (m *Maker) make(size Size, group string, recipes ...recipe) (probes []Probe) {
	if m.own != nil {
		return m.makeOwn(size, group, recipes)
	}
	for _, r := range recipes {
		c, masks, possible := m.configure(size.Config, r)
		if !possible {
			continue
		}
		configured := size
		configured.Config = c
		order := map[bool]string{true: "pre", false: "post"}[c.NormFirst]
		probes = append(probes, Probe{Role: r.role, Part: r.part, Special: r.special, silent: r.silentParts(), Case: &suite.Case{
			Name:    fmt.Sprintf("%s-%s-%s-%s-%s", group, c.Layer, order, r.role, configured.digest()),
			Group:   group,
			Config:  c,
			Weights: m.makeWeights(configured, r, group == ExtremeGroup),
			Inputs:  m.makeInputs(configured, r.inputs, masks),
		}})
	}
	return probes
}

// mostKept is the size from which a tensor is made again whenever it is read. A review holds all its cases until it ends.
const mostKept = 1 << 16

// onDemand returns a tensor that is kept in memory only if it is small.
func onDemand[T tensor.Element](shape tensor.Shape, values func() tensor.Tensor[T]) *tensorfile.Tensor {
	if shape.Len() < mostKept {
		return tensorfile.From(values())
	}
	return tensorfile.Computed(shape, values)
}

// digest tells sizes apart in names, but not the two dtypes of one case.
func (s Size) digest() string {
	s.Config.DType = ""
	ignored := s.Config.IgnoredTarget()
	s.Config.IgnoreIndex = nil
	return fmt.Sprintf("%06x", hash(fmt.Sprint(s, ignored))>>16&0xffffff)
}

func hash(text string) uint64 {
	h := fnv.New64a()
	h.Write([]byte(text))
	return h.Sum64()
}

// random returns the generator of the tensor with this name.
func random(name string) *rand.Rand { return rand.New(rand.NewPCG(hash(name), 1)) }

// Keeping returns a maker for a block that has the weights of a recorded case, and takes no others.
// Its cases differ from that one only in their inputs.
func (m *Maker) Keeping(recorded *suite.Case) *Maker {
	return &Maker{Settings: m.Settings, Fixed: true, Causal: m.Causal, own: recorded}
}

// makeOwn is make for a block with its own weights. Layers of one size differ only in those, so the name tells them apart.
func (m *Maker) makeOwn(size Size, group string, recipes []recipe) []Probe {
	plain := Maker{Settings: m.Settings, Fixed: true, Causal: m.Causal, Weights: m.cast(m.own.Weights, size.Config.DType)}
	probes := plain.make(size, group, list.Drop(recipes, func(r recipe) bool { return len(r.weights) > 0 })...)
	for _, p := range probes {
		p.WeightsPrefix = m.own.WeightsPrefix
		p.Name = group + "-" + strings.ReplaceAll(p.WeightsPrefix, ".", "-") + strings.TrimPrefix(p.Name, group)
	}
	return probes
}

// Roles among [Maker.Smallest].
const (
	OneToken  = "one-token" // how attention weighs its keys does not matter
	FewTokens = "few-tokens"
)

// Smallest returns cases of a few tokens, on which a search is cheap at any width. They stand in for the
// ladder, which needs weights of its own.
func (m *Maker) Smallest(size Size) []Probe {
	size.Batch, size.Length, size.Memory = m.Settings.Batch(1), m.Settings.Seq(min(size.Length, 3)), min(size.Memory, 3)
	recipes := []recipe{{role: FewTokens}}
	if !size.Config.IsModel() {
		small, _ := nearEps(size.Config)
		recipes = append(recipes, recipe{role: "tiny-variance", inputs: small})
	}
	single := size
	single.Length, single.Memory = m.Settings.Seq(1), 1
	return slices.Concat(m.make(single, ProbeGroup, recipe{role: OneToken}), m.make(size, ProbeGroup, recipes...))
}
