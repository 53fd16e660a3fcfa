package reference

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"math"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/torchparity/torchparity/conformance/internal/judge"
	"github.com/torchparity/torchparity/conformance/internal/list"
	"github.com/torchparity/torchparity/conformance/suite"
)

// keyParts gives, for a fault, what GGUF's keys for that setting have in their names in every architecture.
var keyParts = map[string]string{
	"rope-base": "rope.freq_base", "rope-scaling": "rope.scaling", "norm-eps-value": "epsilon",
	"sliding-window": "sliding_window", "soft-cap": "softcapping", "attention-scale": "attention.scale",
}

// fieldNames gives a config's usual name for the end of a key, where the two differ.
var fieldNames = map[string]string{
	"expert_used_count": "num_experts_per_tok", "expert_weights_scale": "routed_scaling_factor", "layer_norm_rms_epsilon": "rms_norm_eps",
}

// actsUnseen matches the keys that no tensor's shape bears out. An architecture may borrow any other for a size of its own.
var actsUnseen = regexp.MustCompile(`window|chunk|scale|cap|eps|clamp|clip|alpha|beta`)

// reportMetadata adds to each finding the keys that set its step. It also compares numbers with the config's
// directly, since no case may be long enough to show a wrong window, and rounding can hide one expert too many.
func (a *against) reportMetadata(metadata map[string]string) {
	const fitted, stored = 0.02, 1e-6 // how near a number comes by a fit, and in float32
	architecture := metadata["general.architecture"] + "."
	keys := list.Keep(slices.Sorted(maps.Keys(metadata)), func(key string) bool { return strings.HasPrefix(key, architecture) })
	var named []string
	for i, f := range a.account.Findings {
		part := keyParts[f.ID]
		if part == "" {
			continue
		}
		own := list.Keep(keys, func(key string) bool { return strings.Contains(key, part) })
		if f.Value != nil && slices.ContainsFunc(own, func(key string) bool { return isNear(metadata[key], *f.Value, fitted) }) {
			// A key counts in every layer, though rounding may hide it in some.
			f.Summary, f.Layer = strings.TrimSuffix(f.Summary, ", in "+f.Layer+" only"), ""
		}
		entries := strings.Join(list.Map(own, func(key string) string { return key + " = " + metadata[key] }), ", ")
		f.Summary += "; the file has " + cmp.Or(entries, "no "+architecture+part+" key")
		a.account.Findings[i], named = f, append(named, own...)
	}
	var config map[string]any
	a.Trouble = cmp.Or(a.Trouble, json.Unmarshal(a.planned[0].Config.Reference, &config))
	for _, key := range keys {
		field := strings.TrimPrefix(path.Ext(key), ".")
		if fieldNames[field] == "" && !actsUnseen.MatchString(field) {
			continue
		}
		field = cmp.Or(fieldNames[field], field)
		got, err := strconv.ParseFloat(metadata[key], 64)
		want, isNumber := config[field].(float64)
		if err == nil && isNumber && !isNear(metadata[key], want, stored) && !slices.Contains(named, key) {
			a.report(judge.Finding{
				ID: judge.MetadataDiffers, Kind: judge.KindBug, Stage: suite.Output, Size: judge.NoNumber, Value: &got,
				Summary:     fmt.Sprintf("the file has %s = %s, and the config has %s = %v", key, metadata[key], field, want),
				Explanation: "The runtime builds the model from the file's metadata.", Fix: "Convert the checkpoint again, or set that key.",
			})
		}
	}
}

func isNear(text string, want, share float64) bool {
	got, err := strconv.ParseFloat(text, 64)
	return err == nil && math.Abs(got-want) <= share*math.Abs(want)
}
