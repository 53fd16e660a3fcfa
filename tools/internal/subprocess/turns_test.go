package subprocess_test

import (
	"errors"
	"fmt"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/tensor"
	"github.com/torchparity/torchparity/goblock/tensorfile"
	"github.com/torchparity/torchparity/tools/internal/subprocess"
)

// casesWithWeights makes a case for each number, which says which 400 bytes of weights it has.
func casesWithWeights(which ...int) (cases []*suite.Case) {
	weights := map[int]tensorfile.Tensors{}
	for i, n := range which {
		if weights[n] == nil {
			weights[n] = tensorfile.Tensors{"w": tensorfile.From(tensor.New[float32](100))}
		}
		cases = append(cases, &suite.Case{Name: fmt.Sprint(i), Config: suite.Default(), Weights: weights[n]})
	}
	return cases
}

func TestTurnsKeepEqualWeightsTogetherAndAnswersInOrder(t *testing.T) {
	var turns []string
	answers, err := subprocess.InTurns(t.Context(), casesWithWeights(0, 1, 2, 0, 2, 1), 800, func(turn *subprocess.Turn) (answers []conformance.Answer, _ error) {
		turns = append(turns, "")
		for i, c := range turn.Cases {
			assert.DirExists(t, turn.Dirs[i])
			turns[len(turns)-1] += c.Name
			answers = append(answers, conformance.Answer{Skip: c.Name})
		}
		return answers, nil
	})
	require.NoError(t, err)
	assert.Equal(t, []string{"0135", "24"}, turns)
	for i, answer := range answers {
		assert.Equal(t, fmt.Sprint(i), answer.Skip)
	}
}

func TestAFailedTurnLeavesNoFiles(t *testing.T) {
	temporary, failure := t.TempDir(), errors.New("it failed")
	t.Setenv("TMPDIR", temporary)
	_, err := subprocess.InTurns(t.Context(), casesWithWeights(0, 1, 2), 1, func(*subprocess.Turn) ([]conformance.Answer, error) { return nil, failure })
	require.ErrorIs(t, err, failure)
	left, err := os.ReadDir(temporary)
	require.NoError(t, err)
	assert.Empty(t, left)
}
