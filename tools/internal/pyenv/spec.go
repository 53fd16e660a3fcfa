package pyenv

import (
	"crypto/sha256"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// Spec says what an environment holds. Each has NumPy.
type Spec struct {
	// Torch is the PyTorch release, which comes with safetensors. The zero Version leaves both out.
	Torch Version
	// CUDA asks conda-forge for a GPU build. PyPI has one build for each platform.
	CUDA bool
	// Packages are further packages, each "name" or "name==version".
	Packages []string
}

var packagePattern = regexp.MustCompile(`^[A-Za-z0-9][\w.-]*(==\d[\w.]*)?$`)

func (s Spec) validate() error {
	for _, name := range s.Packages {
		if !packagePattern.MatchString(name) {
			return fmt.Errorf("%q is not a package: write NAME or NAME==VERSION", name)
		}
	}
	return nil
}

func (s Spec) hasTorch() bool { return s.Torch != Version{} }

func (s Spec) String() string {
	if !s.hasTorch() {
		return strings.Join(s.Packages, ", ")
	}
	return strings.Join(append([]string{"PyTorch " + s.Torch.String()}, s.Packages...), ", ")
}

// folder names the environment: the same contents from the same source always get the same name.
func (s Spec) folder(source string) string {
	name := source
	if s.hasTorch() {
		name += "-torch-" + s.Torch.String()
	}
	if s.CUDA && source == condaForge {
		name += "-cuda"
	}
	if len(s.Packages) > 0 {
		sum := sha256.Sum256([]byte(strings.Join(slices.Sorted(slices.Values(s.Packages)), " ")))
		name += fmt.Sprintf("-%x", sum[:4])
	}
	return name
}

// companions are the packages that go beside PyTorch, spelled alike for conda and pip.
func (s Spec) companions() []string {
	switch {
	case !s.hasTorch():
		return []string{"numpy"}
	case s.Torch.before(Version{2, 5}): // built against NumPy 1, which their metadata does not say
		return []string{"numpy<2", "safetensors", "packaging"}
	default:
		return []string{"numpy", "safetensors", "packaging"}
	}
}

// condaPackages returns what conda installs, and the wheels that pip adds to it.
func (s Spec) condaPackages() (packages, wheels []string) {
	packages = s.companions()
	if s.hasTorch() {
		build := "cpu*"
		if s.CUDA {
			build = "cuda*"
		}
		packages = append(packages, fmt.Sprintf("pytorch=%s=%s", s.Torch, build))
	}
	for _, requirement := range s.Packages {
		switch name, _, _ := strings.Cut(requirement, "=="); name {
		case "onnx", "onnxscript", "onnxruntime", "openvino", "gguf": // conda-forge's lag, and most need another protobuf than its PyTorch does
			packages = append(packages, "pip")
			wheels = append(wheels, requirement)
		default:
			packages = append(packages, requirement)
		}
	}
	return packages, wheels
}

func (s Spec) pipPackages() []string {
	packages := s.companions()
	if s.hasTorch() {
		packages = append(packages, "torch=="+s.Torch.String())
	}
	if slices.Contains(s.Packages, "llama-cpp-python") { // PyPI has only its source
		packages = append(packages, "--no-binary=llama-cpp-python")
	}
	return append(packages, s.Packages...)
}

// pythons is the range of Pythons for which PyPI has this release's wheels. conda's solver needs no telling.
func (s Spec) pythons() string {
	switch {
	case !s.hasTorch() || !s.Torch.before(Version{2, 9}):
		return ">=3.11,<3.15"
	case s.Torch.before(Version{2, 2}):
		return ">=3.9,<3.12"
	case s.Torch.before(Version{2, 6}):
		return ">=3.9,<3.13"
	default:
		return ">=3.9,<3.14"
	}
}

// Pinned is the PyTorch release that made the embedded fixtures.
var Pinned = Version{2, 14, 1}

// Version is a PyTorch release. Being three numbers, it cannot carry anything else to an installer.
type Version [3]int

var (
	releasePattern = regexp.MustCompile(`^v?(\d{1,4})\.(\d{1,4})(?:\.(\d{1,4}))?$`)
	buildSuffix    = regexp.MustCompile(`(\.post\d+)?(\+[\w.]+)?$`)
)

// ParseVersion reads a release such as "2.4.1". "2.4" is 2.4.0.
func ParseVersion(text string) (Version, error) {
	parts := releasePattern.FindStringSubmatch(text)
	if parts == nil {
		return Version{}, fmt.Errorf("%q is not a PyTorch release such as 2.4.1", text)
	}
	var version Version
	for i, part := range parts[1:] {
		version[i], _ = strconv.Atoi(part) // only a missing patch number fails, and it is 0
	}
	return version, nil
}

// Release drops what a builder appends to torch.__version__: "2.3.1.post100" and "2.3.1+cpu" are "2.3.1".
func Release(reported string) string {
	return buildSuffix.ReplaceAllString(reported, "")
}

func (v Version) String() string { return fmt.Sprintf("%d.%d.%d", v[0], v[1], v[2]) }

// Compare orders releases, oldest first.
func (v Version) Compare(other Version) int { return slices.Compare(v[:], other[:]) }

func (v Version) before(other Version) bool { return v.Compare(other) < 0 }

// sortedReleases drops pre-releases and repeats.
func sortedReleases(texts []string) []Version {
	var versions []Version
	for _, text := range texts {
		if version, err := ParseVersion(text); err == nil {
			versions = append(versions, version)
		}
	}
	slices.SortFunc(versions, Version.Compare)
	return slices.Compact(versions)
}
