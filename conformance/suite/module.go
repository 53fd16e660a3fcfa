package suite

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/conformance/internal/tolerance"
	"github.com/torchparity/torchparity/goblock/arch"
	"github.com/torchparity/torchparity/goblock/tensor"
	"github.com/torchparity/torchparity/goblock/tensorfile"
)

// OfModule is what a case knows of a reference module, whose config says nothing to us.
type OfModule struct {
	Sizes
	Traits []Trait
	// Repeats names an earlier case whose answer this one must give again: whole, or for its last example alone.
	// With Options, which are optional arguments, it is that case with those added.
	Repeats string
	Options []string
	// Padded marks the padded positions along the output's first two axes. It is nil if there are none.
	Padded []bool
	// Steps are what the module computed on the way, in order. A large case has none.
	Steps []Step
}

// Has reports whether the case has a trait.
func (m *OfModule) Has(trait Trait) bool { return slices.Contains(m.Traits, trait) }

// Trait is something that the case of a reference module tries, in the words of a report's scope.
type Trait string

// The traits that a review acts on. It only lists the others.
const (
	NotCausal   Trait = "attention that is not causal"
	LeftPadding Trait = "padding on the left"
	SecondCall  Trait = "a second call"
	Alone       Trait = "an example alone"
	SharpScores Trait = "extreme scores"
	AsLoaded    Trait = "the weights as loaded"
)

// NotFiniteAtPadding tags a case in which the reference module itself gives NaN or infinity at padded positions.
const NotFiniteAtPadding = "not-finite-at-padding"

// addTraits migrates a reference module that was recorded with no traits. The names of its cases say them.
func (m *Manifest) addTraits() {
	if len(m.Cases) == 0 || m.Cases[0].Config.Layer != Reference || slices.ContainsFunc(m.Cases, func(e Entry) bool { return e.Traits != nil }) {
		return
	}
	of := func(name string) (traits []Trait) {
		for part, trait := range map[string]Trait{
			"right-padding": "padding", "left-padding": LeftPadding, "plain": NotCausal, "causal": "a causal mask",
			"bool-mask": "bool masks", "float-mask": "float masks", "memory-padding": "padding of the memory", "token-types": "token types",
			"large-values": "large activations", "large-scores": "extreme scores", "own-inputs": "your own inputs",
		} {
			if strings.Contains(name, part) {
				traits = append(traits, trait)
			}
		}
		slices.Sort(traits)
		return traits
	}
	for i, entry := range m.Cases {
		m.Cases[i].Traits = of(entry.Name)
	}
	for i, skipped := range m.Skipped {
		m.Skipped[i].Traits = of(skipped.Name)
	}
}

// Sizes are those of a case. One that the reference does not state is 0.
type Sizes struct {
	Batch       int `json:"batch"`
	Length      int `json:"length"`
	DModel      int `json:"d_model"`
	Heads       int `json:"heads"`
	HeadWidth   int `json:"head_width"`
	FeedForward int `json:"feedforward"`
}

// Step is one value inside a reference module. Only some of its sorted elements are kept, which is enough to
// recognise it under any name and in any layout.
type Step struct {
	Module string      `json:"module"`
	Source arch.Origin `json:"source"`
	// From lists the earlier steps that it was computed from.
	From []int `json:"from"`

	Count int `json:"-"`
	// OwnError is the reference's rounding error on it, in float32 or in the case's half precision.
	OwnError float64 `json:"-"`
	// Values are the elements that have these Ranks, from 0 for the lowest.
	Ranks  []int     `json:"-"`
	Values []float64 `json:"-"`
}

func readModule(stored tensorfile.Tensors, entry *Entry, output tensor.Shape) (*OfModule, error) {
	m := &OfModule{Sizes: entry.Sizes, Traits: entry.Traits, Repeats: entry.Repeats, Options: entry.Options}
	if padded := stored[entry.Name+".padded"]; padded != nil {
		read, err := tensorfile.Values[bool](padded)
		if err != nil || len(output) < 2 || !read.Shape.Equal(output[:2]) {
			return nil, errors.Join(err, fmt.Errorf("%s.padded does not fit the output", entry.Name))
		}
		m.Padded = read.Data
	}
	if len(entry.Steps) == 0 {
		return m, nil
	}
	// A row holds the count, the gap, the ranks and the values.
	sketches, err := readFinite(stored, entry.Name+".sketches")
	if err != nil {
		return nil, err
	}
	misfit := fmt.Errorf("%s.sketches does not fit the steps in the manifest", entry.Name)
	if shape := sketches.Shape; len(shape) != 2 || shape[0] != len(entry.Steps) || shape[1] < 4 || shape[1]%2 != 0 {
		return nil, misfit
	}
	for i, step := range entry.Steps {
		row := sketches.Data[i*sketches.Shape[1]:][:sketches.Shape[1]]
		ranks := row[2 : 1+len(row)/2]
		step.Count, step.Values = int(row[0]), row[2+len(ranks):]
		step.OwnError = tolerance.OwnError(Float32, step.Values, row[1])
		for _, rank := range ranks {
			if step.Ranks = append(step.Ranks, int(rank)); rank < 0 || rank >= row[0] {
				return nil, misfit
			}
		}
		for _, from := range step.From {
			if from < 0 || from >= i {
				return nil, misfit
			}
		}
		m.Steps = append(m.Steps, step)
	}
	return m, nil
}
