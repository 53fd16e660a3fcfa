package drift

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/tools/internal/pyenv"
	"github.com/torchparity/torchparity/tools/internal/subprocess"
)

// Version is a PyTorch that can be run: a release that is installed when first needed, or an interpreter.
type Version struct {
	release string // empty for an interpreter, whose release is known once it has run
	python  string
	install func(context.Context) (pyenv.Environment, error)
}

// Interpreters are Pythons that already have PyTorch, NumPy and safetensors, or programs that start one,
// oldest first. Unless good and bad are empty, the list is cut to the interpreters that have those releases.
func Interpreters(ctx context.Context, pythons []string, good, bad string) ([]Version, error) {
	versions := make([]Version, len(pythons))
	for i, python := range pythons {
		path, err := pyenv.Locate(python)
		if err != nil {
			return nil, err
		}
		versions[i].python = path
	}
	for _, end := range []string{good, bad} {
		if end != "" {
			at := slices.IndexFunc(versions, func(v Version) bool { return v.has(ctx, end) })
			if at < 0 {
				return nil, fmt.Errorf("none of the interpreters, taken oldest first, has PyTorch %s: with --python, --good and --bad can be left out", end)
			}
			versions = versions[at:]
		}
		slices.Reverse(versions) // bad is looked for from the other end
	}
	return versions, nil
}

func (v Version) has(ctx context.Context, release string) bool {
	var printed strings.Builder
	_, err := subprocess.Process{Args: []string{v.python, "-c", "import torch; print(torch.__version__)"}, Stdout: &printed}.Run(ctx)
	return err == nil && pyenv.Release(strings.TrimSpace(printed.String())) == pyenv.Release(release)
}

// Range chooses releases to install.
type Range struct {
	// Good and Bad are the ends. Each may be left out if Only is given.
	Good, Bad string
	// Only lists the releases to choose from, in any order. Without it, the installer is asked for all.
	Only []string
	// CUDA and Packages are as in a pyenv.Spec.
	CUDA     bool
	Packages []string
}

// Releases returns the releases in a range, oldest first. It installs nothing yet.
func Releases(ctx context.Context, cache pyenv.Cache, r Range) ([]Version, error) {
	if _, err := exec.LookPath("nvidia-smi"); r.CUDA && err != nil { // before several GB are downloaded
		return nil, errors.New("--device cuda needs an NVIDIA GPU, and this machine has no driver for one (nvidia-smi is not on the PATH)")
	}
	releases, err := r.choose(func() ([]pyenv.Version, error) { return cache.Releases(ctx, r.CUDA) })
	if err != nil {
		return nil, err
	}
	versions := make([]Version, len(releases))
	for i, release := range releases {
		versions[i] = Version{release: release.String(), install: func(ctx context.Context) (pyenv.Environment, error) {
			return cache.Ensure(ctx, pyenv.Spec{Torch: release, CUDA: r.CUDA, Packages: r.Packages})
		}}
	}
	return versions, nil
}

func (r Range) choose(list func() ([]pyenv.Version, error)) ([]pyenv.Version, error) {
	if len(r.Only) == 0 && (r.Good == "" || r.Bad == "") {
		return nil, errors.New("name the versions: --good and --bad, or --versions, or --python for each interpreter")
	}
	releases := make([]pyenv.Version, len(r.Only))
	for i, text := range r.Only {
		var err error
		if releases[i], err = pyenv.ParseVersion(text); err != nil {
			return nil, err
		}
	}
	good, err := end(r.Good, releases, slices.MinFunc)
	if err != nil {
		return nil, err
	}
	bad, err := end(r.Bad, releases, slices.MaxFunc)
	if err != nil {
		return nil, err
	}
	if good.Compare(bad) > 0 {
		return nil, fmt.Errorf("--good %s is newer than --bad %s: give the older one as --good, since any change is found, for better or worse", good, bad)
	}

	if len(releases) == 0 && good != bad {
		if releases, err = list(); err != nil {
			return nil, fmt.Errorf("cannot list PyTorch's releases, so name them with --versions: %w", err)
		}
		if err := errors.Join(offered(good, releases), offered(bad, releases)); err != nil {
			return nil, err
		}
	}
	releases = slices.DeleteFunc(append(releases, good, bad), func(v pyenv.Version) bool {
		return v.Compare(good) < 0 || v.Compare(bad) > 0
	})
	slices.SortFunc(releases, pyenv.Version.Compare)
	return slices.Compact(releases), nil
}

// end reads an end as the user may have copied it from torch.__version__, or else takes the extreme.
func end(text string, releases []pyenv.Version, extreme func([]pyenv.Version, func(a, b pyenv.Version) int) pyenv.Version) (pyenv.Version, error) {
	if text == "" {
		return extreme(releases, pyenv.Version.Compare), nil
	}
	return pyenv.ParseVersion(pyenv.Release(text))
}

func offered(version pyenv.Version, releases []pyenv.Version) error {
	at, found := slices.BinarySearchFunc(releases, version, pyenv.Version.Compare)
	if found {
		return nil
	}
	return fmt.Errorf("the installer has no PyTorch %s for this machine; the nearest are %v, and another --installer may have more",
		version, releases[max(at-1, 0):min(at+1, len(releases))])
}

// side is a version on one path: one of the things that are compared.
type side struct {
	Version
	fused     bool
	suffix    string // tells the two paths of one version apart
	installed bool   // by this run
	facts     map[string]string
}

// name is the release, as far as it is known.
func (s *side) name() string {
	switch {
	case s.release != "":
		return s.release + s.suffix
	case s.facts != nil:
		return pyenv.Release(s.facts["PyTorch"]) + s.suffix
	default:
		return s.python
	}
}

// launch calls run with the command line of one of the embedded programs, once PyTorch is installed.
//
// Each program starts by describing its environment. If it got that far, the version works, and the
// failure, if there is one, belongs to what it was asked to do. If not, unusable says why.
func (s *side) launch(ctx context.Context, program string, run func(args []string) error) (failure, unusable error) {
	if s.python == "" {
		env, err := s.install(ctx)
		if err != nil {
			return nil, err
		}
		s.python, s.installed = env.Python, env.Fresh
	}
	args, remove, err := subprocess.Python(s.python, program)
	if err != nil {
		return nil, err
	}
	defer remove()
	description := filepath.Join(filepath.Dir(args[1]), "environment.json")
	if s.install != nil { // the user's own site-packages would come before the environment's
		args = slices.Insert(args, 1, "-s")
	}
	failure = run(append(args, "--describe", description))
	if err := ctx.Err(); err != nil {
		return nil, err
	}

	text, err := os.ReadFile(description)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, errors.Join(errors.New("it did not start PyTorch"), failure)
	}
	if err == nil {
		err = json.Unmarshal(text, &s.facts)
	}
	if err != nil {
		return nil, err
	}
	if imported := pyenv.Release(s.facts["PyTorch"]); s.release != "" && imported != s.release {
		return nil, fmt.Errorf("it imported PyTorch %s instead; is there one on PYTHONPATH?", imported)
	}
	return failure, nil
}
