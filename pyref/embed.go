// Package pyref carries the Python programs that drive real PyTorch, so that the binary needs no checkout.
// They record and replay; every verdict is reached in Go.
package pyref

import (
	"embed"
	"errors"
	"os"
	"path/filepath"
)

// Naming the folders would drop __init__.py, and all: would take __pycache__.
//
//go:embed *.py */*.py
var sources embed.FS

// Command unpacks the programs into a temporary folder and returns the command line that runs one of them,
// such as "dump.py", under the given interpreter. The caller appends its arguments, and calls remove when
// the program has ended.
func Command(python, program string) (args []string, remove func(), err error) {
	dir, err := os.MkdirTemp("", "torchparity-pyref-")
	if err != nil {
		return nil, nil, err
	}
	if err := os.CopyFS(dir, sources); err != nil {
		return nil, nil, errors.Join(err, os.RemoveAll(dir))
	}
	return []string{python, filepath.Join(dir, program)}, func() { _ = os.RemoveAll(dir) }, nil
}
