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

// Resolve returns an interpreter that has PyTorch, NumPy, safetensors and the further packages named,
// of which each may ask for a least major version, as in "transformers>=5".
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
	spec := Spec{Torch: Pinned}
	for _, requirement := range packages {
		name, _, _ := strings.Cut(requirement, ">=") // an install takes the newest
		spec.Packages = append(spec.Packages, name)
	}
	env, err := c.Ensure(ctx, spec)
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
	const program = `import sys
sys.path = [p for p in sys.path if p]
import importlib.metadata, importlib.util
for name, _, least in (wanted.partition(">=") for wanted in sys.argv[1:]):
    if not importlib.util.find_spec(name) or least and int(importlib.metadata.version(name).split(".")[0]) < int(least):
        sys.exit(1)`
	args := []string{python, "-c", program}
	for _, name := range packages {
		name, _, _ = strings.Cut(name, "==")
		args = append(args, strings.ReplaceAll(name, "-", "_"))
	}
	_, err := run(ctx, args)
	return err == nil
}
