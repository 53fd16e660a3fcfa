package judge

import (
	"encoding/json"
	"math"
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
