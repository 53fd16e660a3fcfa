package probe

import (
	"cmp"
	"fmt"
	"slices"
	"sort"
	"strings"

	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/tensorfile"
)

// How far cases reach. The length is past 4,096 and the batch past 32, and neither fills a tile.
const (
	FarLength      = 4133
	FarBatch       = 35
	FarHeads       = 32
	FarHeadWidth   = 128
	FarDModel      = 1024
	FarFeedForward = 4096
)

// The budget of one stretched case. One that would cost more stops short of its reach.
const (
	mostWork   = 1.2e10 // multiply-adds
	mostScores = 7e7
)

// A Stretch takes one axis of a block to the size of a real model, and leaves the others small.
type Stretch struct {
	// Axis is what grows, in a reader's words, and Of reads it from a size.
	Axis string
	Of   func(Size) int
	// Far is the largest case.
	Far Probe
	// Nearer makes cases of half the size, a quarter and so on, the smallest first. They find the limit of a block
	// that refuses Far, and the size at which a block starts to be wrong.
	Nearer func() []Probe
}

// axis is one way to grow a case.
type axis struct {
	name string
	far  int
	// of reads the axis, and grow sets it. Of the sizes that grow offers, the first that the block allows is taken.
	of   func(Size) int
	grow func(s Size, n int) []Size
	// share is the part of the budget that it gets, and slim the number of narrow heads that its far case has.
	share float64
	slim  int
	// recipes are tried with as many of their masks as the block takes.
	recipes []recipe
}

// Stretches returns the stretches of a block of some size. answered are cases that it did answer. The longest
// cases take most of a review's time, so for a further kind of layer in one block only the masked one is made.
func (m *Maker) Stretches(size Size, answered []*suite.Case, further bool) []Stretch {
	if size.Length > LongLength {
		size.Batch = m.Settings.Batch(1)
	}
	var stretches []Stretch
	seen := map[string]bool{}
	for _, a := range m.axes(size.Config, further) {
		sizes := m.grown(size, a)
		if len(sizes) == 0 {
			continue
		}
		far, nearer := sizes[len(sizes)-1], sizes[:len(sizes)-1]
		if slim := m.grown(m.slimmed(size, a.slim), a); len(slim) > 0 && slim[len(slim)-1].Config.DModel < far.Config.DModel {
			far, nearer = slim[len(slim)-1], sizes
		}
		for _, r := range a.recipes {
			var possible bool
			if _, r.masks, possible = m.configure(size.Config, m.asTaken(size, r, answered)); !possible {
				continue
			}
			r.role, r.dense = strings.Join(slices.Concat([]string{r.role}, r.masks), "-"), !size.Large()
			at := func(sizes ...Size) (probes []Probe) {
				for _, s := range sizes {
					named := r
					named.role = fmt.Sprintf("%s-%d%s", strings.ReplaceAll(a.name, " ", "-"), a.of(s), r.role)
					probes = append(probes, m.makeExtremes(s, []recipe{named})...)
				}
				return probes
			}
			if key := fmt.Sprint(a.name, a.of(far), r.role); !seen[key] {
				seen[key] = true
				for _, p := range at(far) {
					stretches = append(stretches, Stretch{a.name, a.of, p, func() []Probe { return at(nearer...) }})
				}
			}
		}
	}
	return stretches
}

// axes lists the axes that may grow.
func (m *Maker) axes(c suite.Config, further bool) []axis {
	plain, masked := recipe{}, recipe{masks: usualMasks}
	configs := func(s Size, changes ...func(*suite.Config)) (sizes []Size) {
		for _, change := range changes {
			sizes = append(sizes, s)
			change(&sizes[len(sizes)-1].Config)
		}
		return sizes
	}
	axes := []axis{
		{
			name: "nhead", far: FarHeads, recipes: []recipe{plain, {masks: []string{"heads", "padding", "memory-heads"}}},
			of: func(s Size) int { return s.Config.NHead },
			grow: func(s Size, n int) []Size {
				return configs(s, func(c *suite.Config) { m.setHeads(c, n, c.HeadWidth()) }, func(c *suite.Config) { c.NHead = n })
			},
		},
		{
			name: "head width", far: FarHeadWidth, recipes: []recipe{plain},
			of: func(s Size) int { return s.Config.HeadWidth() },
			grow: func(s Size, n int) []Size {
				return configs(s, func(c *suite.Config) { m.setHeads(c, 2*c.NHead/c.KVHeads(), n) },
					func(c *suite.Config) { m.setHeads(c, c.NHead, n) }, func(c *suite.Config) { c.NHead = c.DModel / n })
			},
		},
		{
			name: "feed-forward", far: FarFeedForward, recipes: []recipe{plain, {role: "-other-activation", configure: otherActivation}},
			of:   func(s Size) int { return s.Config.DimFeedforward },
			grow: func(s Size, n int) []Size { return configs(s, func(c *suite.Config) { c.DimFeedforward = n }) },
		},
		{
			name: "d_model", far: FarDModel, recipes: []recipe{plain},
			of: func(s Size) int { return s.Config.DModel },
			grow: func(s Size, n int) []Size {
				const usualWidth = 64
				return configs(s, func(c *suite.Config) { m.setHeads(c, n/usualWidth, usualWidth) },
					func(c *suite.Config) { m.setHeads(c, c.NHead, 2*((n-1)/(2*c.NHead)+1)) }, func(c *suite.Config) { c.DModel = n })
			},
		},
	}
	if !m.Settings.Has("batch") {
		axes = append(axes, axis{
			name: "batch", far: FarBatch, share: 1.0 / 8, recipes: []recipe{plain, masked},
			of:   func(s Size) int { return s.Batch },
			grow: func(s Size, n int) []Size { s.Batch = n; return []Size{s} },
		})
	}
	if m.Settings.Has("seq") || c.Chunks != nil {
		return axes
	}

	length := func(s Size) int { return s.Length }
	// Every other kind of mask, sharp attention and dropout get a length of several tiles.
	axes = append(axes, axis{
		name: "length", far: 530, share: 1.0 / 16, slim: 2, of: length,
		grow: func(s Size, n int) []Size { return m.lengthened(s, 2, n, min(n, 70)) },
		recipes: []recipe{
			{masks: []string{"padding", "memory-padding"}}, {masks: []string{"causal-float", "memory-padding-float"}},
			{masks: []string{"left", "memory-left"}}, {masks: []string{"band", "memory-band"}},
			{masks: []string{"random-finite", "padding-float", "memory-random-finite"}}, {masks: []string{"heads", "holes", "memory-heads"}},
			{role: "-" + HardScores, weights: sharp(levelsOf(c).sharper)}, {role: "-train", configure: train},
		},
	})
	if c.HasCrossAttention() {
		axes = append(axes, axis{
			name: "memory length", far: FarLength, recipes: []recipe{plain, {masks: []string{"memory-padding", "memory-random"}}},
			of:   func(s Size) int { return s.Memory },
			grow: func(s Size, n int) []Size { return m.lengthened(s, 1, s.Length, n) },
		})
	}
	longest := []recipe{plain, masked}
	if c.IsHalf() { // an average of thousands of values would hide a wrong score
		longest[0].weights, longest[1].weights = peaked(c), peaked(c)
	}
	if further {
		longest = longest[1:]
	}
	return append(axes, axis{
		name: "length", far: FarLength, slim: 1, recipes: longest, of: length,
		grow: func(s Size, n int) []Size { return m.lengthened(s, 1, n, s.Memory) },
	})
}

// grown returns the sizes along an axis that the block allows and the budget covers, each twice the one before.
func (m *Maker) grown(from Size, a axis) []Size {
	at := func(n int) (Size, bool) {
		for _, s := range a.grow(from, n) {
			c := &s.Config
			if slices.ContainsFunc(c.Differences(from.Config), func(key string) bool { return !m.mayVary(key) }) {
				continue
			}
			if m.Fixes("dim_feedforward") && !m.FixedFeedForward { // then it is a multiple of d_model
				c.DimFeedforward = c.DimFeedforward * c.DModel / from.Config.DModel
			}
			if c.Validate() == nil {
				share := cmp.Or(a.share, 1)
				return s, s.Work() <= share*mostWork && s.Scores() <= share*mostScores && c.Parameters() <= max(from.Config.Parameters(), MostParameters)
			}
		}
		return from, false
	}
	far := a.far
	if strings.HasSuffix(a.name, "length") { // any length will do, so the longest one is sought
		far = sort.Search(far, func(n int) bool { _, fits := at(n + 1); return !fits })
	}
	var sizes []Size
	for n := far; n > a.of(from); n = min(n-1, (n+1)/2) {
		if s, fits := at(n); fits {
			sizes = append(sizes, s)
		}
	}
	slices.Reverse(sizes)
	return sizes
}

// setHeads gives a configuration that many heads of that width.
func (m *Maker) setHeads(c *suite.Config, heads, width int) {
	if c.NumKVHeads > 0 && m.mayVary("num_kv_heads") {
		c.NumKVHeads = max(1, heads*c.NumKVHeads/c.NHead)
	}
	if c.NHead, c.DModel = heads, heads*width; c.HeadDim > 0 {
		c.HeadDim = width
	}
}

// slimmed returns a size with a few narrow heads, if the block allows that. A long case then costs little.
func (m *Maker) slimmed(from Size, heads int) Size {
	width := narrowHead(from.Config, 4)
	if heads == 0 {
		return from
	}
	sizes := m.grown(from, axis{far: 1, of: func(Size) int { return 0 }, grow: func(s Size, _ int) []Size {
		m.setHeads(&s.Config, heads*s.Config.NHead/s.Config.KVHeads(), width)
		return []Size{s}
	}})
	return append(sizes, from)[0]
}

// lengthened returns a size with these lengths, unless the block is known not to take them.
func (m *Maker) lengthened(s Size, batch, length, memory int) []Size {
	c := &s.Config
	if s.Batch, s.Length, s.Memory = m.Settings.Batch(batch), length, length; c.HasCrossAttention() {
		s.Memory = memory
	}
	if m.MaxLength > 0 && max(s.Length, s.Memory) > m.MaxLength {
		return nil
	}
	if c.IsModel() {
		c.Context = max(c.Context, length+c.Generate)
	}
	return []Size{s}
}

// asTaken returns a recipe with only the masks that the block has answered a case with.
func (m *Maker) asTaken(size Size, r recipe, answered []*suite.Case) recipe {
	var kept []string
	for _, mask := range r.masks {
		masks, possible := m.masksFor(size.Config, append(slices.Clone(kept), mask))
		if !possible || !slices.Contains(masks, mask) {
			continue
		}
		wanted, causal := tensorfile.Tensors{}, !ofMemory(mask) && slices.ContainsFunc(masks, isCausal)
		for _, other := range masks {
			if ofMemory(other) == ofMemory(mask) {
				addMask(wanted, size, other)
			}
		}
		if slices.ContainsFunc(answered, func(c *suite.Case) bool { return hasMasksLike(c, wanted, causal) }) {
			kept = append(kept, mask)
		}
	}
	r.masks = kept
	return r
}

func hasMasksLike(c *suite.Case, masks tensorfile.Tensors, causal bool) bool {
	for name, mask := range masks {
		given := c.Inputs[name]
		if given == nil || len(given.Shape) != len(mask.Shape) || given.DType.IsFloat() != mask.DType.IsFloat() {
			return false
		}
	}
	return c.Config.Causal || !causal
}
