package onnxrun

import (
	"regexp"
	"slices"

	"github.com/torchparity/torchparity/tools/internal/onnxfile"
)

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
