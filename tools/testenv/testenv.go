// Package testenv gives tests the Python interpreter that has PyTorch.
package testenv

import (
	"os"
	"testing"
)

// Python returns the interpreter named by $TORCHPARITY_PYTHON, which `make test` always sets.
// Without it the test is skipped.
func Python(tb testing.TB) string {
	tb.Helper()
	python := os.Getenv("TORCHPARITY_PYTHON")
	if python == "" {
		tb.Skip("needs PyTorch: run `make test`, or set TORCHPARITY_PYTHON to a Python that has it")
	}
	return python
}
