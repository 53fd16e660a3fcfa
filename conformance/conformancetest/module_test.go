package conformancetest_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/conformancetest"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/tools/testenv"
)

func TestAGoFunctionAgainstARecordedModule(t *testing.T) {
	dir := t.TempDir()
	class, recorded := filepath.Join(dir, "gain.py"), filepath.Join(dir, "recorded")
	require.NoError(t, os.WriteFile(class, []byte(`import torch
class Gain(torch.nn.Module):
    def __init__(self, d_model):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.ones(d_model))
    def forward(self, states):
        return (states * self.gain).relu()
`), 0o600))
	output, err := exec.CommandContext(t.Context(), "go", "run", "../../tools/torchparity", "dump", "--python", testenv.Python(t),
		"--against", class+":Gain", "--out", recorded).CombinedOutput()
	require.NoError(t, err, "%s", output)

	block := func(factor float32) conformancetest.Func[float32] {
		return func(c *conformancetest.Case[float32]) []float32 {
			states, gain := c.Input("states"), c.Weight("gain")
			for i := range states {
				states[i] = factor * max(0, states[i]*gain[i%len(gain)])
			}
			return states
		}
	}
	conformancetest.Run(t, block(1), conformancetest.Fixtures(os.DirFS(recorded)))

	stored, err := suite.Load(os.DirFS(recorded))
	require.NoError(t, err)
	defer stored.Close()
	report, err := conformance.Review(t.Context(), block(2), conformance.ReviewOptions{Cases: stored.Cases})
	require.NoError(t, err)
	assert.Contains(t, report.Findings[0].Summary, "the outputs are 2 times the reference's")
}

// Its module gave states * gain, plus the sum of the states that are not padding. The folder names no traits.
func TestARecordingOfAReleasedMainOpensWhole(t *testing.T) {
	stored, err := suite.Load(os.DirFS("testdata/recorded-819cebd"))
	require.NoError(t, err)
	defer stored.Close()
	unpadded := conformancetest.Func[float32](func(c *conformancetest.Case[float32]) []float32 {
		c.AcceptOnly("states")
		states, gain := c.Input("states"), c.Weight("gain")
		output := make([]float32, len(states))
		for i := range states {
			const width, perExample = 2, 8
			output[i] = states[i] * gain[i%width]
			for other := i/perExample*perExample + i%width; other < (i/perExample+1)*perExample; other += width {
				output[i] += states[other]
			}
		}
		return output
	})
	report, err := conformance.Review(t.Context(), unpadded, conformance.ReviewOptions{Cases: stored.Cases, Against: conformance.AgainstOf(stored.Manifest)})
	require.NoError(t, err)
	assert.Equal(t, conformance.VerdictPass, report.Verdict)
	assert.Len(t, report.Cases, len(stored.Cases))
	assert.Subset(t, report.Scope.Limits, []string{"padding", "padding on the left"})
	assert.Contains(t, report.Scope.Untried, "float masks")
}
