package onnxrun

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/tools/internal/onnxfile"
)

// usualOutputs are the names of the output that a reference's is, where several have its shape.
var usualOutputs = []string{"logits", "last_hidden_state", "output"}

// choose binds the file's inputs, and finds which output is the reference's. It does so only once.
func (f *File) choose(ctx context.Context, cases []*suite.Case) (err error) {
	if f.output != "" || len(cases) == 0 {
		return nil
	}
	if f.inputs, err = bind(f.Model.Inputs, cases); err != nil {
		return err
	}
	index := slices.IndexFunc(cases, func(c *suite.Case) bool { _, misfit := f.inputs.feed(c); return misfit == "" })
	if index < 0 {
		_, misfit := f.inputs.feed(cases[0])
		return errors.New("no case of the reference fits the file, since " + misfit + "; --inputs gives one that does")
	}
	c := cases[index]
	want, _ := c.Expect(suite.Output)

	var fitting, described []string
	for _, output := range f.Model.Outputs {
		if _, isFurther := c.Expect(suite.Output + "." + output.Name); isFurther {
			f.further = append(f.further, output.Name)
			continue
		}
		if described = append(described, output.String()); output.DType.IsFloat() && mayHave(output, want.Value.Shape) {
			fitting = append(fitting, output.Name)
		}
	}
	for _, name := range usualOutputs {
		if slices.Contains(fitting, name) {
			fitting = []string{name}
		}
	}
	switch len(fitting) {
	case 0:
		return fmt.Errorf("the reference's output has shape %v, and the file has none like it, only %s; --against-call says what the reference returns",
			want.Value.Shape, strings.Join(described[:min(len(described), 6)], ", "))
	case 1:
		f.output = fitting[0]
		return nil
	}

	answers, err := f.run(ctx, []*suite.Case{c}, request{Optimise: true, Outputs: fitting})
	if err != nil {
		return err
	}
	nearest := math.Inf(1)
	for i, name := range fitting {
		got := answers[0].Tensors[suite.Output+"."+name]
		if i == 0 {
			f.output, got = name, answers[0].Tensors[suite.Output]
		}
		if got.Shape.Equal(want.Value.Shape) && conformance.Gap(got.Data, want.Value.Data) < nearest {
			f.output, nearest = name, conformance.Gap(got.Data, want.Value.Data)
		}
	}
	return nil
}

// mayHave reports whether an output can have a shape. Exporters often declare the example's batch and length for an
// output in which they are free, so only the rank and the last axis count.
func mayHave(output onnxfile.Value, shape []int) bool {
	if last := len(shape) - 1; output.Axes != nil {
		return len(output.Axes) == len(shape) && (last < 0 || output.Axes[last].Size < 0 || output.Axes[last].Size == shape[last])
	}
	return true
}
