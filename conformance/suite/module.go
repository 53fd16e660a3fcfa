package suite

import (
	"errors"
	"fmt"

	"github.com/torchparity/torchparity/conformance/internal/tolerance"
	"github.com/torchparity/torchparity/goblock/arch"
	"github.com/torchparity/torchparity/goblock/tensor"
	"github.com/torchparity/torchparity/goblock/tensorfile"
)

// OfModule is what a case knows of a reference module, whose config says nothing to us.
type OfModule struct {
	Sizes
	// Padded marks the padded positions along the output's first two axes. It is nil if there are none.
	Padded []bool
	// Steps are what the module computed on the way, in order. A large case has none.
	Steps []Step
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
	// Ends names the layer whose result it is. Only a few cases say so, and have the Whole of that result.
	Ends  string                 `json:"ends,omitempty"`
	Whole tensor.Tensor[float64] `json:"-"`

	Count int `json:"-"`
	// OwnError is the reference's rounding error on it, in float32 or in the case's half precision.
	OwnError float64 `json:"-"`
	// Values are the elements that have these Ranks, from 0 for the lowest.
	Ranks  []int     `json:"-"`
	Values []float64 `json:"-"`
}

func readModule(stored tensorfile.Tensors, entry *Entry, output tensor.Shape) (*OfModule, error) {
	m := &OfModule{Sizes: entry.Sizes}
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
		if step.Ends != "" {
			if step.Whole, err = readFinite(stored, fmt.Sprint(entry.Name, ".step.", i)); err != nil {
				return nil, err
			}
		}
		m.Steps = append(m.Steps, step)
	}
	return m, nil
}
