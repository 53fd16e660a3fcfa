package suite

import (
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/goblock/tensorfile"
)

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
