package tensorfile

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"slices"
	"unicode/utf8"
)

// SaveOptions are the less usual arguments of [SaveContext].
type SaveOptions struct {
	Metadata map[string]string
	Progress func(bytes int64) // called with each further amount of tensor data written
}

// Save writes a safetensors file, streaming the data. The file appears whole or not at all.
// Tied tensors are each written in full, as the format cannot share data.
func Save(path string, tensors Tensors) error {
	return SaveContext(context.Background(), path, tensors, SaveOptions{})
}

// SaveContext is [Save] that can be cancelled, and takes options.
func SaveContext(ctx context.Context, path string, tensors Tensors, options SaveOptions) error {
	names, header, err := encodeHeader(tensors, options.Metadata)
	if err != nil {
		return err
	}
	total := int64(len(header))
	for _, t := range tensors {
		total += t.Bytes()
	}
	return writeAtomically(path, func(file io.Writer) error {
		w := bufio.NewWriterSize(file, int(min(total, chunkBytes)))
		if _, err := w.Write(header); err != nil {
			return err
		}
		for _, name := range names {
			if err := writeTensor(ctx, w, tensors[name], options.Progress); err != nil {
				return fmt.Errorf("tensor %q: %w", name, err)
			}
		}
		return w.Flush()
	})
}

// Savable says why [Save] would refuse the tensor, or returns nil.
func (t *Tensor) Savable() error {
	switch {
	case t == nil:
		return errors.New("it is nil")
	case t.unreadable != nil:
		return t.unreadable
	case t.DType == float4Pair && len(t.Shape) > 0:
	case dtypes[t.DType].safetensors == "":
		return fmt.Errorf("safetensors has no dtype for %s", t.DType)
	}
	return nil
}

// encodeHeader returns the order of the tensors in the file, and all that precedes them.
func encodeHeader(tensors Tensors, metadata map[string]string) (names []string, header []byte, err error) {
	names = tensors.Names()
	for _, name := range names {
		if name == metadataKey || !utf8.ValidString(name) {
			return nil, nil, fmt.Errorf("safetensors cannot hold a tensor named %q", name)
		}
		if err := tensors[name].Savable(); err != nil {
			return nil, nil, fmt.Errorf("tensor %q: %w", name, err)
		}
	}
	// Widest elements first, so that every tensor is aligned for readers that map the file.
	slices.SortStableFunc(names, func(a, b string) int {
		return cmp.Compare(tensors[b].DType.Bits(), tensors[a].DType.Bits())
	})
	entries := make(map[string]any, len(names)+1)
	if len(metadata) > 0 {
		entries[metadataKey] = metadata
	}
	offset := 0
	for _, name := range names {
		t := tensors[name]
		end := offset + int(t.Bytes())
		if end < offset {
			return nil, nil, tooMany("the size of the file", math.MaxInt)
		}
		dtype, shape := t.DType, append([]int{}, t.Shape...)
		if dtype == float4Pair {
			dtype, shape[len(shape)-1] = float4, 2*shape[len(shape)-1]
		}
		entries[name] = headerEntry{dtypes[dtype].safetensors, shape, []int{offset, end}}
		offset = end
	}
	text, err := json.Marshal(entries)
	if err != nil {
		return nil, nil, err
	}
	text = append(text, bytes.Repeat([]byte(" "), -len(text)&7)...)
	if len(text) > maxHeaderBytes {
		return nil, nil, overLimit("the size of the safetensors header", uint64(len(text)), maxHeaderBytes)
	}
	return names, append(binary.LittleEndian.AppendUint64(nil, uint64(len(text))), text...), nil
}

func writeTensor(ctx context.Context, w *bufio.Writer, t *Tensor, progress func(int64)) error {
	r, err := t.Reader()
	if err != nil {
		return err
	}
	for left := t.Bytes(); left > 0; {
		if err := ctx.Err(); err != nil {
			return err
		}
		n, err := io.CopyN(w, r, min(left, 16*chunkBytes))
		if err != nil {
			return err
		}
		left -= n
		if progress != nil {
			progress(n)
		}
	}
	return nil
}

// writeAtomically writes beside path and renames, so that a failure leaves whatever was there.
func writeAtomically(path string, write func(io.Writer) error) error {
	previous, statErr := os.Stat(path)
	replacing, mode := statErr == nil, fs.FileMode(0o666)
	if replacing {
		if !previous.Mode().IsRegular() {
			return fmt.Errorf("cannot write %s: it is not a regular file", path)
		}
		mode = previous.Mode().Perm()
	}
	temporary := filepath.Join(filepath.Dir(path), "."+rand.Text()+".partial")
	file, err := os.OpenFile(temporary, os.O_WRONLY|os.O_CREATE|os.O_EXCL, mode)
	if err != nil {
		return fmt.Errorf("cannot write %s: %w", path, errors.Unwrap(err))
	}
	defer os.Remove(temporary) // there is none after the rename
	defer file.Close()
	if err := write(struct{ io.Writer }{file}); err != nil {
		return err
	}
	if replacing { // only then can a power cut cost data that was safe before
		if err := file.Sync(); err != nil {
			return err
		}
	}
	if err := file.Close(); err != nil {
		return err
	}
	return os.Rename(temporary, path)
}
