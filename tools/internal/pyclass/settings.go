package pyclass

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/suite"
)

// valueKeys are the settings that, beside shapeKeys, one built class cannot change from case to case.
var valueKeys = []string{
	"nhead", "activation", "layer_norm_eps", "norm_first", "batch_first", "bias", "final_norm", "tie_weights",
	"positions", "scale_embeddings", "norm", "rope", "rope_base",
}

// forOneBuild makes the settings of the first recorded case demands, and keeps the cases that share them.
func forOneBuild(options conformance.ReviewOptions) (conformance.ReviewOptions, error) {
	if len(options.Cases) == 0 {
		return options, nil
	}
	first, err := fields(options.Cases[0].Config)
	if err != nil {
		return options, err
	}
	keys, demands := slices.Concat(shapeKeys, valueKeys), options.Settings.String()
	for _, key := range keys {
		if value, written := first[key]; written && !options.Settings.Has(key) {
			demands += fmt.Sprintf(",%s=%s", key, strings.Trim(string(value), `"`))
		}
	}
	options.Cases = slices.DeleteFunc(slices.Clone(options.Cases), func(c *suite.Case) bool {
		other, err := fields(c.Config)
		return err != nil || slices.ContainsFunc(keys, func(key string) bool { return !slices.Equal(first[key], other[key]) })
	})
	options.Settings, err = suite.ParseSettings(demands)
	return options, err
}

// typed returns the settings as JSON values, for the constructor.
func typed(settings suite.Settings) (map[string]any, error) {
	written, err := fields(settings.Apply(suite.Default()))
	values := map[string]any{}
	for _, key := range settings.Keys() {
		switch value, ok := written[key]; {
		case ok:
			values[key] = value
		case key == "tie_weights": // left out of config.json when false
			values[key] = false
		case key == "seq":
			values[key] = settings.Seq(0)
		}
	}
	return values, err
}

// fields returns the keys that config.json would hold.
func fields(config suite.Config) (map[string]json.RawMessage, error) {
	text, err := json.Marshal(config)
	if err != nil {
		return nil, err
	}
	var values map[string]json.RawMessage
	err = json.Unmarshal(text, &values)
	return values, err
}
