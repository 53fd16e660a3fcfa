package onnxfile

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
)

// externalData returns a tensor's part of a file beside the model.
func (r *reader) externalData(entries map[string]string, needed int64) (*io.SectionReader, error) {
	location := entries["location"]
	if r.External[location] == "" {
		path, size, err := beside(r.Paths[0], location)
		if err != nil {
			return nil, err
		}
		if r.External[location], r.sizes[location] = path, size; !slices.Contains(r.Paths, path) {
			r.Paths = append(r.Paths, path)
		}
	}
	offset, errOffset := strconv.ParseUint(cmp.Or(entries["offset"], "0"), 10, 62)
	length, errLength := strconv.ParseUint(cmp.Or(entries["length"], strconv.FormatInt(needed, 10)), 10, 62)
	if errOffset != nil || errLength != nil {
		return nil, fmt.Errorf("its place in %s is no offset and length: the model is corrupted", location)
	}
	if end := int64(offset + length); end > r.sizes[location] {
		return nil, fmt.Errorf("its data file %s is truncated: it has %d bytes, and needs at least %d", location, r.sizes[location], end)
	}
	return io.NewSectionReader(reopened(r.External[location]), int64(offset), int64(length)), nil
}

// beside finds a data file, which must be in the model's folder. It may be a link only to a file in that folder or,
// if the model is a link too, in the folder of what the model links to. That is how Hugging Face's cache keeps them.
func beside(model, location string) (path string, size int64, err error) {
	if !filepath.IsLocal(location) {
		return "", 0, fmt.Errorf("its data is at %q, which is not in the model's folder, so it is not read", location)
	}
	path = filepath.Join(filepath.Dir(model), location)
	target, err := resolve(path)
	if errors.Is(err, fs.ErrNotExist) {
		return "", 0, fmt.Errorf("its data file %s is missing: it must be copied along with the model", path)
	}
	folder, errFolder := resolve(filepath.Dir(model))
	original, errOriginal := resolve(model)
	if err := cmp.Or(err, errFolder, errOriginal); err != nil {
		return "", 0, err
	}
	holds := func(folder string) bool {
		relative, err := filepath.Rel(folder, target)
		return err == nil && filepath.IsLocal(relative)
	}
	if !holds(folder) && !holds(filepath.Dir(original)) {
		return "", 0, fmt.Errorf("its data file %s is a link that leaves the model's folder, so it is not read", path)
	}
	if size, err = regularSize(path); err != nil {
		return "", 0, fmt.Errorf("its data file %s: %w", path, err)
	}
	return path, size, nil
}

func resolve(path string) (string, error) {
	absolute, err := filepath.Abs(path)
	if err != nil {
		return "", err
	}
	return filepath.EvalSymlinks(absolute)
}

// regularSize refuses a pipe or a device, which could block a read for ever.
func regularSize(path string) (int64, error) {
	info, err := os.Stat(path)
	if err != nil {
		return 0, err
	}
	if !info.Mode().IsRegular() {
		return 0, errors.New("it is not a regular file")
	}
	return info.Size(), nil
}

// checkExpansion refuses a model whose tensors all point at the same data, and would fill a disk if written out.
func (r *reader) checkExpansion() {
	const least, most = 4 << 30, 1000
	stored, written := float64(r.size), 0.0
	for _, size := range r.sizes {
		stored = max(stored, float64(size))
	}
	for _, t := range r.Tensors {
		written += float64(t.Bytes())
	}
	if written > max(least, most*stored) {
		r.fail(fmt.Errorf("its tensors hold more than %d times what its files do", most))
	}
}

// reopened is a file that is opened for each read, so that a model needs no closing.
type reopened string

func (path reopened) ReadAt(p []byte, offset int64) (int, error) {
	file, err := os.Open(string(path))
	if err != nil {
		return 0, err
	}
	defer file.Close()
	return file.ReadAt(p, offset)
}
