// Package pyref carries the Python programs that drive real PyTorch, so that the binary needs no checkout.
// They record and replay; every verdict is reached in Go.
package pyref

import "embed"

// FS holds the programs. Naming the folders would drop __init__.py, and all: would take __pycache__.
//
//go:embed *.py */*.py against/*/*.py
var FS embed.FS
