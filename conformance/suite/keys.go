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

// Kind is a fact about a key of config.json.
type Kind string

// The kinds. A key that is neither Design nor Size says how a model is run.
const (
	Design   Kind = "design"   // it changes the architecture, so that a block runs other lines for it
	Size     Kind = "size"     // it changes the architecture, and the same lines serve
	OfModel  Kind = "model"    // only a model of tokens has it
	positive Kind = "positive" // 0 would silently mean the default
)

// key is one field of Config, as its tags describe it.
type key struct {
	name  string
	index []int
	kinds []string
	// optional is set for a key that is left out at its default, which is the first of any choices.
	optional bool
	choices  []string
	// with lists the keys that bring this one along: a block that is asked for one of those must know it.
	with []string
}

// keys lists the keys of config.json, in the order of Config's fields.
var keys = func() (all []key) {
	for _, field := range reflect.VisibleFields(reflect.TypeFor[Config]()) {
		if name, options, _ := strings.Cut(field.Tag.Get("json"), ","); name != "" && name != Reference {
			words := func(tag string) []string { return strings.Fields(field.Tag.Get(tag)) }
			all = append(all, key{name, field.Index, words("is"), options != "", words("oneof"), words("with")})
			if name == "dtype" {
				all[len(all)-1].choices = tolerance.FinestFirst()
			}
		}
	}
	return all
}()

func findKey(name string) (key, bool) {
	index := slices.IndexFunc(keys, func(k key) bool { return k.name == name })
	return keys[max(index, 0)], index >= 0
}

func (k key) is(kind Kind) bool { return slices.Contains(k.kinds, string(kind)) }

func (k key) of(c *Config) reflect.Value { return reflect.ValueOf(c).Elem().FieldByIndex(k.index) }

func keysWhere(keep func(key) bool) (names []string) {
	for _, k := range keys {
		if keep(k) {
			names = append(names, k.name)
		}
	}
	return names
}

// Keys returns the keys of config.json that are of any of these kinds or, with none, all that can be set.
func Keys(kinds ...Kind) []string {
	return keysWhere(func(k key) bool { return k.name != "protocol" && (kinds == nil || slices.ContainsFunc(kinds, k.is)) })
}

// Set changes one key of config.json, given as text. The lengths of chunks are joined by "+".
func (c *Config) Set(name, value string) error {
	k, known := findKey(name)
	if !known {
		return fmt.Errorf("unknown setting %q; the keys are %s", name, strings.Join(Keys(), ", "))
	}
	field := k.of(c)
	parsed, err := parseValue(k.choices, value, field.Interface())
	if err == nil && k.is(positive) && reflect.ValueOf(parsed).IsZero() {
		err = errors.New("must be above 0")
	}
	if err != nil {
		return fmt.Errorf("%s=%q: %w", name, value, err)
	}
	if field.Set(reflect.ValueOf(parsed)); k.optional && len(k.choices) > 0 && value == k.choices[0] {
		field.SetZero()
	}
	return nil
}

// Without returns c with some keys left out.
func (c Config) Without(names ...string) Config {
	for _, k := range keys {
		if slices.Contains(names, k.name) {
			k.of(&c).SetZero()
		}
	}
	return c
}

// Value returns the value that config.json holds for a key, or its zero value if it is left out.
func (c Config) Value(name string) any {
	k, _ := findKey(name)
	return k.of(&c).Interface()
}

// parseValue reads text as a value of the same type as like.
func parseValue(choices []string, text string, like any) (any, error) {
	switch like.(type) {
	case string:
		if len(choices) > 0 && !slices.Contains(choices, text) {
			return nil, fmt.Errorf("must be one of %s", strings.Join(choices, ", "))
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
	return keysWhere(func(k key) bool {
		return k.optional && !k.of(&c).IsZero() || k.name == "layer" && !c.IsLayer() ||
			k.name == "activation" && c.Activation != "relu" && c.Activation != "gelu"
	})
}

// Design is equal for configurations that a block is likely to run through the same lines.
func (c Config) Design() string {
	design := fmt.Sprint(c.Layer, c.NormFirst)
	for _, name := range c.Extensions() {
		if k, _ := findKey(name); k.is(Design) {
			word, _ := c.Value(name).(string)
			design += " " + name + word
		}
	}
	return design
}

// Differences returns the keys at which two configurations differ.
func (c Config) Differences(other Config) []string {
	return keysWhere(func(k key) bool { return !reflect.DeepEqual(k.of(&c).Interface(), k.of(&other).Interface()) })
}

// resolved returns c with the values in force where keys are left out.
func (c Config) resolved() Config {
	c.NumKVHeads, c.HeadDim, c.RopeBase = c.KVHeads(), c.HeadWidth(), c.RotaryBase()
	c.NumDecoderLayers, c.IgnoreIndex = c.DecoderLayers(), new(c.IgnoredTarget())
	c.LR, c.Beta1, c.Beta2, c.AdamEps = c.Adam()
	return c
}
