package pyclass

import (
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/arch"
)

// description is what Python saw of a class.
type description struct {
	// Config has the constructor's claims in place of what was seen.
	Config suite.Config `json:"config"`
	// Seen is what the class computes. A plain layer is compared with less than that.
	Seen             suite.Config           `json:"seen"`
	AnotherDesign    bool                   `json:"another_design"`
	Sources          map[string]arch.Origin `json:"sources"`
	OffsetGains      []string               `json:"offset_gains"`
	GivenTables      bool                   `json:"given_tables"`
	Varies           []string               `json:"varies"`
	FixedFeedForward bool                   `json:"fixed_feedforward"`
	// Narrow has the widths at which the class was examined, if those are not the ones demanded.
	Narrow      map[string]int           `json:"narrow"`
	Built       string                   `json:"built"`
	WeightMap   []conformance.WeightRole `json:"weight_map"`
	Parameters  [2]int                   `json:"parameters"`
	Counts      []parameterCount         `json:"counts"`
	Heads       []headCount              `json:"heads"`
	Masks       []string                 `json:"masks"`
	IdleMasks   []string                 `json:"idle_masks"`
	OnlyLength  int                      `json:"only_length"`
	MaxLength   int                      `json:"max_length"`
	Training    training                 `json:"training"`
	Dropout     dropout                  `json:"dropout"`
	Checks      checks                   `json:"checks"`
	Environment suite.Environment        `json:"environment"`
	Upcasts     bool                     `json:"upcasts"`
	Untried     []string                 `json:"untried"`
	Notes       []string                 `json:"notes"`
}

// reviewOptions settles what the class is compared with: what it was found to be, but for what --set demands.
func (d description) reviewOptions(name string, options conformance.ReviewOptions) (conformance.ReviewOptions, error) {
	settings := options.Settings
	config := d.reference(settings)
	if err := config.Validate(); err != nil {
		return options, fmt.Errorf("%s cannot be compared with PyTorch: %w", name, err)
	}
	if err := d.checkShapes(name, config); err != nil {
		return options, err
	}
	if d.OnlyLength > 0 {
		options.Settings = settings.With("seq", d.OnlyLength)
	}
	inTraining := d.Dropout.findings(config, d.Training)
	module := &conformance.Module{
		Config:           config,
		Varies:           d.Varies,
		FixedFeedForward: d.FixedFeedForward,
		Built:            d.Built,
		Untried:          d.Untried,
		Design:           designOf(config, d.AnotherDesign),
		Sources:          d.Sources,
		Environment:      d.Environment,
		WeightMap:        d.WeightMap,
		Parameters:       d.Parameters[0],
		Harmless:         d.Parameters[0] - d.Parameters[1],
		Causal:           d.Config.Causal && config.Causal && !slices.Contains(d.Varies, "causal"),
		MaxLength:        d.MaxLength,
		Measured:         d.Training.checklist(append(inTraining, d.Checks.inTraining()...)),
		Findings:         append(d.findings(), inTraining...),
		Notes:            d.notes(settings),
	}
	for _, key := range slices.Sorted(maps.Keys(d.Narrow)) {
		module.Narrow = module.Narrow.With(key, d.Narrow[key])
	}
	if module.Design.Adapted = d.adaptations(); !d.AnotherDesign {
		module.Constructor = constructor(config)
	}
	if slices.Contains(d.Varies, "context") {
		module.MaxLength = 0 // it is built again for a longer case
	} else if config.Positions != "" {
		module.Varies = append(module.Varies, "context") // no weight depends on it
	}
	if d.Training.hasGradients() {
		module.Varies = append(module.Varies, "gradients")
	}
	d.Checks.addTo(module)
	options.Module = module
	return options, nil
}

// reference returns the configuration that the class should equal.
func (d description) reference(settings suite.Settings) suite.Config {
	config := d.Config
	config.Dropout = 0
	if !config.IsLayer() && config.NormFirst && config.Layer != suite.BERT {
		config.FinalNorm = true
	}
	config.BatchFirst, config.Causal = config.BatchFirst || config.IsModel(), config.Causal || config.HasHead()
	return settings.Apply(config)
}

// checkShapes refuses a class that has no place for the reference's matrices. What else differs is left to the review.
func (d description) checkShapes(name string, reference suite.Config) error {
	shapes := func(c suite.Config) map[string]string {
		found := map[string]string{"layer": c.Layer}
		for _, p := range c.Model().Params() {
			if !p.Bias && !slices.Contains([]arch.Role{arch.Normaliser, arch.HeadNorm, arch.Gate, arch.Logits}, p.Role) {
				found[p.Path] = p.Shape.String()
			}
		}
		return found
	}
	if maps.Equal(shapes(d.Config), shapes(reference)) {
		return nil
	}
	var differences []string
	for _, key := range d.Config.Differences(reference) {
		if slices.Contains(suite.Keys(suite.Design, suite.Size), key) {
			differences = append(differences, fmt.Sprintf("%s %#v, and --set asks for %#v", key, d.Config.Value(key), reference.Value(key)))
		}
	}
	return fmt.Errorf("%s was built with %s: change --set, or build it so with --new", name, strings.Join(differences, "; "))
}

// adaptations lists what was done to the reference's weights on their way into the class. A checkpoint needs the same.
func (d description) adaptations() (done []string) {
	if len(d.OffsetGains) > 0 {
		done = append(done, "the class multiplies by 1 + w, so 1 was taken from "+some(d.OffsetGains))
	}
	var rearranged []string
	for _, role := range d.WeightMap {
		if strings.Contains(role.Source, "(rearranged)") {
			rearranged = append(rearranged, role.Name)
		}
	}
	if rearranged != nil {
		done = append(done, "the class keeps its features in another order, so these were rearranged: "+some(rearranged))
	}
	return done
}

func some(names []string) string {
	if len(names) > 3 {
		return fmt.Sprintf("%s and %d more", strings.Join(names[:3], ", "), len(names)-3)
	}
	return strings.Join(names, ", ")
}

func (d description) notes(settings suite.Settings) []string {
	notes := d.Notes
	if d.Narrow != nil {
		notes = append(notes, fmt.Sprintf("Training and any cache were tried in a narrower build, of d_model %d.", d.Narrow["d_model"]))
	}
	if d.Upcasts {
		notes = append(notes, "The class casts to float32 inside, which loses nothing in a model of float32 or less. "+
			"The float64 cases were run with those casts lifted.")
	}
	if !d.Config.BatchFirst && !d.Config.IsModel() && !settings.Has("batch_first") && !slices.Contains(d.Varies, "batch_first") {
		notes = append(notes, "The class reads its input as (sequence, batch, features). "+
			"If it is meant to take the batch first, add --set batch_first=true.")
	}
	var meant suite.Settings
	for _, key := range d.Seen.Extensions() {
		if !d.AnotherDesign && !settings.Has(key) && d.Seen.Value(key) != d.Config.Value(key) && slices.Contains(suite.Keys(suite.Design), key) {
			meant = meant.With(key, d.Seen.Value(key))
		}
	}
	if meant.Keys() != nil {
		notes = append(notes, fmt.Sprintf("If the class is meant to depart from torch.nn's layer as it does, add --set %s.", meant))
	}
	return append(notes, callNotes(d.GivenTables, d.Masks)...)
}

// callNotes says what the review made for the class's forward.
func callNotes(givenTables bool, masks []string) (notes []string) {
	if givenTables {
		notes = append(notes, "RoPE's tables were made by the review, so the code that makes yours was not checked.")
	}
	for _, mask := range masks {
		notes = append(notes, "Mask argument "+mask+".")
	}
	return notes
}

// headCount is how many heads the constructor was given, and how many then attended.
type headCount struct {
	Given int `json:"given"`
	Found int `json:"found"`
}

// parameterCount is the size of the class at two values of an argument, of which one should give more.
type parameterCount struct {
	Argument string `json:"argument"`
	More     int    `json:"more"`
	Fewer    int    `json:"fewer"`
}

func finding(id, stage string, size float64, format string, values ...any) conformance.Finding {
	return conformance.Finding{ID: id, Stage: stage, Size: conformance.Number(size), Summary: fmt.Sprintf(format, values...)}
}

// findings judges what no case shows: the class against its own arguments.
func (d description) findings() []conformance.Finding {
	var findings []conformance.Finding
	for _, heads := range d.Heads {
		if heads.Given != heads.Found {
			findings = append(findings, finding("head-count", "self_attn", math.NaN(),
				"the class is given %d heads, and attends with %d", heads.Given, heads.Found))
		}
	}
	for _, count := range d.Counts {
		if count.More <= count.Fewer {
			findings = append(findings, finding("argument-ignored", count.Argument, math.NaN(),
				"%s is not followed: the value that asks for more parameters gives %d, and the other %d", count.Argument, count.More, count.Fewer))
		}
	}
	if len(d.IdleMasks) > 0 {
		findings = append(findings, finding("mask-ignored", "self_attn", math.NaN(),
			"forward's %s has no effect in any form", strings.Join(d.IdleMasks, " and ")))
	}
	return findings
}

// words are the usual names of some settings. The others are written as their keys say.
var words = map[string]string{
	"activation=relu": "ReLU", "activation=gelu": "GELU", "activation=gelu_tanh": "tanh GELU", "activation=silu": "SiLU",
	"activation=relu_squared": "squared ReLU", "activation=swiglu": "SwiGLU", "activation=geglu": "GeGLU",
	"activation=geglu_tanh": "tanh GeGLU", "activation=reglu": "ReGLU",
	"norm=rms": "RMSNorm", "norm_gain=offset": "gains of 1 + w", "norm_gain=none": "norms with no weights",
	"branch_norm=sandwich": "sandwich norms", "branch_norm=after": "norms only after the branches",
	"parallel=shared": "parallel branches with one norm", "parallel=separate": "parallel branches with two norms",
	"qk_norm=head": "QK-norm by head", "qk_norm=whole": "QK-norm over all heads",
	"rope=halves": "RoPE by halves", "rope=neighbours": "RoPE by neighbours",
	"score_bias=alibi": "ALiBi", "score_bias=relative": "a relative bias", "score_bias=relative_causal": "a causal relative bias",
	"routing=plain": "shares that are not renormalised", "bias=false": "no biases",
}

// isBuiltSize lists the sizes that say how small a class was built, and nothing of its design.
var isBuiltSize = []string{"layer", "num_layers", "vocab_size", "context", "type_vocab_size", "head_dim"}

// designOf puts a configuration into words, and into the settings that demand it.
func designOf(c suite.Config, isAnother bool) *conformance.Design {
	keys := slices.DeleteFunc(c.Extensions(), func(key string) bool {
		return slices.Contains(isBuiltSize, key) || key == "activation" || !slices.Contains(suite.Keys(suite.Design, suite.Size), key)
	})
	kind := map[bool]string{true: "a pre-norm ", false: "a post-norm "}[c.NormFirst] + kinds[c.Layer]
	set := suite.Settings{}.With("layer", c.Layer)
	if c.Layer == suite.Attention {
		kind = kinds[c.Layer]
	} else {
		keys, set = slices.Insert(keys, 0, "activation"), set.With("norm_first", c.NormFirst)
	}
	if c.BranchNorm != "" {
		kind = "a " + kinds[c.Layer]
	}
	if !c.Bias && c.Biases == "" {
		keys = append(keys, "bias")
	}
	if c.NumKVHeads > 0 {
		set = set.With("nhead", c.NHead)
	}

	var named, all []string
	for _, key := range keys {
		set = set.With(key, c.Value(key))
		word, known := words[fmt.Sprint(key, "=", c.Value(key))]
		if !known {
			word = strings.TrimSuffix(fmt.Sprint(strings.ReplaceAll(key, "_", " "), " ", c.Value(key)), " true")
		}
		if all = append(all, word); slices.Contains(suite.Keys(suite.Design), key) && key != "biases" {
			named = append(named, word)
		}
	}
	all = append(all, fmt.Sprintf("%d heads of width %d", c.NHead, c.HeadWidth()))
	if c.Layer != suite.Attention {
		all = append(all, fmt.Sprint("eps ", c.LayerNormEps))
	}
	if c.Causal {
		all, set = append(all, "causal"), set.With("causal", true)
	}
	design := &conformance.Design{Line: kind + ": " + strings.Join(all, ", "), Set: set.String()}
	if isAnother {
		design.Name = strings.TrimSuffix(kind+" with "+strings.Join(named, ", "), " with ")
	}
	return design
}

var kinds = map[string]string{
	suite.Encoder: "layer", suite.Decoder: "layer with cross-attention", suite.Attention: "self-attention alone",
	suite.EncoderStack: "stack", suite.DecoderStack: "stack with cross-attention", suite.Transformer: "encoder and decoder",
	suite.GPT: "language model", suite.BERT: "encoder of tokens", suite.Seq2Seq: "encoder and decoder of tokens",
}

// constructor writes c as the nearest call of torch.nn.
func constructor(c suite.Config) string {
	kind := "Encoder"
	if c.HasCrossAttention() {
		kind = "Decoder"
	}
	python := map[bool]string{true: "True", false: "False"}
	call := fmt.Sprintf("nn.Transformer%sLayer(d_model=%d, nhead=%d, dim_feedforward=%d, activation=%q, "+
		"layer_norm_eps=%g, batch_first=%s, norm_first=%s, bias=%s)",
		kind, c.DModel, c.NHead, c.DimFeedforward, c.Activation,
		c.LayerNormEps, python[c.BatchFirst], python[c.NormFirst], python[c.Bias])
	if c.IsLayer() {
		return call
	} else if c.HasEncoder() {
		depths := fmt.Sprintf("Transformer(num_encoder_layers=%d, num_decoder_layers=%d, ", c.NumLayers, c.DecoderLayers())
		return strings.Replace(call, "TransformerDecoderLayer(", depths, 1)
	}
	norm := "None"
	if c.FinalNorm {
		norm = fmt.Sprintf("nn.LayerNorm(%d, eps=%g)", c.DModel, c.LayerNormEps)
	}
	return fmt.Sprintf("nn.Transformer%s(%s, num_layers=%d, norm=%s)", kind, call, c.NumLayers, norm)
}
