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

// externalFile is a file that holds tensors' data.
type externalFile struct {
	path string
	size int64
}

// externalData returns a tensor's part of a file beside the model.
func (r *reader) externalData(entries map[string]string, needed int64) (*io.SectionReader, error) {
	location := entries["location"]
	file, known := r.external[location]
	if !known {
		var err error
		if file, err = beside(r.Paths[0], location); err != nil {
			return nil, err
		}
		if r.external[location], r.External[location] = file, file.path; !slices.Contains(r.Paths, file.path) {
			r.Paths = append(r.Paths, file.path)
		}
	}
	offset, errOffset := strconv.ParseUint(cmp.Or(entries["offset"], "0"), 10, 62)
	length, errLength := strconv.ParseUint(cmp.Or(entries["length"], strconv.FormatInt(needed, 10)), 10, 62)
	if errOffset != nil || errLength != nil {
		return nil, fmt.Errorf("its place in %s is no offset and length: the model is corrupted", location)
	}
	if end := int64(offset + length); end > file.size {
		return nil, fmt.Errorf("its data file %s is truncated: it has %d bytes, and needs at least %d", location, file.size, end)
	}
	return io.NewSectionReader(reopened(file.path), int64(offset), int64(length)), nil
}

// beside finds a data file, which must be in the model's folder. It may be a link only to a file in that folder or,
// if the model is a link too, in the folder of what the model links to. That is how Hugging Face's cache keeps them.
func beside(model, location string) (file externalFile, err error) {
	if !filepath.IsLocal(location) {
		return file, fmt.Errorf("its data is at %q, which is not in the model's folder, so it is not read", location)
	}
	file.path = filepath.Join(filepath.Dir(model), location)
	target, err := resolve(file.path)
	if errors.Is(err, fs.ErrNotExist) {
		return file, fmt.Errorf("its data file %s is missing: it must be copied along with the model", file.path)
	}
	folder, errFolder := resolve(filepath.Dir(model))
	original, errOriginal := resolve(model)
	if err := cmp.Or(err, errFolder, errOriginal); err != nil {
		return file, err
	}
	holds := func(folder string) bool {
		relative, err := filepath.Rel(folder, target)
		return err == nil && filepath.IsLocal(relative)
	}
	if !holds(folder) && !holds(filepath.Dir(original)) {
		return file, fmt.Errorf("its data file %s is a link that leaves the model's folder, so it is not read", file.path)
	}
	if file.size, err = regularSize(file.path); err != nil {
		return file, fmt.Errorf("its data file %s: %w", file.path, err)
	}
	return file, nil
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
	for _, file := range r.external {
		stored = max(stored, float64(file.size))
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
