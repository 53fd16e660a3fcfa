package builtin_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/builtin"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/fixtures"
	"github.com/torchparity/torchparity/goblock/op"
)

func TestEveryKernelSetEqualsPyTorch(t *testing.T) {
	loaded, err := suite.Load(fixtures.FS)
	require.NoError(t, err)
	for _, kernels := range op.Kernels() {
		t.Run(kernels, func(t *testing.T) {
			report, err := conformance.CheckStages(t.Context(), builtin.Goblock{Options: op.Options{Kernels: kernels}}, loaded.Cases)
			require.NoError(t, err)
			for _, c := range report.Cases {
				assert.Equal(t, conformance.Passed, c.Status, "%s %s: %s %+v", c.Name, c.DType, c.Message, c.Divergence)
			}
			assert.Len(t, loaded.Cases, report.Passed)
		})
	}
}

func TestUnknownKernelsCannotRun(t *testing.T) {
	_, err := builtin.Goblock{Options: op.Options{Kernels: "mmx"}}.Run(t.Context(), nil)
	assert.ErrorContains(t, err, `no kernel set "mmx"`)
}
