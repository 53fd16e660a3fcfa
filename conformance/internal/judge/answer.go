// Package judge holds what every check and review shares: an answer, its one comparison with what is expected, and
// the findings. Package conformance gives its types their public names.
package judge

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/arch"
	"github.com/torchparity/torchparity/goblock/tensor"
)

// Implementation is anything under test: goblock, a Go function, a program, another PyTorch.
type Implementation interface {
	// Run returns one Answer for each case, in order. Trouble with one case belongs in that case's Answer. An error
	// means that it stopped: any answers beside it are still judged, and a zero Answer is a case that it did not reach.
	Run(ctx context.Context, cases []*suite.Case) ([]Answer, error)
}

// Answer is what an implementation made of one case.
type Answer struct {
	// Tensors holds "output" and, by name, any stages and gradients.
	Tensors map[string]tensor.Tensor[float64]
	// Others are the Tensors that a class gave for the same masks, put to it in other ways, by way. The worst is judged.
	Others map[string]map[string]tensor.Tensor[float64]
	// DType is the dtype in which "output" was answered.
	DType string
	// Skip, if not empty, says why the case does not apply.
	Skip string
	// Err is what went wrong. It fails the case.
	Err error
	// Raised is the line of a class that Err came from.
	Raised arch.Origin
	// Sign is what further calls of a class showed about Err, if anything.
	Sign Sign
	// Log is the end of what a program printed. It is shown when the answer cannot be compared.
	Log string
	// Unread names the weights that the implementation never asked for.
	Unread []string
}

// IsGiven reports whether the implementation reached the case.
func (a Answer) IsGiven() bool { return a.Tensors != nil || a.Skip != "" || a.Err != nil }

// Sign is a fact about an error of a class, by which a limit is told from a fault.
type Sign string

// The signs.
const (
	Stated      Sign = "stated"   // it is a raise or an assert of the class's own, which read no values
	OutOfMemory Sign = "memory"   // an allocation failed
	InBackward  Sign = "backward" // the forward pass ran
	OfDType     Sign = "dtype"    // the same call runs in float32
	OfBuild     Sign = "build"    // the plainest call of that build fails too
	OfLength    Sign = "length"   // shorter sequences run, and longer ones fail too
	OfBatch     Sign = "batch"    // smaller batches run, and larger ones fail too
	OfMask      Sign = "mask"     // the same call runs with no mask
)

// Status is the outcome of one case or one tensor.
type Status string

// The statuses.
const (
	Passed  Status = "pass"
	Failed  Status = "fail"
	Skipped Status = "skip"
)

// Ending is the way in which a planned case of a review ended.
type Ending string

// The endings. Only the first two can fail a review.
const (
	Judged   Ending = "judged"   // the block answered
	Raised   Ending = "raised"   // it ended in an error that marks no limit
	Declined Ending = "declined" // it said that it does not take the case
	Limited  Ending = "limit"    // it ended in an error that marks a limit, or ran out of time or memory
	Excused  Ending = "excused"  // there is nothing fair to compare the answer with
	Unsent   Ending = "unsent"   // the review had failed or stopped before it
)

// Number is a float64 that JSON shows as null when it is not finite.
type Number float64

// MarshalJSON implements json.Marshaler.
func (n Number) MarshalJSON() ([]byte, error) {
	if math.IsNaN(float64(n)) || math.IsInf(float64(n), 0) {
		return []byte("null"), nil
	}
	return json.Marshal(float64(n))
}

// UnmarshalJSON reads null as NaN.
func (n *Number) UnmarshalJSON(data []byte) error {
	*n = Number(math.NaN())
	return json.Unmarshal(data, (*float64)(n))
}

// CaseResult is the outcome of one case in one dtype.
type CaseResult struct {
	Name   string `json:"name"`
	Group  string `json:"group,omitempty"`
	DType  string `json:"dtype"`
	Status Status `json:"status"`
	// Ending is set by a review.
	Ending Ending `json:"ending,omitempty"`
	// MaxDiff and Threshold are the output's; where gradients or trained weights are asked for too,
	// they are those of the tensor that did worst. They are NaN when nothing could be compared.
	MaxDiff   Number `json:"max_diff"`
	Threshold Number `json:"threshold"`
	// Message says why the case was skipped, or why it failed other than by its numbers.
	Message string `json:"message,omitempty"`
	// Log is the end of the program's output, for a failure that has a Message.
	Log string `json:"log,omitempty"`
	// Stages holds every tensor that was compared, in the order computed.
	Stages []StageResult `json:"stages,omitempty"`
	// Divergence is set for a failing case whose answer could be compared.
	Divergence *Divergence `json:"divergence,omitempty"`
	// Rerun is a command that runs this case alone.
	Rerun string `json:"rerun,omitempty"`
	// Unread names the weights that the implementation never asked for.
	Unread []string `json:"unread,omitempty"`
}

// StageResult compares one tensor: a stage, the output or a gradient.
type StageResult struct {
	Name      string `json:"name"`
	Status    Status `json:"status"`
	MaxDiff   Number `json:"max_diff"`
	Threshold Number `json:"threshold"`
	// Message is set when the tensor is missing or misshapen.
	Message string `json:"message,omitempty"`
}

// Divergence is the first tensor of a case that differs, and its worst element.
type Divergence struct {
	Stage     string `json:"stage"`
	MaxDiff   Number `json:"max_diff"`
	Threshold Number `json:"threshold"`
	// Index is nil, and the case has a Message, when the tensor is missing or misshapen.
	Index []int     `json:"index"`
	Got   Number    `json:"got"`
	Want  Number    `json:"want"`
	Map   *ErrorMap `json:"-"`
}

// ErrorMap is the size of the error over position (rows) and feature (columns), at the worst over
// the batch. For attention weights the columns are keys. Large tensors are pooled, by their
// maximum, into at most 64 by 64 cells.
type ErrorMap struct {
	// RowAxis and ColumnAxis name the axes, and Rows and Columns give their sizes before pooling.
	RowAxis, ColumnAxis string
	Rows, Columns       int
	// Cells is indexed by row, then column. A NaN in the answer is +Inf here.
	Cells [][]float64
}

// NoNumber stands where nothing was measured.
var NoNumber = Number(math.NaN())

// Severity is a difference as a multiple of its threshold. NaN is worse than any number.
func Severity(diff, threshold Number) float64 {
	switch {
	case diff == 0:
		return 0
	case math.IsNaN(float64(diff)):
		return math.Inf(1)
	}
	return float64(diff / threshold)
}

// Compare judges one answer by its output and any gradients.
func Compare(c *suite.Case, answer Answer) CaseResult { return compare(c, answer, false) }

// CompareStages also fails an answer that lacks a recorded stage, or differs in one.
func CompareStages(c *suite.Case, answer Answer) CaseResult { return compare(c, answer, true) }

func compare(c *suite.Case, answer Answer, stagesCount bool) CaseResult {
	result := CaseResult{
		Name: c.Name, Group: c.Group, DType: c.Config.DType, Status: Failed,
		MaxDiff: NoNumber, Threshold: NoNumber, Unread: answer.Unread,
	}
	_, hasOutput := c.Expect(suite.Output)
	switch {
	case answer.Err != nil:
		result.Message = answer.Err.Error()
	case answer.Skip != "":
		result.Status, result.Message = Skipped, answer.Skip
	case !hasOutput:
		result.Message = "the case has no expected output"
	default:
		result.compareTensors(c, answer, stagesCount)
	}
	if result.Status == Failed && result.Message != "" {
		result.Log = answer.Log
	}
	if c.Changed != nil {
		result.Status, result.Message = Failed, strings.TrimSuffix(c.Changed.Error()+"; "+result.Message, "; ")
	}
	return result
}

func (r *CaseResult) compareTensors(c *suite.Case, answer Answer, stagesCount bool) {
	r.Status = Passed
	r.Stages = make([]StageResult, 0, len(c.Expected))
	worst := -1.0
	for _, want := range c.Expected {
		got, answered := answer.Tensors[want.Name]
		decides := stagesCount || !want.IsStage()
		// A class's further outputs go by their places, so one of another shape is another thing.
		if !answered && !decides || want.IsFurtherOutput() && (!answered || !got.Shape.Equal(want.Value.Shape)) {
			continue
		}
		stage := compareTensor(want, got, answered)
		r.Stages = append(r.Stages, stage)
		if decides && stage.Status == Failed {
			r.Status, r.Message = Failed, cmp.Or(r.Message, stage.Message)
		}
		if s := Severity(stage.MaxDiff, stage.Threshold); !want.IsStage() && s > worst {
			worst, r.MaxDiff, r.Threshold = s, stage.MaxDiff, stage.Threshold
		}
	}
	if r.Status == Failed {
		r.Divergence = localise(c, answer, r.Stages, stagesCount)
	}
}

func compareTensor(want suite.Expected, got tensor.Tensor[float64], answered bool) StageResult {
	result := StageResult{
		Name: want.Name, Status: Failed, MaxDiff: NoNumber, Threshold: Number(want.Limit()),
	}
	switch {
	case !answered:
		result.Message = fmt.Sprintf("the answer has no tensor %q", want.Name)
	case !got.Shape.Equal(want.Value.Shape):
		result.Message = fmt.Sprintf("%s has shape %v, and must have shape %v", want.Name, got.Shape, want.Value.Shape)
	case len(got.Data) != len(want.Value.Data):
		result.Message = fmt.Sprintf("%s has %d values, and shape %v needs %d", want.Name, len(got.Data), got.Shape, len(want.Value.Data))
	default:
		_, diff, threshold := want.Worst(got.Data)
		result.MaxDiff, result.Threshold = Number(diff), Number(threshold)
		if result.MaxDiff <= result.Threshold { // false for NaN
			result.Status = Passed
		}
	}
	return result
}

// localise describes the first tensor that failed. A stage that is merely laid out in another shape
// says nothing about where the numbers went wrong, so it is passed over unless stages count.
func localise(c *suite.Case, answer Answer, stages []StageResult, stagesCount bool) *Divergence {
	first := stages[slices.IndexFunc(stages, func(s StageResult) bool {
		return s.Status == Failed && (s.Message == "" || stagesCount || !suite.Expected{Name: s.Name}.IsStage())
	})]
	divergence := &Divergence{
		Stage: first.Name, MaxDiff: first.MaxDiff, Threshold: first.Threshold, Got: NoNumber, Want: NoNumber,
	}
	if first.Message != "" {
		return divergence
	}
	got := answer.Tensors[first.Name]
	want, _ := c.Expect(first.Name)
	offset, _, _ := want.Worst(got.Data)
	divergence.Index = got.Shape.Index(offset)
	divergence.Got, divergence.Want = Number(got.Data[offset]), Number(want.Value.Data[offset])
	divergence.Map = mapErrors(c.Config, want, got)
	return divergence
}

// maxMapSide bounds an ErrorMap's rows and columns.
const maxMapSide = 64

// mapErrors pools the differences between two tensors of one shape, which must not be empty.
func mapErrors(config suite.Config, want suite.Expected, got tensor.Tensor[float64]) *ErrorMap {
	m, place := layOut(config, want.Name, got.Shape)
	rows, columns := min(m.Rows, maxMapSide), min(m.Columns, maxMapSide)
	m.Cells = slices.Collect(slices.Chunk(make([]float64, rows*columns), columns))
	for offset, value := range got.Data {
		diff := math.Abs(value - want.Value.Data[offset])
		if math.IsNaN(diff) {
			diff = math.Inf(1)
		}
		row, column := place(offset)
		cell := &m.Cells[row*rows/m.Rows][column*columns/m.Columns]
		*cell = max(*cell, diff)
	}
	return m
}

// layOut chooses a map's axes, and returns the function that places an element on them.
func layOut(config suite.Config, name string, shape tensor.Shape) (*ErrorMap, func(offset int) (row, column int)) {
	m := &ErrorMap{RowAxis: "position", ColumnAxis: "feature", Rows: 1, Columns: 1}
	if len(shape) > 0 {
		m.Columns = shape[len(shape)-1]
	}
	if len(shape) > 1 {
		m.Rows = shape[len(shape)-2]
	}
	switch {
	case len(shape) == 4 && strings.HasSuffix(name, ".weights"):
		m.RowAxis, m.ColumnAxis = "query", "key"
	case len(shape) == 4: // (batch, heads, position, width), with the heads side by side
		heads, length, width := shape[1], shape[2], shape[3]
		m.Columns = heads * width
		return m, func(offset int) (int, int) {
			return offset / width % length, offset/(width*length)%heads*width + offset%width
		}
	case len(shape) == 3 && !config.BatchFirst && config.Layer != suite.Reference:
		m.Rows = shape[0]
		return m, func(offset int) (int, int) { return offset / (shape[1] * shape[2]), offset % shape[2] }
	case len(shape) != 3:
		m.RowAxis, m.ColumnAxis = "row", "column"
	}
	return m, func(offset int) (int, int) { return offset / m.Columns % m.Rows, offset % m.Columns }
}
