// Package pyenv finds, makes and caches the Python environments in which real PyTorch runs.
//
// An environment comes from conda-forge or PyPI through whichever installer the machine has. It is made
// under a lock, and counts as made only once it has been shown to import the release that was asked for.
package pyenv

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"time"

	"github.com/gofrs/flock"

	"github.com/torchparity/torchparity/tools/internal/subprocess"
)

// recordName is the file that is written last, and whose presence says that an environment is whole.
const recordName = "torchparity.json"

// Cache is a folder of environments. The zero value is the user's own cache, and prints nothing.
type Cache struct {
	// Dir defaults to $TORCHPARITY_CACHE, or else to torchparity in the user's cache folder.
	Dir string
	// Installer is one of Installers. It defaults to $TORCHPARITY_INSTALLER, or else to the first one found.
	Installer string
	// Log is told of each install.
	Log io.Writer
	// Busy, if set, is called when an install starts, and what it returns when the install ends.
	Busy func() (done func())
}

// Environment is one entry of a Cache.
type Environment struct {
	Name      string   `json:"name"`
	Python    string   `json:"python"`
	Torch     string   `json:"torch"` // as torch.__version__ has it
	Packages  []string `json:"packages"`
	Installer string   `json:"installer"`
	// Complete is false for what an interrupted install left behind.
	Complete bool `json:"complete"`
	// Fresh is true when this call installed it.
	Fresh bool `json:"-"`
}

// Root is the folder that holds the environments.
func (c Cache) Root() (string, error) {
	dir := cmp.Or(c.Dir, os.Getenv("TORCHPARITY_CACHE"))
	if dir == "" {
		user, err := os.UserCacheDir()
		if err != nil {
			return "", fmt.Errorf("%w: set TORCHPARITY_CACHE to a folder", err)
		}
		dir = filepath.Join(user, "torchparity")
	}
	return filepath.Abs(filepath.Join(dir, "environments"))
}

func (c Cache) installer() (installer, error) {
	return findInstaller(cmp.Or(c.Installer, os.Getenv("TORCHPARITY_INSTALLER")))
}

// Releases lists the PyTorch releases that can be asked for, oldest first.
func (c Cache) Releases(ctx context.Context, cuda bool) ([]Version, error) {
	tool, err := c.installer()
	if err != nil {
		return nil, err
	}
	return tool.releases(ctx, cuda)
}

// Ensure returns the environment that spec describes, and installs it first unless it is in the cache.
func (c Cache) Ensure(ctx context.Context, spec Spec) (Environment, error) {
	if err := spec.validate(); err != nil {
		return Environment{}, err
	}
	tool, err := c.installer()
	if err != nil {
		return Environment{}, err
	}
	root, err := c.Root()
	if err != nil {
		return Environment{}, err
	}
	dir := filepath.Join(root, spec.folder(tool.source()))
	if env := readEnvironment(dir); env.Complete {
		_ = isolate(dir) // a cache may be read-only
		return env, nil
	}

	lock, err := c.lock(ctx, dir)
	if err != nil {
		return Environment{}, err
	}
	defer lock.Close()
	if env := readEnvironment(dir); env.Complete { // made by the run that held the lock
		return env, nil
	}
	c.logf("Installing %s with %s", spec, tool.name)
	started := time.Now()
	done := func() {}
	if c.Busy != nil {
		done = c.Busy()
	}
	env, err := install(ctx, tool, spec, dir)
	done()
	if err != nil {
		err = cmp.Or(tool.unavailable(ctx, spec), err)
		return Environment{}, errors.Join(fmt.Errorf("installing %s: %w", spec, cmp.Or(ctx.Err(), err)), discard(dir))
	}
	c.logf("Installed %s in %s", spec, time.Since(started).Round(time.Second))
	return env, nil
}

// install works in place, because an environment holds its own path and cannot be moved afterwards.
func install(ctx context.Context, tool installer, spec Spec, dir string) (Environment, error) {
	if err := discard(dir); err != nil {
		return Environment{}, err
	}
	for _, step := range tool.steps(spec, dir) {
		if _, err := (subprocess.Process{Args: step}).Run(ctx); err != nil {
			return Environment{}, err
		}
	}
	if err := isolate(dir); err != nil {
		return Environment{}, err
	}
	env := Environment{
		Name: filepath.Base(dir), Python: tool.python(dir), Packages: spec.Packages, Installer: tool.name,
		Complete: true, Fresh: true,
	}
	var err error
	if env.Torch, err = verify(ctx, env.Python, spec); err != nil {
		return Environment{}, err
	}
	record, err := json.Marshal(env)
	if err != nil {
		return Environment{}, err
	}
	// A record that is cut short does not parse, so it needs no atomic write.
	return env, os.WriteFile(filepath.Join(dir, recordName), record, 0o644)
}

// isolate hides the user's site-packages, which a conda environment would put before its own.
// Python does that for any interpreter that has this file in the folder above it, as a venv already has.
func isolate(dir string) error {
	file := filepath.Join(dir, "pyvenv.cfg")
	if _, err := os.Stat(file); err == nil || runtime.GOOS == "windows" { // where conda's is not in a subfolder
		return nil
	}
	return os.WriteFile(file, []byte("include-system-site-packages = false\n"), 0o644)
}

// verify returns the version that PyTorch reports. A solver may quietly pick another release than the one
// that was named, and a PyTorch built for another NumPy imports well and fails only on a conversion.
func verify(ctx context.Context, python string, spec Spec) (string, error) {
	program := "import numpy"
	if spec.hasTorch() {
		program = "import safetensors.torch, torch; torch.zeros(1).numpy(); print(torch.__version__)"
	}
	printed, err := run(ctx, []string{python, "-I", "-c", program})
	if err != nil {
		return "", err
	}
	reported := strings.TrimSpace(string(printed))
	if spec.hasTorch() && Release(reported) != spec.Torch.String() {
		return "", fmt.Errorf("the installer gave PyTorch %q instead", reported)
	}
	return reported, nil
}

func readEnvironment(dir string) Environment {
	var env Environment
	record, err := os.ReadFile(filepath.Join(dir, recordName))
	if err == nil {
		err = json.Unmarshal(record, &env)
	}
	if err == nil { // a venv only links to its interpreter, which may be gone
		_, err = os.Stat(env.Python)
	}
	if err != nil || !strings.HasPrefix(env.Python, dir+string(filepath.Separator)) { // or the cache was moved
		return Environment{Name: filepath.Base(dir)}
	}
	return env
}

// discard removes the record first, so that an interrupted removal leaves nothing that looks whole.
func discard(dir string) error {
	if err := os.Remove(filepath.Join(dir, recordName)); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return os.RemoveAll(dir)
}

// lock waits for other runs that work on dir. The system drops the lock of a process that dies.
func (c Cache) lock(ctx context.Context, dir string) (*flock.Flock, error) {
	if err := os.MkdirAll(filepath.Dir(dir), 0o755); err != nil {
		return nil, err
	}
	lock := flock.New(dir + lockSuffix)
	locked, err := lock.TryLock()
	if err == nil && !locked {
		c.logf("Waiting for another run that is installing %s", filepath.Base(dir))
		_, err = lock.TryLockContext(ctx, 200*time.Millisecond)
	}
	return lock, err
}

const lockSuffix = ".lock"

// List returns what the cache holds, by name.
func (c Cache) List() ([]Environment, error) {
	root, err := c.Root()
	if err != nil {
		return nil, err
	}
	entries, err := os.ReadDir(root)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	environments := []Environment{}
	for _, entry := range entries {
		// Each environment has a lock file beside it, which tells it from a folder of someone else's.
		dir := filepath.Join(root, entry.Name())
		if _, err := os.Stat(dir + lockSuffix); err == nil && entry.IsDir() {
			environments = append(environments, readEnvironment(dir))
		}
	}
	return environments, nil
}

// Remove deletes an environment that List returned.
func (c Cache) Remove(ctx context.Context, env Environment) error {
	root, err := c.Root()
	if err != nil {
		return err
	}
	dir := filepath.Join(root, env.Name)
	if filepath.Dir(dir) != root {
		return fmt.Errorf("%q is not the name of an environment", env.Name)
	}
	lock, err := c.lock(ctx, dir)
	if err != nil {
		return err
	}
	defer lock.Close()
	return discard(dir)
}

func (c Cache) logf(format string, args ...any) {
	if c.Log != nil {
		fmt.Fprintf(c.Log, format+"\n", args...)
	}
}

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
