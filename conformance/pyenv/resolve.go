package pyenv

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

var pythonNames = []string{"python", "python3"}

// Resolve returns an interpreter that has PyTorch, NumPy, safetensors and the further packages named.
// It is the first of: python, as the user gave it; $TORCHPARITY_PYTHON; a Python on the PATH that has them
// all; the cached environment of the Pinned release, which is installed if need be.
func (c Cache) Resolve(ctx context.Context, python string, packages ...string) (string, error) {
	if chosen := cmp.Or(python, os.Getenv("TORCHPARITY_PYTHON")); chosen != "" {
		return Locate(chosen)
	}
	for _, name := range pythonNames {
		if path, err := Locate(name); err == nil && Has(ctx, path, append([]string{"torch", "numpy", "safetensors"}, packages...)...) {
			return path, nil
		}
	}
	env, err := c.Ensure(ctx, Spec{Torch: Pinned, Packages: packages})
	return env.Python, err
}

// Locate turns the name or path of an interpreter into a path that holds in any working directory.
// It follows no link, since a venv's interpreter finds its packages through the link's own place.
func Locate(python string) (string, error) {
	path, err := exec.LookPath(python)
	if err != nil {
		return "", fmt.Errorf("no Python interpreter at %s: %w", python, err)
	}
	return filepath.Abs(path)
}

// Has reports whether the interpreter finds every one of the packages. It imports none, so it is quick.
func Has(ctx context.Context, python string, packages ...string) bool {
	// With -c the working directory leads the import path, and a folder there is not an installed package.
	const program = "import sys; sys.path = [p for p in sys.path if p]; import importlib.util as u; " +
		"sys.exit(not all(map(u.find_spec, sys.argv[1:])))"
	args := []string{python, "-c", program}
	for _, name := range packages {
		name, _, _ = strings.Cut(name, "==")
		args = append(args, strings.ReplaceAll(name, "-", "_"))
	}
	_, err := run(ctx, args)
	return err == nil
}
