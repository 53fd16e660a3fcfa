package suite

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"regexp"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/conformance/internal/tolerance"
)

// ManifestName is the file that makes a folder a fixture folder.
const ManifestName = "manifest.json"

// format is the newest version of the fixture format that this release reads.
const format = 1

// Manifest describes a fixture folder.
type Manifest struct {
	Format      int         `json:"format"`
	Source      string      `json:"source"` // the built-in cases, a checkpoint or a model
	Seed        json.Number `json:"seed"`
	Environment Environment `json:"environment"`
	Notes       []string    `json:"notes"`
	// Cautions say where the reference may not be the model that was meant.
	Cautions []string `json:"cautions,omitempty"`
	// Files holds the SHA-256 of every file, by its slash-separated name.
	Files   map[string]string `json:"files"`
	Skipped []Unrecorded      `json:"skipped"`
	Cases   []Entry           `json:"cases"`
}

// Environment is what computed a folder's numbers.
type Environment struct {
	Torch         string `json:"torch"`
	BLAS          string `json:"blas,omitempty"`
	CPU           string `json:"cpu,omitempty"`
	CPUCapability string `json:"cpu_capability,omitempty"`
	Python        string `json:"python,omitempty"`
	NumPy         string `json:"numpy,omitempty"`
	Transformers  string `json:"transformers,omitempty"`
}

// String names the PyTorch, the BLAS and the CPU.
func (e Environment) String() string {
	details := slices.DeleteFunc([]string{e.BLAS, e.CPU, e.CPUCapability}, func(s string) bool { return s == "" })
	return fmt.Sprintf("PyTorch %s (%s)", e.Torch, strings.Join(details, ", "))
}

// Unrecorded is a case that the environment could not run.
type Unrecorded struct {
	Name   string `json:"name"`
	Reason string `json:"reason"`
	// For a reference module: what the case would have tried, and whether the module takes it but fails on it.
	Traits []Trait `json:"traits,omitempty"`
	Fails  bool    `json:"fails,omitempty"`
}

// Entry describes a case that was recorded in both dtypes. Its tensors are in the file named after
// its group, as <name>.inputs.*, <name>.float32.*, <name>.float64.* and <name>.gaps.
type Entry struct {
	Name    string   `json:"name"`
	Group   string   `json:"group"`
	Config  Config   `json:"config"` // without a dtype
	Tags    []string `json:"tags"`
	Weights string   `json:"weights"` // the prefix of its tensors in the weights file
	// Shared gives the stored names of any weights that lie outside the prefix, as a stack's relative bias does.
	Shared  map[string]string `json:"shared,omitempty"`
	Results []string          `json:"results"` // in the order computed

	// The case of a reference module may be recorded in other dtypes than those two. It also has <name>.padded and
	// <name>.sketches, where there are such positions and steps.
	DTypes  []string `json:"dtypes,omitempty"`
	Sizes   Sizes    `json:"sizes,omitzero"`
	Steps   []Step   `json:"steps,omitempty"`
	Traits  []Trait  `json:"traits,omitempty"`
	Repeats string   `json:"repeats,omitempty"`
	Options []string `json:"options,omitempty"`
}

// plainName keeps names safe as file names and in shell commands, and apart in dotted paths.
var plainName = regexp.MustCompile(`^[A-Za-z0-9_][A-Za-z0-9_-]*$`)

// ReadManifest reads and checks a fixture folder's manifest.
func ReadManifest(fsys fs.FS) (Manifest, error) {
	data, err := fs.ReadFile(fsys, ManifestName)
	if errors.Is(err, fs.ErrNotExist) {
		return Manifest{}, fmt.Errorf("not a fixture folder, which `torchparity dump` makes: %w", err)
	} else if err != nil {
		return Manifest{}, err
	}
	// A key that this release does not know could change what a case means, so it is never ignored.
	var file struct {
		Generator string `json:"generator"`
		Manifest
	}
	decoder := json.NewDecoder(bytes.NewReader(bytes.TrimPrefix(data, []byte("\ufeff"))))
	decoder.DisallowUnknownFields()
	err = decoder.Decode(&file)
	if file.Format > format {
		err = fmt.Errorf("it has format %d and this release reads up to %d, so upgrade torchparity", file.Format, format)
	} else if err == nil {
		err = file.validate()
	}
	if err != nil {
		return Manifest{}, fmt.Errorf("%s: %w", ManifestName, err)
	}
	file.addTraits()
	return file.Manifest, nil
}

func (m Manifest) validate() error {
	if m.Format < 1 {
		return errors.New("it has no format version")
	}
	seen := make(map[string]bool, len(m.Cases))
	for _, entry := range m.Cases {
		entry.Config.DType = Float32
		err := entry.Config.Validate()
		switch {
		case !plainName.MatchString(entry.Name) || !plainName.MatchString(entry.Group):
			err = errors.New("its name and group may hold only letters, digits, - and _")
		case seen[entry.Name]:
			err = errors.New("it is listed twice")
		case slices.ContainsFunc(entry.DTypes, func(dtype string) bool { return tolerance.Of(dtype).Name != dtype }):
			err = fmt.Errorf("its dtypes are %q", entry.DTypes)
		case !slices.Contains(entry.Results, Output):
			err = errors.New("it has no output")
		}
		if err != nil {
			return fmt.Errorf("case %q: %w", entry.Name, err)
		}
		seen[entry.Name] = true
	}
	return nil
}
