package pyclass

import (
	"cmp"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/suite"
)

// description is what Python saw of a class.
type description struct {
	// Config has the constructor's claims in place of what was seen.
	Config           suite.Config             `json:"config"`
	Varies           []string                 `json:"varies"`
	FixedFeedForward bool                     `json:"fixed_feedforward"`
	Built            string                   `json:"built"`
	WeightMap        []conformance.WeightRole `json:"weight_map"`
	Parameters       int                      `json:"parameters"`
	Counts           []parameterCount         `json:"counts"`
	Heads            []headCount              `json:"heads"`
	Masks            []string                 `json:"masks"`
	IdleMasks        []string                 `json:"idle_masks"`
	OnlyLength       int                      `json:"only_length"`
	MaxLength        int                      `json:"max_length"`
	Training         training                 `json:"training"`
	Dropout          dropout                  `json:"dropout"`
	Pieces           []pieces                 `json:"pieces"`
	Upcasts          bool                     `json:"upcasts"`
	Untried          []string                 `json:"untried"`
	Notes            []string                 `json:"notes"`
}

// shapeKeys are the settings that decide which weights there are, and their shapes. A case cannot be put to
// a class that differs in one of them.
var shapeKeys = []string{
	"layer", "d_model", "dim_feedforward", "num_layers", "vocab_size", "context", "num_kv_heads", "head_dim",
	"num_experts", "layer_scale",
}

// reviewOptions settles what the class is compared with: what it was found to be, but for what --set demands.
func (d description) reviewOptions(name string, options conformance.ReviewOptions) (conformance.ReviewOptions, error) {
	settings := options.Settings
	if err := d.checkVariants(name, settings); err != nil {
		return options, err
	}
	config := d.reference(settings)
	if err := d.checkShapes(name, config); err != nil {
		return options, err
	}
	if err := config.Validate(); err != nil {
		return options, fmt.Errorf("%s cannot be compared with PyTorch: %w", name, err)
	}
	if d.OnlyLength > 0 && !settings.Has("seq") {
		var err error
		if options.Settings, err = suite.ParseSettings(fmt.Sprintf("%s,seq=%d", settings, d.OnlyLength)); err != nil {
			return options, err
		}
	}
	inTraining := d.Dropout.findings(config, d.Training)
	module := &conformance.Module{
		Config:           config,
		Varies:           d.Varies,
		FixedFeedForward: d.FixedFeedForward,
		Built:            d.Built,
		Untried:          d.Untried,
		Constructor:      constructor,
		WeightMap:        d.WeightMap,
		Parameters:       d.Parameters,
		Causal:           d.Config.Causal && config.Causal && !slices.Contains(d.Varies, "causal"),
		MaxLength:        d.MaxLength,
		Measured:         d.Training.checklist(inTraining),
		Findings:         append(d.findings(), inTraining...),
		Notes:            d.notes(settings),
	}
	if slices.Contains(d.Varies, "context") {
		module.MaxLength = 0 // it is built again for a longer case
	} else if config.Positions != "" {
		module.Varies = append(module.Varies, "context") // no weight depends on it
	}
	if d.Training.hasGradients() {
		module.Varies = append(module.Varies, "gradients")
	}
	if len(d.Dropout.Calls) > 0 {
		module.Modes = append(module.Modes, "train")
	}
	if len(d.Pieces) > 0 {
		module.Modes = append(module.Modes, "cache")
	}
	options.Module = module
	return options, nil
}

// reference returns the configuration that the class should equal.
func (d description) reference(settings suite.Settings) suite.Config {
	config := d.Config
	config.Dropout = 0
	config.Norm = "" // unless --set asks for RMSNorm, keeping the mean is a finding
	if !config.IsLayer() && config.NormFirst {
		config.FinalNorm = true
	}
	if config.IsModel() {
		config.BatchFirst, config.Causal = true, true
	}
	return settings.Apply(config)
}

// checkVariants refuses a class that is one of the variants of the block which --set did not ask for.
func (d description) checkVariants(name string, settings suite.Settings) error {
	var asked []string
	unasked := false
	for _, variant := range []struct {
		key   string
		value any
		is    bool
	}{
		{"norm", d.Config.Norm, d.Config.Norm != ""},
		{"activation", d.Config.Activation, d.Config.Activation == "swiglu"},
		{"rope", d.Config.Rope, d.Config.Rope != ""},
		{"num_kv_heads", d.Config.NumKVHeads, d.Config.NumKVHeads > 0},
		{"head_dim", d.Config.HeadDim, d.Config.HeadDim > 0},
		{"layer_scale", d.Config.LayerScale, d.Config.LayerScale != ""},
	} {
		if variant.is && !settings.Has(variant.key) {
			asked = append(asked, fmt.Sprintf("%s=%v", variant.key, variant.value))
			unasked = unasked || variant.key != "norm"
		}
	}
	if !unasked {
		return nil
	}
	return fmt.Errorf("%s is a variant of PyTorch's block. If it is meant to be, say so with --set %s",
		name, strings.TrimPrefix(settings.String()+","+strings.Join(asked, ","), ","))
}

// checkShapes refuses a class that has no place for the reference's weights.
func (d description) checkShapes(name string, reference suite.Config) error {
	var sides [2]map[string]json.RawMessage
	for i, config := range []suite.Config{d.Config, reference} {
		// As widths, so that only another number of heads, which needs no other weights, is left to the review.
		config.NumKVHeads, config.HeadDim = config.KVHeads()*config.HeadWidth(), config.NHead*config.HeadWidth()
		var err error
		if sides[i], err = fields(config); err != nil {
			return err
		}
	}
	for _, key := range shapeKeys {
		found, wanted := cmp.Or(string(sides[0][key]), "none"), cmp.Or(string(sides[1][key]), "none")
		if found == wanted {
			continue
		}
		if key == "num_kv_heads" || key == "head_dim" {
			key = "projections, by its heads and " + key + ", of width"
		}
		return fmt.Errorf("%s was built with %s %s, and --set asks for %s: change --set, or build it so with --new", name, key, found, wanted)
	}
	return nil
}

func (d description) notes(settings suite.Settings) []string {
	notes := slices.Concat(d.Notes, d.cacheNotes())
	if d.Upcasts {
		notes = append(notes, "The class casts to float32 inside, which loses nothing in a model of float32 or less. "+
			"The float64 cases were run with those casts lifted.")
	}
	if !d.Config.BatchFirst && !d.Config.IsModel() && !settings.Has("batch_first") && !slices.Contains(d.Varies, "batch_first") {
		notes = append(notes, "The class reads its input as (sequence, batch, features). "+
			"If it is meant to take the batch first, add --set batch_first=true.")
	}
	if d.Config.Norm != "" && !settings.Has("norm") {
		notes = append(notes, "If RMSNorm is what the class is meant to have, add --set norm=rms.")
	}
	if d.Dropout.Unfamiliar != "" {
		notes = append(notes, "Train mode was not compared with eval mode: the class is random there in a way that is no dropout ("+d.Dropout.Unfamiliar+").")
	}
	for _, mask := range d.Masks {
		notes = append(notes, "Mask argument "+mask+".")
	}
	return notes
}
