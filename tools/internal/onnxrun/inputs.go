package onnxrun

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/tensor"
	"github.com/torchparity/torchparity/goblock/tensorfile"
	"github.com/torchparity/torchparity/tools/internal/onnxfile"
)

// binding says where each of a file's inputs comes from.
type binding struct {
	inputs []onnxfile.Value
	// arguments holds the reference's argument for each input. One that has none is given its usual value.
	arguments map[string]string
	decoding  *decoding // nil unless the file has a past
}

// meanings are what the names of inputs and arguments say, in the order tried, and in which models take them.
var meanings = []struct {
	name    string
	pattern *regexp.Regexp
}{
	{"cache", regexp.MustCompile(`^past|^cache_[kv]|(key|value)_cache|(conv|ssm|recurrent)_state`)},
	{"switch", regexp.MustCompile(`^use_cache|logits_to_keep`)},
	{"positions", regexp.MustCompile(`position|^pos(_ids)?$`)},
	{"decoder mask", regexp.MustCompile(`^(decoder|dec|tgt).*mask`)},
	{"decoder ids", regexp.MustCompile(`^(decoder|dec|tgt|target).*(ids|tokens)`)},
	{"mask", regexp.MustCompile(`mask`)},
	{"types", regexp.MustCompile(`type|segment`)},
	{"ids", regexp.MustCompile(`ids$|^idx$|token`)},
}

var customaryOrder = []string{"ids", "", "mask", "types", "decoder ids", "decoder mask", "positions"}

func meaningOf(name string) string {
	for _, m := range meanings {
		if m.pattern.MatchString(plain(name)) {
			return m.name
		}
	}
	return ""
}

// suffix is what exporters add to keep a name unique.
var suffix = regexp.MustCompile(`[.:]\d+$`)

func plain(name string) string { return strings.ToLower(suffix.ReplaceAllString(name, "")) }

// bind pairs a file's inputs with the arguments in some cases: by name, then by what the names mean, and then by
// kind and shape, in the customary order.
func bind(inputs []onnxfile.Value, cases []*suite.Case) (*binding, error) {
	examples, names := map[string][]*tensorfile.Tensor{}, []string{}
	for _, c := range cases {
		for _, name := range c.Inputs.Names() {
			if examples[name] = append(examples[name], c.Inputs[name]); len(examples[name]) == 1 {
				names = append(names, name)
			}
		}
	}
	slices.SortStableFunc(names, func(a, b string) int {
		return cmp.Compare(slices.Index(customaryOrder, meaningOf(a)), slices.Index(customaryOrder, meaningOf(b)))
	})

	b, free := &binding{inputs: inputs, arguments: map[string]string{}}, slices.Clone(names)
	fitting := func(input onnxfile.Value, name string) bool {
		return slices.ContainsFunc(examples[name], func(t *tensorfile.Tensor) bool { return fits(input, t.Shape) })
	}
	alike := func(input onnxfile.Value, name string) bool {
		t := examples[name][0]
		return t.DType.IsFloat() == input.DType.IsFloat() && (input.Axes == nil || len(input.Axes) == len(t.Shape))
	}
	mayBe := func(input onnxfile.Value, name string) bool {
		own, theirs := meaningOf(input.Name), meaningOf(name)
		return own == "" || theirs == "" && !hasUsualValue(input)
	}
	for _, pairs := range []func(onnxfile.Value, string) bool{
		func(input onnxfile.Value, name string) bool { return input.Name == name },
		func(input onnxfile.Value, name string) bool { return plain(input.Name) == plain(name) },
		func(input onnxfile.Value, name string) bool {
			return meaningOf(name) != "" && meaningOf(name) == meaningOf(input.Name) && (input.Axes == nil || len(input.Axes) == len(examples[name][0].Shape))
		},
		func(input onnxfile.Value, name string) bool {
			return mayBe(input, name) && alike(input, name) && fitting(input, name)
		},
		func(input onnxfile.Value, name string) bool { return mayBe(input, name) && alike(input, name) },
	} {
		for _, input := range inputs {
			index := slices.IndexFunc(free, func(name string) bool { return pairs(input, name) })
			if b.arguments[input.Name] == "" && index >= 0 {
				b.arguments[input.Name] = free[index]
				free = slices.Delete(free, index, index+1)
			}
		}
	}

	var described []string
	for _, name := range names {
		described = append(described, fmt.Sprintf("%s %s %v", name, examples[name][0].DType, examples[name][0].Shape))
	}
	for _, input := range inputs {
		if b.arguments[input.Name] == "" && !hasUsualValue(input) {
			return nil, fmt.Errorf("the file takes %s, and the reference is called with nothing like it, only with %s; "+
				"--inputs gives the reference other arguments, and --against-call calls it another way", input, strings.Join(described, ", "))
		}
	}
	return b, nil
}

// fits reports whether an input takes a shape.
func fits(input onnxfile.Value, shape tensor.Shape) bool {
	return input.Axes == nil || slices.EqualFunc(input.Axes, shape, func(axis onnxfile.Axis, size int) bool { return axis.Size < 0 || axis.Size == size })
}

// feed returns a case's inputs by the file's names, or else says why the file cannot take the case.
func (b *binding) feed(c *suite.Case) (fed tensorfile.Tensors, misfit string) {
	if c.Config.Chunks != nil && b.decoding == nil {
		return nil, "the file has no past that it takes and gives"
	}
	fed = tensorfile.Tensors{}
	taken := map[string]bool{}
	for _, input := range b.inputs {
		name := b.arguments[input.Name]
		t := c.Inputs[name]
		switch taken[name] = true; {
		case t == nil && !hasUsualValue(input):
			return nil, "the file needs " + input.Name + ", and the case has none"
		case t == nil:
			t = usualValue(input, c)
		case isInverted(input.Name, name):
			t = inverted(t)
		}
		if !fits(input, t.Shape) {
			return nil, "the file takes only " + input.String()
		}
		fed[input.Name] = t
		if t.DType.IsFloat() && t.DType != tensorfile.Float64 {
			fed[input.Name] = t.As(tensorfile.Float32) // NumPy has no bfloat16
		}
	}
	for _, name := range c.Inputs.Names() {
		if !taken[name] && !isIdle(name, c.Inputs[name]) {
			return nil, "the file takes no " + name
		}
	}
	return fed, ""
}

// isInverted reports whether one of two masks marks padding, as torch.nn's do, and the other the real tokens.
func isInverted(input, argument string) bool {
	marksPadding := func(name string) bool { return strings.Contains(plain(name), "pad") }
	return marksPadding(input) && argument == "attention_mask" || marksPadding(argument) && plain(input) == "attention_mask"
}

func inverted(mask *tensorfile.Tensor) *tensorfile.Tensor {
	values, err := tensorfile.Values[float64](mask)
	if err != nil {
		return tensorfile.Unreadable(mask.DType, mask.Shape, err)
	}
	other := tensor.New[bool](values.Shape...)
	for i, value := range values.Data {
		other.Data[i] = value == 0
	}
	return tensorfile.From(other)
}

// idleValue returns the value with which a mask hides nothing, or token types are all the first.
func idleValue(name string) int64 {
	if strings.HasSuffix(plain(name), "attention_mask") || plain(name) == "input_mask" || plain(name) == "mask" {
		return 1
	}
	return 0
}

// isIdle reports whether an argument is the same as none, so that a file without it can take the case.
func isIdle(name string, t *tensorfile.Tensor) bool {
	if len(t.Shape) == 0 { // an option, which an export has built in
		return true
	}
	values, err := tensorfile.Values[float64](t)
	meaning := meaningOf(name)
	return err == nil && (meaning == "types" || strings.HasSuffix(meaning, "mask")) &&
		!slices.ContainsFunc(values.Data, func(value float64) bool { return value != float64(idleValue(name)) })
}

// hasUsualValue reports whether an input is one that a model does without, or works out by itself.
func hasUsualValue(input onnxfile.Value) bool {
	switch meaningOf(input.Name) {
	case "cache":
		mayBeEmpty := slices.ContainsFunc(input.Axes[min(len(input.Axes), 1):], func(axis onnxfile.Axis) bool { return axis.Size <= 0 })
		return mayBeEmpty || strings.Contains(input.Name, "state") // which starts at zero
	case "switch":
		return true
	case "positions":
		return !input.DType.IsFloat() && len(input.Axes) <= 2
	case "types", "mask", "decoder mask":
		return len(input.Axes) == 2
	}
	return false
}

// usualValue returns an empty cache, positions from 0, a mask that hides nothing, or zeros.
func usualValue(input onnxfile.Value, c *suite.Case) *tensorfile.Tensor {
	meaning := meaningOf(input.Name)
	batch, length := sizeOf(c, strings.HasPrefix(meaning, "decoder") || meaning == "positions")
	shape := make([]int, len(input.Axes))
	for i, axis := range input.Axes {
		switch {
		case axis.Size >= 0:
			shape[i] = axis.Size
		case meaning == "switch":
			shape[i] = 1
		case i == 0 && len(shape) > 1:
			shape[i] = batch
		case meaning != "cache":
			shape[i] = length
		}
	}
	values := tensor.New[int64](shape...)
	for i := range values.Data {
		if values.Data[i] = idleValue(input.Name); meaning == "positions" {
			values.Data[i] = int64(i % shape[max(len(shape)-1, 0)])
		}
	}
	return tensorfile.From(values)
}

// sizeOf returns the batch and the length of a case's sequence, or of its decoder's if that is wanted and there is one.
func sizeOf(c *suite.Case, ofDecoder bool) (batch, length int) {
	rank := map[string]int{"": 1, "ids": 2}
	if ofDecoder {
		rank["decoder ids"] = 3
	}
	best := 0
	for _, name := range c.Inputs.Names() {
		if shape := c.Inputs[name].Shape; len(shape) > 1 && rank[meaningOf(name)] > best {
			best, batch, length = rank[meaningOf(name)], shape[0], shape[1]
		}
	}
	return batch, length
}

// remarks says what is not plain from the inputs' names.
func (b *binding) remarks() (notes, untried []string) {
	var pairs, usual []string
	for _, input := range b.inputs {
		switch name := b.arguments[input.Name]; {
		case name == "":
			usual = append(usual, input.Name)
		case isInverted(input.Name, name):
			pairs = append(pairs, input.Name+" is the opposite of "+name)
		case name != input.Name:
			pairs = append(pairs, input.Name+" is "+name)
		}
	}
	if pairs != nil {
		notes = append(notes, "Of the file's inputs and the reference's arguments, "+strings.Join(pairs, ", ")+".")
	}
	if usual != nil {
		notes = append(notes, "The reference is not given "+andMore(usual)+", so the file got what stands for none, such as positions from 0 or an empty cache.")
	}
	if usual = slices.DeleteFunc(usual, func(name string) bool { return meaningOf(name) == "cache" && b.decoding != nil }); len(usual) > 0 {
		untried = append(untried, "other values of "+andMore(usual))
	}
	return notes, untried
}

// decoding tells run_onnx.py how to feed a sequence to a file in pieces.
type decoding struct {
	// Past gives, for each input of the cache, the output that the next piece gets there.
	Past map[string]string `json:"past"`
	// Roles says what each other input gets: its "piece", all tokens "so far", or a "switch" that is on after the first piece.
	Roles map[string]string `json:"roles"`
}

var (
	present = regexp.MustCompile(`^present|^new|^updated|^past|cache|_state`)
	// ofCache matches what a name says besides which part of the cache it is.
	ofCache = regexp.MustCompile(`past|present|new|updated|key_values|out(put)?|[._]`)
)

// decodingOf pairs the inputs of a file's cache with its outputs: by name, or else in order. It is nil if it cannot.
func decodingOf(model *onnxfile.Model, output string) *decoding {
	d := &decoding{Past: map[string]string{}, Roles: map[string]string{}}
	var pasts, presents []string
	for _, input := range model.Inputs {
		switch meaning := meaningOf(input.Name); {
		case meaning == "cache":
			pasts = append(pasts, input.Name)
		case meaning == "mask":
			d.Roles[input.Name] = "so far"
		case meaning != "switch":
			d.Roles[input.Name] = "piece"
		case input.Name == "use_cache_branch":
			d.Roles[input.Name] = "switch"
		}
	}
	for _, given := range model.Outputs {
		if given.Name != output && present.MatchString(plain(given.Name)) {
			presents = append(presents, given.Name)
		}
	}
	if len(pasts) == 0 || len(pasts) != len(presents) {
		return nil
	}
	for i, past := range pasts {
		isPair := func(name string) bool {
			return ofCache.ReplaceAllString(name, "") == ofCache.ReplaceAllString(past, "")
		}
		if named := slices.IndexFunc(presents, isPair); named >= 0 {
			i = named
		}
		d.Past[past] = presents[i]
	}
	return d
}
