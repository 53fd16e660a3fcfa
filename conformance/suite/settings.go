package suite

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/conformance/internal/list"
)

// ErrSettings is in every error that other settings would mend, so that a caller can say where its users give them.
var ErrSettings = errors.New("settings")

// Settings are some keys of config.json, batch, seq, and whatever keys the
// command adds. The zero Settings sets nothing.
type Settings struct {
	given  []string // keys, in the order given
	values map[string]string
}

// ParseSettings reads "key=value,key=value". Keys in extra belong to the calling command, which
// reads them with Int or Float.
func ParseSettings(text string, extra ...string) (Settings, error) {
	s := Settings{values: map[string]string{}}
	for pair := range strings.SplitSeq(text, ",") {
		if strings.TrimSpace(pair) == "" {
			continue
		}
		key, value, found := strings.Cut(pair, "=")
		if !found {
			return Settings{}, fmt.Errorf("%w: %q is not key=value", ErrSettings, pair)
		}
		key, value = strings.TrimSpace(key), strings.TrimSpace(value)
		if s.Has(key) {
			return Settings{}, fmt.Errorf("%w: %s is given twice", ErrSettings, key)
		}
		if err := checkSetting(key, value, extra); err != nil {
			return Settings{}, fmt.Errorf("%w: %w", ErrSettings, err)
		}
		s.given = append(s.given, key)
		s.values[key] = value
	}
	return s, nil
}

func checkSetting(key, value string, extra []string) error {
	switch {
	case key == "batch" || key == "seq":
		if count, err := parseCount(value); err != nil || count == 0 {
			return fmt.Errorf("%s=%q: must be a whole number, 1 or more", key, value)
		}
		return nil
	case isKey(key):
		return new(Config).Set(key, value)
	case slices.Contains(extra, key):
		return nil
	}
	known := slices.Concat(Keys(), []string{"batch", "seq"}, extra)
	return fmt.Errorf("unknown key %q; the keys are %s", key, strings.Join(known, ", "))
}

// With returns the settings with one more, unless its key was given already. The value must suit the key.
func (s Settings) With(key string, value any) Settings {
	if s.Has(key) {
		return s
	}
	more := Settings{append(slices.Clone(s.given), key), map[string]string{key: fmt.Sprint(value)}}
	maps.Copy(more.values, s.values)
	return more
}

// Values returns the settings as JSON values, for a program that is not written in Go.
func (s Settings) Values() map[string]any {
	c, values := s.Apply(Default()), map[string]any{}
	for _, key := range s.given {
		if isKey(key) {
			values[key] = c.Value(key)
		} else if count, err := parseCount(s.values[key]); err == nil {
			values[key] = count
		}
	}
	return values
}

// Keys returns the keys that were given, in their order.
func (s Settings) Keys() []string { return slices.Clone(s.given) }

// Has reports whether a key was given.
func (s Settings) Has(key string) bool { return slices.Contains(s.given, key) }

// Value returns a key's value as it was given, or "".
func (s Settings) Value(key string) string { return s.values[key] }

// Batch returns the batch size given, or fallback.
func (s Settings) Batch(fallback int) int {
	size, _ := parseCount(s.values["batch"]) // checked when parsed
	return cmp.Or(size, fallback)
}

// Seq returns the sequence length given, or fallback.
func (s Settings) Seq(fallback int) int {
	length, _ := parseCount(s.values["seq"]) // checked when parsed
	return cmp.Or(length, fallback)
}

// Int returns a key's value as a count, or fallback when it was not given.
func (s Settings) Int(key string, fallback int) (int, error) { return number(s, key, fallback) }

// Float returns a key's value as a number, or fallback when it was not given.
func (s Settings) Float(key string, fallback float64) (float64, error) {
	return number(s, key, fallback)
}

func number[T int | float64](s Settings, key string, fallback T) (T, error) {
	if !s.Has(key) {
		return fallback, nil
	}
	value, err := parseValue(nil, s.values[key], fallback)
	if err != nil {
		return 0, fmt.Errorf("%w: %s=%q: %w", ErrSettings, key, s.values[key], err)
	}
	return value.(T), nil
}

// String returns the settings as ParseSettings takes them.
func (s Settings) String() string {
	pairs := list.Map(s.given, func(key string) string { return key + "=" + s.values[key] })
	return strings.Join(pairs, ",")
}

// Apply returns base with the settings in place. Giving num_layers or final_norm turns a layer into
// its stack, and a change of layer brings that layer's usual settings, unless they are given too:
// gpt is causal and pre-norm, with GELU and a final norm. Call Validate on the result.
func (s Settings) Apply(base Config) Config {
	c := base
	layer := cmp.Or(s.values["layer"], base.Layer)
	if s.Has("num_layers") || s.Has("final_norm") {
		layer = cmp.Or(stacks[layer], layer)
	}
	if layer != base.Layer {
		c = c.as(layer)
	}
	for _, key := range s.given {
		if key != "layer" && isKey(key) {
			_ = c.Set(key, s.values[key]) // checked when parsed
		}
	}
	if !s.Has("causal") && len(c.Chunks) > 0 {
		c.Causal = true
	}
	if !s.Has("norm_first") && (s.Has("branch_norm") && c.BranchNorm != "" || s.Has("parallel") && c.Parallel != "") {
		c.NormFirst = true
	}
	if !s.Has("experts_per_token") && c.ExpertsPerToken == 0 {
		c.ExpertsPerToken = min(2, c.NumExperts)
	}
	return c
}

// Match reports whether c already has every setting given. It does not look at batch and seq, nor at a reference module.
func (s Settings) Match(c Config) bool {
	if c.Layer == Reference {
		return !s.Has("dtype") || s.Value("dtype") == c.DType
	}
	want := s.Apply(c)
	return want.Layer == c.Layer && !slices.ContainsFunc(want.resolved().Differences(c.resolved()), s.Has)
}

// Cover reports whether c needs only keys that every adapter knows, or that the settings name or bring along.
func (s Settings) Cover(c Config) bool {
	if c.Layer == BERT && c.TypeVocabSize == 0 && !s.Has("type_vocab_size") {
		return false // protocol 1 promises a BERT its token types
	}
	return !slices.ContainsFunc(c.Extensions(), func(name string) bool {
		k, _ := findKey(name)
		return !s.Has(name) && !slices.ContainsFunc(k.with, s.Has)
	})
}

func isKey(name string) bool {
	_, known := findKey(name)
	return known
}

var stacks = map[string]string{Encoder: EncoderStack, Decoder: DecoderStack}

// as returns c as another kind of layer, with the settings that kind usually has.
func (c Config) as(layer string) Config {
	c.Layer = layer
	if c.IsLayer() {
		c.NumLayers, c.FinalNorm = 0, false
		return c
	}
	c.NumLayers = cmp.Or(c.NumLayers, 1)
	switch layer {
	case Transformer:
		c.FinalNorm = true
	case GPT:
		c.NormFirst, c.FinalNorm, c.BatchFirst, c.Causal, c.Activation = true, true, true, true, "gelu"
	case Seq2Seq:
		c.NormFirst, c.FinalNorm, c.BatchFirst, c.Causal = true, true, true, true
	case BERT:
		c.NormFirst, c.FinalNorm, c.BatchFirst, c.Causal, c.Activation = false, false, true, false, "gelu"
		c.TypeVocabSize = cmp.Or(c.TypeVocabSize, 2)
	}
	return c
}
