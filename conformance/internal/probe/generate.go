package probe

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/torchparity/torchparity/conformance/internal/tolerance"
	"github.com/torchparity/torchparity/conformance/suite"
)

// The largest cases that are made. The spec holds a case's weights, and a few copies of one attention's
// scores or of one hidden layer, in float64.
const (
	mostMade     = 500e6
	mostElements = 1 << 26
	mostLayers   = 1024
)

// LongLength is the length above which masks and scores take most of the time, so that batches are kept small.
const LongLength = 256

// Generate returns ordinary cases with the maker's settings, which vary in whatever those leave open.
// A fixed maker's configuration is given.
func (m *Maker) Generate(fixed suite.Config) ([]*suite.Case, error) {
	configs := m.configurations(fixed)
	dtypes := tolerance.Names()
	if c := configs[0]; c.IsHalf() {
		dtypes = []string{c.DType}
	}
	var cases []*suite.Case
	for index, c := range configs {
		size := m.sized(c)
		if err := size.validate(); err != nil {
			return nil, err
		}
		recipes := slices.DeleteFunc(m.ordinary(c), func(r recipe) bool {
			_, _, possible := m.configure(c, r)
			return !possible
		})
		// Large cases take turns at the recipes, and only the plain one has dense weights.
		share := len(recipes)
		if size.Large() {
			share = min(share, max(2, 12/len(configs)))
		}
		for turn := range share {
			r := recipes[(index*share+turn)%len(recipes)]
			r.dense = !size.Large() || r.role == Plain || size.Work()*float64(share*len(configs)) < 2e9
			for _, size.Config.DType = range dtypes {
				for _, p := range m.make(size, GeneratedGroup, r) {
					cases = append(cases, p.Case)
				}
			}
		}
	}
	if len(cases) == 0 {
		return nil, fmt.Errorf("no case can have the settings %s", m.Settings)
	}
	return cases, nil
}

func (m *Maker) ordinary(c suite.Config) []recipe {
	masked := func(role string, masks ...string) recipe { return recipe{role: role, masks: masks} }
	recipes := []recipe{
		{role: Plain},
		masked("causal", "causal"),
		masked("padding", "padding", "memory-padding"),
		masked("finite", "random-finite", "memory-random-finite"),
		masked("heads", "heads", "memory-heads"),
		{role: "train", configure: train},
		masked("all-masks", usualMasks...),
		{role: "eval-p", configure: func(c *suite.Config) { c.Dropout = 0.1 }},
		masked("causal-float", "causal-float"),
		masked("bool", "random", "memory-random"),
		masked("padding-float", "padding-float", "memory-padding-float"),
		{role: "other-eps", configure: otherEps},
		{role: "no-bias", configure: func(c *suite.Config) { c.Bias = !c.Bias }},
	}
	if c.HasCrossAttention() {
		recipes = append(recipes, masked("memory-padding", "memory-padding"))
	}
	if c.Rope != "" {
		recipes = append(recipes, recipe{role: "rope-base", configure: func(c *suite.Config) { c.RopeBase = 500 }})
	}
	if m.Fixed && c.Window > 3 { // a class's own window may be longer than any case
		recipes = append(recipes, recipe{role: "short-window", configure: func(c *suite.Config) { c.Window = 3 }})
	}
	if m.Fixed && c.ScoreCap > 0 {
		recipes = append(recipes, recipe{role: "low-cap", configure: func(c *suite.Config) { c.ScoreCap = 1 }})
	}
	if m.Fixed && c.NumKVHeads == 0 && c.NHead%2 == 0 {
		recipes = append(recipes, recipe{role: "key-heads", configure: func(c *suite.Config) { c.NumKVHeads = c.NHead / 2 }})
	}
	if m.Fixed { // a program is asked for gradients only when the settings say so
		differentiate := func(c *suite.Config) { c.Gradients = true }
		// One comes early, since a large block gets only the first few recipes.
		recipes = slices.Insert(recipes, 1, recipe{role: "gradients", configure: differentiate})
		recipes = append(recipes, recipe{role: "gradients-masked", masks: usualMasks, configure: differentiate})
	}
	if c.Gradients || c.Generate > 0 {
		return recipes
	}
	small, smallEmbeddings := nearEps(c)
	return slices.Insert(recipes, 3,
		recipe{role: "tiny-variance", inputs: small, weights: smallEmbeddings},
		recipe{role: "large-scores", weights: sharp(levelsOf(c).sharp)})
}

// configurations returns a configuration for each choice of the main settings that may vary.
func (m *Maker) configurations(fixed suite.Config) []suite.Config {
	configs := []suite.Config{fixed}
	if !m.Fixed {
		configs[0] = m.usual()
	}
	vary := func(key string, applies bool, change func(*suite.Config)) {
		for _, from := range configs {
			c := from
			if change(&c); applies && m.mayVary(key) && c.Differences(from) != nil {
				configs = append(configs, c)
			}
		}
	}
	first := configs[0]
	vary("layer", !first.IsModel(), func(c *suite.Config) {
		c.Layer = map[string]string{suite.Encoder: suite.Decoder, suite.EncoderStack: suite.DecoderStack}[c.Layer]
	})
	// The settings of a GPT or a BERT follow from its name, unless a class takes them as arguments.
	open := !first.IsModel() || m.Fixed
	vary("norm_first", open, func(c *suite.Config) { c.NormFirst = !c.NormFirst })
	vary("final_norm", open && !first.IsLayer(), func(c *suite.Config) { c.FinalNorm = !c.FinalNorm })
	vary("activation", open, otherActivation)
	vary("batch_first", !first.IsModel(), func(c *suite.Config) { c.BatchFirst = !c.BatchFirst })
	vary("tie_weights", first.Layer == suite.GPT, func(c *suite.Config) { c.TieWeights = !c.TieWeights })
	for i := range configs {
		if !m.Fixed {
			m.fillSizes(&configs[i])
		}
	}
	return configs
}

// usual returns a pre-norm GELU layer, or the model that the settings imply, with the settings in place.
func (m *Maker) usual() suite.Config {
	s, base := m.Settings, suite.Default()
	base.Dropout, base.Activation, base.NormFirst = 0, "gelu", true
	if !s.Has("layer") && slices.ContainsFunc(suite.Keys(suite.OfModel), s.Has) {
		base.Layer, base.NumLayers, base.FinalNorm, base.Causal = suite.GPT, 1, true, true
	}
	return s.Apply(base)
}

// fillSizes chooses the sizes that were not given: small ones, or the usual ones for a given d_model.
func (m *Maker) fillSizes(c *suite.Config) {
	choose := func(key string, size *int, value int) {
		if !m.Settings.Has(key) {
			*size = value
		}
	}
	heads := fewestHeads(*c) * cmp.Or(c.NumKVHeads, 2)
	if m.Settings.Has("d_model") {
		choices := slices.DeleteFunc([]int{c.DModel / 64, heads, 3, 2, c.NumKVHeads}, func(n int) bool {
			return n < 2 || c.DModel%n != 0 || n%max(c.NumKVHeads, 1) != 0
		})
		heads = append(choices, 1)[0]
	}
	choose("nhead", &c.NHead, heads)
	choose("d_model", &c.DModel, narrowHead(*c, 6)*c.NHead)
	if choose("dim_feedforward", &c.DimFeedforward, c.DModel+10); m.Settings.Has("d_model") {
		choose("dim_feedforward", &c.DimFeedforward, 4*c.DModel)
	}
	if !c.IsLayer() {
		choose("num_layers", &c.NumLayers, 2)
	}
	if c.IsModel() {
		choose("vocab_size", &c.VocabSize, 29)
		choose("context", &c.Context, m.sized(*c).Length+c.Generate+4)
	}
}

// fewestHeads returns how many heads, or heads for each key head, can show every fault. ALiBi has a further rule
// for numbers that are no power of two.
func fewestHeads(c suite.Config) int {
	if c.ScoreBias == "alibi" {
		return 3
	}
	return 2
}

// narrowHead returns a width for a small head. RoPE needs enough frequencies to tell its base from a scaling, and
// an even number of features to turn.
func narrowHead(c suite.Config, usual int) int {
	if c.Rope == "" {
		return usual
	}
	for width := 16; width < 256; width += 2 {
		if turned := int(cmp.Or(c.RoPEFraction, 1) * float64(width)); turned >= 8 && turned%2 == 0 {
			return width
		}
	}
	return usual
}

// Narrow gives a configuration a few narrow heads.
func Narrow(c *suite.Config) {
	width := narrowHead(*c, 6)
	if c.NHead, c.NumKVHeads = fewestHeads(*c), min(c.NumKVHeads, 2); c.NumKVHeads == 2 {
		c.NHead, width = 2*c.NHead, narrowHead(*c, 4)
	}
	if c.DModel = c.NHead * width; c.HeadDim > 0 {
		c.HeadDim = narrowHead(*c, 4)
	}
}

func (m *Maker) sized(c suite.Config) Size {
	maxLength := m.MaxLength
	if c.Context > 0 {
		maxLength = c.Context - c.Generate
	}
	longest := cmp.Or(maxLength, 7)
	size := Size{Config: c, Batch: m.Settings.Batch(3), Length: m.Settings.Seq(min(5, longest))}
	if size.Length > LongLength {
		size.Batch = m.Settings.Batch(2)
	}
	if c.Chunks != nil && !m.Settings.Has("seq") {
		size.Length = total(c.Chunks)
	}
	// seq is the length of memory too, for a block whose buffers have one length.
	if size.Memory = size.Length; c.HasCrossAttention() {
		size.Memory = m.Settings.Seq(min(7, longest))
	}
	return size
}

func total(lengths []int) int {
	sum := 0
	for _, length := range lengths {
		sum += length
	}
	return sum
}

func (s Size) validate() error {
	c := s.Config
	if err := c.Validate(); err != nil {
		return err
	}
	tokens, d := float64(s.Batch)*float64(s.Length), float64(c.DModel)
	projections := 4 * d * float64(c.NHead) * float64(c.HeadWidth())
	parameters := float64(max(c.NumLayers+c.NumDecoderLayers, 1))*(projections+2*d*float64(c.DimFeedforward)*float64(max(c.NumExperts, 1))) +
		d*(float64(c.VocabSize)+float64(c.Context)+float64(c.TypeVocabSize))
	widest := max(float64(c.NHead)*float64(s.Length), float64(max(c.DimFeedforward, c.DModel, c.VocabSize)))
	switch {
	case c.IsHalf() && (c.Generate > 0 || c.Optimizer != ""):
		return errors.New("in half precision rounding may change a greedy token or a run of training, so generate and optimizer cannot be judged; chunks and gradients can")
	case max(c.NumLayers, c.NumDecoderLayers, c.NumExperts, c.Generate) > mostLayers:
		return fmt.Errorf("cases are made with at most %d layers, experts or generated tokens", mostLayers)
	case parameters > mostMade || float64(c.Parameters()) > mostMade:
		return fmt.Errorf("cases are made with at most %.0f million parameters; record larger ones with dump", mostMade/1e6)
	case tokens*widest > mostElements:
		return fmt.Errorf("cases are made with at most %d values in one tensor; lower batch or seq", mostElements)
	case c.Chunks != nil && total(c.Chunks) != s.Length:
		return fmt.Errorf("the chunks add up to %d, and seq is %d", total(c.Chunks), s.Length)
	case c.IsModel() && (s.Length < 1 || s.Length+c.Generate > c.Context):
		return errors.New("seq, with any generated tokens, must fit in context")
	}
	return nil
}
