// Package gguffile reads the metadata of a GGUF file and the list of its tensors, and none of their data.
package gguffile

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"

	parser "github.com/gpustack/gguf-parser-go"
)

// File is a GGUF file, or all the parts of one.
type File struct {
	Paths []string
	// Metadata holds each value as text. Of an array it has only the length and the type.
	Metadata map[string]string
	Tensors  parser.GGUFTensorInfos
}

// Is reports whether a file is named as a GGUF file is, or begins as one.
func Is(path string) bool {
	if strings.EqualFold(filepath.Ext(path), ".gguf") {
		return true
	} else if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() {
		return false
	}
	file, err := os.Open(path)
	if err != nil {
		return false
	}
	defer file.Close()
	magic, _ := io.ReadAll(io.LimitReader(file, 4))
	return string(magic) == "GGUF"
}

// Open reads a file, given any of its parts.
func Open(path string) (file *File, err error) {
	defer func() {
		if cause := recover(); cause != nil { // the parser panics on some impossible sizes
			file, err = nil, fmt.Errorf("%s is cut short or damaged: %v", path, cause)
		}
	}()
	file = &File{Paths: parser.CompleteShardGGUFFilename(path), Metadata: map[string]string{}}
	if file.Paths == nil {
		file.Paths = []string{path}
	}
	for i, part := range file.Paths {
		if info, err := os.Stat(part); err != nil && len(file.Paths) > 1 {
			return nil, fmt.Errorf("part %d of %d is missing: %w", i+1, len(file.Paths), err)
		} else if err == nil && !info.Mode().IsRegular() {
			return nil, fmt.Errorf("%s is not a regular file", part)
		}
	}
	read, err := parser.ParseGGUFFile(path, parser.SkipLargeMetadata())
	_, isUnreadable := errors.AsType[*os.PathError](err)
	switch {
	case isUnreadable:
		return nil, err
	case errors.Is(err, parser.ErrGGUFFileInvalidFormat):
		return nil, fmt.Errorf("%s is not a GGUF file: it does not begin with those letters", path)
	case err != nil:
		return nil, fmt.Errorf("%s is cut short or damaged: %w", path, err)
	case read.TensorInfos.Bytes() > uint64(read.ModelSize):
		return nil, fmt.Errorf("%s is cut short: its tensors need %d bytes, and its parts hold %d", path, read.TensorInfos.Bytes(), uint64(read.ModelSize))
	}
	for _, entry := range read.Header.MetadataKV {
		file.Metadata[entry.Key] = fmt.Sprint(entry.Value)
		if array, isArray := entry.Value.(parser.GGUFMetadataKVArrayValue); isArray {
			file.Metadata[entry.Key] = fmt.Sprintf("[%d of %s]", array.Len, array.Type)
		}
	}
	if count := file.Metadata["split.count"]; len(file.Paths) == 1 && count != "" && count != "0" && count != "1" {
		return nil, fmt.Errorf("%s is one of %s parts, and the others are found only by names such as model-00001-of-0000%[2]s.gguf", path, count)
	}
	file.Tensors = read.TensorInfos
	return file, nil
}
