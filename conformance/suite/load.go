package suite

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"math"
	"path"
	"runtime"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/torchparity/torchparity/conformance/internal/tolerance"
	"github.com/torchparity/torchparity/goblock/tensor"
	"github.com/torchparity/torchparity/goblock/tensorfile"
)

// weightsFile holds the weights of every case, so that cases can share them.
const weightsFile = "weights"

// Suite is the cases chosen from a fixture folder.
type Suite struct {
	Manifest Manifest
	// Cases is in the manifest's order, each in float32 and then in float64.
	Cases []*Case

	files map[string]*recordedFile // by name without extension
	// others stands for the files that no case reads, such as the tiny checkpoints.
	others recordedFile
}

// Load reads the cases that every filter keeps, and skips the files of other groups. Each file
// must match its checksum, and its .pt and safetensors forms, if it has both, must agree bit for bit.
//
// If a file can be read but is not what was recorded, the error wraps ErrChanged, and the Suite is
// returned too, with Changed set on the cases affected.
func Load(fsys fs.FS, filters ...Filter) (*Suite, error) {
	manifest, err := ReadManifest(fsys)
	if err != nil {
		return nil, err
	}
	s := &Suite{Manifest: manifest, files: map[string]*recordedFile{}}
	entries := s.choose(filters)
	if err := s.openFiles(fsys); err != nil {
		return nil, errors.Join(err, s.Close())
	}
	if err := s.fillCases(entries); err != nil {
		return nil, errors.Join(err, s.changes(), s.Close())
	}
	if err := s.changes(); err != nil {
		return s, fmt.Errorf("%w: %w", ErrChanged, err)
	}
	return s, nil
}

// Close releases the files from which the cases' weights and inputs are read.
func (s *Suite) Close() error {
	var errs []error
	for _, file := range s.files {
		if file.File != nil {
			errs = append(errs, file.Close())
		}
	}
	return errors.Join(errs...)
}

// choose fills s.Cases with cases that have no tensors yet, and returns the entry of each.
func (s *Suite) choose(filters []Filter) map[*Case]*Entry {
	entries := map[*Case]*Entry{}
	for i := range s.Manifest.Cases {
		entry := &s.Manifest.Cases[i]
		dtypes := entry.DTypes
		if dtypes == nil {
			dtypes = tolerance.Names()
		}
		for _, dtype := range dtypes {
			c := &Case{Name: entry.Name, Group: entry.Group, Config: entry.Config, Tags: entry.Tags, WeightsPrefix: entry.Weights}
			c.Config.DType = dtype
			if !slices.ContainsFunc(filters, func(keep Filter) bool { return !keep(c) }) {
				s.Cases = append(s.Cases, c)
				entries[c] = entry
				s.files[weightsFile], s.files[c.Group] = new(recordedFile), new(recordedFile)
			}
		}
	}
	return entries
}

func (s *Suite) openFiles(fsys fs.FS) error {
	var group errgroup.Group
	group.SetLimit(runtime.GOMAXPROCS(0))
	for stem, file := range s.files {
		group.Go(func() error { return file.open(fsys, stem, s.Manifest.Files) })
	}
	group.Go(func() error { return s.checkOthers(fsys) })
	return group.Wait()
}

func (s *Suite) checkOthers(fsys fs.FS) error {
	stems := map[string]bool{weightsFile: true}
	for _, entry := range s.Manifest.Cases {
		stems[entry.Group] = true
	}
	for _, name := range slices.Sorted(maps.Keys(s.Manifest.Files)) {
		if stems[strings.TrimSuffix(name, path.Ext(name))] {
			continue
		}
		if err := s.others.verify(fsys, name, s.Manifest.Files[name]); err != nil {
			return err
		}
	}
	return nil
}

func (s *Suite) changes() error {
	var changes []error
	for _, file := range s.files {
		if file.changed != nil {
			changes = append(changes, file.changed)
		}
	}
	slices.SortFunc(changes, func(a, b error) int { return strings.Compare(a.Error(), b.Error()) })
	return errors.Join(append(changes, s.others.changed)...)
}

func (s *Suite) fillCases(entries map[*Case]*Entry) error {
	type weightSet struct{ prefix, dtype string }
	weights := map[weightSet]func() tensorfile.Tensors{}
	var group errgroup.Group
	group.SetLimit(runtime.GOMAXPROCS(0))
	for _, c := range s.Cases {
		entry, file, shared := entries[c], s.files[c.Group], s.files[weightsFile]
		set := weightSet{entry.Weights, c.Config.DType}
		if weights[set] == nil {
			weights[set] = sync.OnceValue(func() tensorfile.Tensors { return shared.under(set.prefix, set.dtype) })
		}
		caseWeights := weights[set]
		group.Go(func() (err error) {
			c.Changed = errors.Join(shared.changed, file.changed, s.others.changed)
			if c.Weights = caseWeights(); len(c.Weights) == 0 {
				return fmt.Errorf("%s has no tensors under %q", shared.name, entry.Weights)
			}
			for name, stored := range entry.Shared {
				if shared.Tensors[stored] == nil {
					return fmt.Errorf("%s has no tensor %q", shared.name, stored)
				}
				c.Weights = maps.Clone(c.Weights)
				c.Weights[name] = shared.Tensors[stored].As(tensorfile.DType(c.Config.DType))
			}
			if c.Inputs = file.under(c.Name+".inputs", c.Config.DType); len(c.Inputs) == 0 {
				return fmt.Errorf("%s has no inputs for case %s", file.name, c.Name)
			}
			if c.Expected, err = readExpected(file.Tensors, entry, c.Config.DType); err == nil && c.Config.Layer == Reference {
				c.Module, err = readModule(file.Tensors, entry, c.Expected[0].Value.Shape)
			}
			if err != nil {
				return fmt.Errorf("%s: %w", file.name, err)
			}
			return nil
		})
	}
	return group.Wait()
}

func readExpected(stored tensorfile.Tensors, entry *Entry, dtype string) ([]Expected, error) {
	gaps, err := readFinite(stored, entry.Name+".gaps")
	if err != nil {
		return nil, err
	}
	if len(gaps.Shape) != 2 || gaps.Shape[0] != len(entry.Results) {
		return nil, fmt.Errorf("%s.gaps has shape %v, and the manifest lists %d results", entry.Name, gaps.Shape, len(entry.Results))
	}
	expected := make([]Expected, len(entry.Results))
	for i, name := range entry.Results {
		key := entry.Name + "." + dtype + "." + name
		value, err := readFinite(stored, key)
		if err != nil {
			return nil, err
		}
		expected[i] = Expected{Name: name, Value: value}
		if tolerance.Of(dtype).Half {
			truth, err := readFinite(stored, entry.Name+"."+Float64+"."+name)
			if err != nil || !truth.Shape.Equal(value.Shape) {
				return nil, cmp.Or(err, fmt.Errorf("tensor %s has another shape in float64", key))
			}
			expected[i] = InHalf(name, dtype, truth, value.Data)
		} else if stored[key].DType.IsFloat() {
			row := gaps.Data[i*gaps.Shape[1]:][:gaps.Shape[1]]
			expected[i].OwnError = tolerance.OwnError(dtype, value.Data, row[0], row[1:]...)
			if err := tighten(&expected[i], dtype, stored, entry.Name); err != nil {
				return nil, err
			}
		}
	}
	return expected, nil
}

// tighten gives a tensor its shares. Few tensors have any, so the other dtype is read only for those.
func tighten(e *Expected, dtype string, stored tensorfile.Tensors, caseName string) error {
	if e.Tighten(dtype); e.Shares == nil {
		return nil
	}
	e.Shares = nil
	key := caseName + "." + tolerance.Of(dtype).Other + "." + e.Name
	if stored[key] == nil { // a long case is kept in one dtype
		return nil
	}
	other, err := readFinite(stored, key)
	if err == nil && other.Shape.Equal(e.Value.Shape) {
		e.Tighten(dtype, other.Data)
	}
	return err
}

// readFinite refuses what could let any answer pass: a tensor with no values, or an infinite one.
func readFinite(stored tensorfile.Tensors, name string) (tensor.Tensor[float64], error) {
	if stored[name] == nil {
		return tensor.Tensor[float64]{}, fmt.Errorf("tensor %s is missing", name)
	}
	value, err := tensorfile.Values[float64](stored[name])
	if err != nil {
		return value, fmt.Errorf("tensor %s: %w", name, err)
	}
	if len(value.Data) == 0 || slices.ContainsFunc(value.Data, func(v float64) bool { return !(math.Abs(v) <= math.MaxFloat64) }) {
		return value, fmt.Errorf("tensor %s is empty or not finite", name)
	}
	return value, nil
}

// Filter chooses cases for Load. It sees a case's name, group, config and tags, and no tensors yet.
// Filters are asked in order, so a later one sees only the cases that the earlier ones kept.
type Filter func(*Case) bool

// Glob keeps the cases whose name, ID or group matches a path.Match pattern.
func Glob(pattern string) (Filter, error) {
	if _, err := path.Match(pattern, ""); err != nil {
		return nil, fmt.Errorf("%q: %w", pattern, err)
	}
	matches := func(name string) bool {
		matched, _ := path.Match(pattern, name)
		return matched
	}
	return func(c *Case) bool { return matches(c.Name) || matches(c.ID()) || matches(c.Group) }, nil
}

// Shard takes "I/N", with I from 1 to N, and keeps every Nth case from the Ith on. A case's two
// dtypes stay together. The filter counts what it sees, so it serves one Load.
func Shard(text string) (Filter, error) {
	first, second, _ := strings.Cut(text, "/")
	index, errIndex := parseCount(first)
	total, errTotal := parseCount(second)
	if errIndex != nil || errTotal != nil || index < 1 || index > total {
		return nil, fmt.Errorf("%q is not I/N with I from 1 to N, such as 1/4", text)
	}
	position, name := -1, ""
	return func(c *Case) bool {
		if c.Name != name {
			position, name = position+1, c.Name
		}
		return position%total == index-1
	}, nil
}

// ErrChanged marks a fixture folder whose files can be read, and are not what was recorded.
var ErrChanged = errors.New("the fixtures have changed since they were recorded")

// recordedFile is a safetensors file, checked against its checksum and its .pt twin.
type recordedFile struct {
	*tensorfile.File
	name    string
	paths   []string // of its tensors, sorted
	changed error
}

// open fails if the file cannot be read. If it merely differs from the record, changed says how.
func (f *recordedFile) open(fsys fs.FS, stem string, checksums map[string]string) (err error) {
	f.name = stem + ".safetensors"
	if _, listed := checksums[f.name]; !listed {
		return fmt.Errorf("%s has no checksum for %s", ManifestName, f.name)
	}
	if f.File, err = f.openChecked(fsys, f.name, checksums[f.name]); err != nil {
		return err
	}
	f.paths = f.Tensors.Names()

	twinName := stem + ".pt"
	checksum, hasTwin := checksums[twinName]
	if !hasTwin { // a real model is stored once
		return nil
	}
	twin, err := f.openChecked(fsys, twinName, checksum)
	if err != nil {
		return err
	}
	defer twin.Close()
	if path := f.firstDifference(twin.Tensors); path != "" {
		f.noteChange(fmt.Errorf("%s and %s differ at %s", f.name, twinName, path))
	}
	return nil
}

func (f *recordedFile) noteChange(change error) {
	if f.changed != nil {
		change = fmt.Errorf("%w; %w", f.changed, change)
	}
	f.changed = change
}

func (f *recordedFile) openChecked(fsys fs.FS, name, checksum string) (*tensorfile.File, error) {
	if err := f.verify(fsys, name, checksum); err != nil {
		return nil, err
	}
	return tensorfile.OpenFS(fsys, name)
}

// verify notes a change if the named file has another checksum.
func (f *recordedFile) verify(fsys fs.FS, name, checksum string) error {
	// Opening a pipe would hang, and reading a device might never end.
	if info, err := fs.Stat(fsys, name); err == nil && !info.Mode().IsRegular() {
		return fmt.Errorf("%s is not a regular file", name)
	}
	file, err := fsys.Open(name)
	if err != nil {
		return err
	}
	defer file.Close()
	hash := sha256.New()
	if _, err := io.Copy(hash, file); err != nil {
		return fmt.Errorf("%s: %w", name, err)
	}
	if hex.EncodeToString(hash.Sum(nil)) != checksum {
		f.noteChange(fmt.Errorf("%s does not match its checksum", name))
	}
	return nil
}

// firstDifference returns the path of a tensor that is not the same, bit for bit, in twin.
func (f *recordedFile) firstDifference(twin tensorfile.Tensors) string {
	var ours, theirs bytes.Buffer
	for _, path := range f.paths {
		a, b := f.Tensors[path], twin[path]
		same := b != nil && a.DType == b.DType && a.Shape.Equal(b.Shape) &&
			readBytes(&ours, a) == nil && readBytes(&theirs, b) == nil && bytes.Equal(ours.Bytes(), theirs.Bytes())
		if !same {
			return path
		}
	}
	for path := range twin {
		if f.Tensors[path] == nil {
			return path
		}
	}
	return ""
}

func readBytes(buffer *bytes.Buffer, t *tensorfile.Tensor) error {
	reader, err := t.Reader()
	if err != nil {
		return err
	}
	buffer.Reset()
	_, err = buffer.ReadFrom(reader)
	return err
}

// under returns the tensors below a prefix, with floats cast to dtype. It searches the sorted paths,
// since a file holds the tensors of hundreds of cases.
func (f *recordedFile) under(prefix, dtype string) tensorfile.Tensors {
	if prefix != "" {
		prefix += "."
	}
	found := tensorfile.Tensors{}
	start, _ := slices.BinarySearch(f.paths, prefix)
	for _, path := range f.paths[start:] {
		name, below := strings.CutPrefix(path, prefix)
		if !below {
			break
		}
		found[name] = f.Tensors[path].As(tensorfile.DType(dtype))
	}
	return found
}
