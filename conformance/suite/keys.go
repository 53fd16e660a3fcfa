package suite

import (
	"errors"
	"fmt"
	"math"
	"reflect"
	"slices"
	"strconv"
	"strings"

	"github.com/torchparity/torchparity/conformance/internal/tolerance"
)

// basicKeys is how many of Config's fields, from the first, every config.json holds.
const basicKeys = 14

// keys lists the keys of config.json, in the order of Config's fields.
var keys = func() []string {
	var names []string
	for field := range reflect.TypeFor[Config]().Fields() {
		name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
		names = append(names, name)
	}
	return names
}()

// choices lists the values of each key that takes a word.
var choices = map[string][]string{
	"layer":       {Encoder, Decoder, EncoderStack, DecoderStack, Transformer, GPT, BERT},
	"activation":  {"relu", "gelu", "gelu_tanh", "swiglu"},
	"dtype":       tolerance.Names(),
	"positions":   {"learned", "sinusoidal", "none"},
	"norm":        {"layer", "rms"},
	"rope":        {"none", "halves", "neighbours"},
	"layer_scale": {"none", "channel", "scalar"},
	"loss":        {"none", "cross_entropy"},
	"optimizer":   {"none", "adam", "adamw"},
	"schedule":    {"constant", "inverse_sqrt"},
}

// positive lists the keys for which 0 would silently mean the default.
var positive = []string{
	"num_layers", "num_decoder_layers", "rope_base", "num_kv_heads", "head_dim", "lr", "beta1", "beta2", "adam_eps",
}

// Set changes one key of config.json, given as text. The lengths of chunks are joined by "+".
func (c *Config) Set(key, value string) error {
	index := slices.Index(keys, key)
	if index < 0 {
		return fmt.Errorf("unknown setting %q; the keys are %s", key, strings.Join(keys[1:], ", "))
	}
	parsed, err := parseValue(key, value, reflect.ValueOf(c).Elem().Field(index).Interface())
	if err == nil && slices.Contains(positive, key) && reflect.ValueOf(parsed).IsZero() {
		err = errors.New("must be above 0")
	}
	if err != nil {
		return fmt.Errorf("%s=%q: %w", key, value, err)
	}
	if _, isWord := parsed.(string); isWord && index >= basicKeys && value == choices[key][0] {
		parsed = "" // an optional key's first choice is its default
	}
	reflect.ValueOf(c).Elem().Field(index).Set(reflect.ValueOf(parsed))
	return nil
}

// parseValue reads text as a value of the same type as like.
func parseValue(key, text string, like any) (any, error) {
	switch like.(type) {
	case string:
		if !slices.Contains(choices[key], text) {
			return nil, fmt.Errorf("must be one of %s", strings.Join(choices[key], ", "))
		}
		return text, nil
	case bool:
		value, err := strconv.ParseBool(text)
		if err != nil {
			return nil, errors.New("must be true or false")
		}
		return value, nil
	case float64:
		value, err := strconv.ParseFloat(text, 64)
		if err != nil || !(value >= 0) || math.IsInf(value, 0) {
			return nil, errors.New("must be a finite number, 0 or more")
		}
		return value, nil
	case *int64:
		value, err := strconv.ParseInt(text, 10, 64)
		if err != nil {
			return nil, errors.New("must be a whole number")
		}
		return &value, nil
	case []int:
		var lengths []int
		for part := range strings.SplitSeq(text, "+") {
			length, err := parseCount(part)
			if err != nil {
				return nil, errors.New("must be lengths joined by +, such as 3+1+2")
			}
			lengths = append(lengths, length)
		}
		return lengths, nil
	default:
		return parseCount(text)
	}
}

func parseCount(text string) (int, error) {
	count, err := strconv.ParseUint(text, 10, 31)
	if err != nil {
		return 0, fmt.Errorf("must be a whole number from 0 to %d", math.MaxInt32)
	}
	return int(count), nil
}

// Extensions returns the keys at which c goes beyond a single torch.nn layer with ReLU or GELU, run forward.
func (c Config) Extensions() []string {
	var used []string
	if !c.IsLayer() {
		used = append(used, "layer")
	}
	if c.Activation != "relu" && c.Activation != "gelu" {
		used = append(used, "activation")
	}
	fields := reflect.ValueOf(c)
	for index := basicKeys; index < len(keys); index++ {
		if !fields.Field(index).IsZero() {
			used = append(used, keys[index])
		}
	}
	return used
}

// get returns the value in force for a key, with defaults resolved.
func (c Config) get(key string) any {
	ignored := c.IgnoredTarget()
	c.NumKVHeads, c.HeadDim, c.RopeBase = c.KVHeads(), c.HeadWidth(), c.RotaryBase()
	c.NumDecoderLayers, c.IgnoreIndex = c.DecoderLayers(), &ignored
	c.LR, c.Beta1, c.Beta2, c.AdamEps = c.Adam()
	return reflect.ValueOf(c).Field(slices.Index(keys, key)).Interface()
}

// Differences returns the keys at which two configurations differ.
func (c Config) Differences(other Config) []string {
	mine, theirs := reflect.ValueOf(c), reflect.ValueOf(other)
	var different []string
	for index, key := range keys {
		if !reflect.DeepEqual(mine.Field(index).Interface(), theirs.Field(index).Interface()) {
			different = append(different, key)
		}
	}
	return different
}
