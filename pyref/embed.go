// Package pyref carries the Python programs that drive real PyTorch, so that the binary needs no checkout.
// They record and replay; every verdict is reached in Go.
package pyref

import (
	"embed"
	"os"
	"path/filepath"

	"github.com/torchparity/torchparity/conformance/scratch"
)

// Naming the folders would drop __init__.py, and all: would take __pycache__.
//
//go:embed *.py */*.py
var sources embed.FS

// Command unpacks the programs into a temporary folder and returns the command line that runs one of them,
// such as "dump.py", under the given interpreter. The caller appends its arguments, and calls remove when
// the program has ended.
func Command(python, program string) (args []string, remove func(), err error) {
	dir, remove, err := scratch.New()
	if err != nil {
		return nil, nil, err
	}
	if err := os.CopyFS(dir, sources); err != nil {
		remove()
		return nil, nil, err
	}
	return []string{python, filepath.Join(dir, program)}, remove, nil
}
