package suite_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/fixtures"
)

func BenchmarkLoad(b *testing.B) {
	for b.Loop() {
		_, err := suite.Load(fixtures.FS)
		require.NoError(b, err)
	}
}
