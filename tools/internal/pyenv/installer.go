package pyenv

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/tools/internal/subprocess"
)

// Where packages come from.
const (
	condaForge = "conda-forge"
	pyPI       = "pypi"
)

// Installers are the tools that can make an environment, in order of preference. conda-forge comes first
// because it has CPU builds, while PyPI's Linux wheel brings several GB of CUDA with it.
var Installers = []string{"micromamba", "mamba", "conda", "uv", "pip"}

// installer is one of Installers, found on this machine.
type installer struct {
	name    string
	program string // for pip, the Python that has venv
}

// findInstaller looks for the named installer, or for the best one if name is empty.
func findInstaller(name string) (installer, error) {
	if name != "" && !slices.Contains(Installers, name) {
		return installer{}, fmt.Errorf("unknown installer %q: use one of %s", name, strings.Join(Installers, ", "))
	}
	for _, candidate := range Installers {
		if name != "" && name != candidate {
			continue
		}
		programs := []string{candidate}
		if candidate == "pip" {
			programs = pythonNames
		}
		for _, program := range programs {
			if path, err := exec.LookPath(program); err == nil {
				return installer{name: candidate, program: path}, nil
			}
		}
	}
	if name != "" {
		return installer{}, fmt.Errorf("the installer %s is not on the PATH", name)
	}
	return installer{}, errors.New("nothing on the PATH can install PyTorch: install micromamba or uv, or pass --python")
}

func (i installer) source() string {
	if i.name == "uv" || i.name == "pip" {
		return pyPI
	}
	return condaForge
}

// python is the interpreter of the environment in dir.
func (i installer) python(dir string) string {
	switch {
	case runtime.GOOS != "windows":
		return filepath.Join(dir, "bin", "python")
	case i.source() == condaForge:
		return filepath.Join(dir, "python.exe")
	default:
		return filepath.Join(dir, "Scripts", "python.exe")
	}
}

var onlyCondaForge = []string{"--override-channels", "--channel", condaForge}

// steps are the commands that make the environment in dir.
func (i installer) steps(spec Spec, dir string) [][]string {
	// Without --only-binary, a release that has no wheel here would start a build from source.
	pip := []string{i.python(dir), "-I", "-m", "pip", "install", "--only-binary", ":all:"}
	switch i.name {
	case "uv":
		pip = []string{i.program, "pip", "install", "--python", i.python(dir), "--only-binary", ":all:"}
		return [][]string{{i.program, "venv", "--no-project", "--python", spec.pythons(), dir}, append(pip, spec.pipPackages()...)}
	case "pip":
		return [][]string{{i.program, "-m", "venv", dir}, append(pip, spec.pipPackages()...)}
	}
	packages, wheels := spec.condaPackages()
	create := slices.Concat([]string{i.program, "create", "--yes", "--quiet", "--prefix", dir}, onlyCondaForge, packages)
	if len(wheels) == 0 {
		return [][]string{create}
	}
	return [][]string{create, append(pip, wheels...)}
}

// releases lists what the installer's source offers for this machine, oldest first.
func (i installer) releases(ctx context.Context, cuda bool) ([]Version, error) {
	list := i.pipReleases
	if i.source() == condaForge {
		list = func(ctx context.Context) ([]string, error) { return i.condaReleases(ctx, cuda) }
	}
	texts, err := list(ctx)
	if err != nil {
		return nil, err
	}
	versions := sortedReleases(texts)
	if len(versions) == 0 {
		return nil, fmt.Errorf("%s lists no PyTorch release for this machine", i.name)
	}
	return versions, nil
}

// unavailable says which release to use, if the one in spec has no build for this machine.
func (i installer) unavailable(ctx context.Context, spec Spec) error {
	if !spec.hasTorch() {
		return nil
	}
	offered, err := i.releases(ctx, spec.CUDA)
	if err != nil || slices.Contains(offered, spec.Torch) {
		return nil
	}
	after, _ := slices.BinarySearchFunc(offered, spec.Torch, Version.Compare)
	nearest := offered[max(after-1, 0)].String()
	install := "torchparity env install " + nearest
	if len(spec.Packages) > 0 {
		install += " --with " + strings.Join(spec.Packages, ",")
	}
	return fmt.Errorf("%s has no build of it for %s/%s. The nearest release that has one is %s: run `%s`, "+
		"and give the path that it prints to --python or TORCHPARITY_PYTHON", i.source(), runtime.GOOS, runtime.GOARCH, nearest, install)
}

func (i installer) condaReleases(ctx context.Context, cuda bool) ([]string, error) {
	query := "pytorch=*=cpu*"
	if cuda {
		query = "pytorch=*=cuda*"
	}
	printed, err := run(ctx, slices.Concat([]string{i.program, "search", "--json"}, onlyCondaForge, []string{query}))
	if err != nil {
		return nil, err
	}
	type build struct{ Version string }
	var listing struct {
		PyTorch []build                // conda
		Result  struct{ Pkgs []build } // mamba and micromamba
	}
	if err := json.Unmarshal(printed, &listing); err != nil {
		return nil, fmt.Errorf("reading the listing from %s: %w", i.name, err)
	}
	var texts []string
	for _, build := range append(listing.PyTorch, listing.Result.Pkgs...) {
		texts = append(texts, build.Version)
	}
	return texts, nil
}

var availablePattern = regexp.MustCompile(`Available versions: (.*)`)

func (i installer) pipReleases(ctx context.Context) ([]string, error) {
	args := []string{i.program, "-m", "pip", "index", "versions", "torch"}
	if i.name == "uv" { // uv has no listing of its own; Python 3.11 has wheels of every release since 1.13
		args = []string{i.program, "tool", "run", "pip", "index", "versions", "--python-version", "3.11", "torch"}
	}
	printed, err := run(ctx, args)
	if err != nil {
		return nil, err
	}
	return strings.Fields(strings.ReplaceAll(string(availablePattern.Find(printed)), ",", " ")), nil
}

// run returns what a command printed on standard output.
func run(ctx context.Context, args []string) ([]byte, error) {
	var printed bytes.Buffer
	_, err := subprocess.Process{Args: args, Stdout: &printed}.Run(ctx)
	return printed.Bytes(), err
}
