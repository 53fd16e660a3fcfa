package pyclass_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/conformance"
)

func TestClassesInHalfPrecision(t *testing.T) {
	for _, test := range []struct{ slip, dtype, found, allow string }{
		{"scores", "bfloat16", "", ""},
		{"scores", "float16", "scores-overflow", "scores-overflow"},
		{"squares", "float16", "squares-overflow", ""},
		{"fill", "float16", "mask-fill-overflow", ""},
	} {
		s := subject{class: "half.py:Block", new: "Block('" + test.slip + "')", set: "dtype=" + test.dtype, allow: test.allow}
		t.Run(s.String(), func(t *testing.T) {
			report, err := s.review(t)
			require.NoError(t, err)
			assert.ElementsMatch(t, strings.Fields(test.found), findingIDs(report))
			assert.Equal(t, test.found == test.allow, report.Verdict == conformance.VerdictPass)
			assert.Equal(t, test.dtype, report.Cases[0].DType)
		})
	}
}
