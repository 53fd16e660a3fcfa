package tensorfile

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
)

// Format is a kind of file.
type Format string

// The formats that Open reads.
const (
	Safetensors Format = "safetensors"
	TorchZip    Format = "torch.save"
	TorchLegacy Format = "torch.save (legacy)"
	TorchScript Format = "TorchScript"
	Npy         Format = "npy"
	Npz         Format = "npz"
)

// smallFileBytes is the size up to which a file on disk is read at once and holds no descriptor.
const smallFileBytes = 1 << 20

// File is an open tensor file, or set of shards. Its tensors can be read until it is closed.
type File struct {
	Tensors Tensors
	// Transient are the buffers that a pickled module marks as no part of its state.
	Transient Tensors
	Format    Format
	Metadata  map[string]string // from a safetensors header
	Shards    []string          // the files that an index or a folder stood for
	Paths     []string          // of every file that holds its data

	closers []io.Closer
}

// Open opens a tensor file, an index of shards, or a folder that holds a model's weights.
func Open(path string) (*File, error) { return openAs(path, diskFS{}, filepath.ToSlash(path)) }

// OpenFS is [Open] within a file system, such as an embedded one.
func OpenFS(fsys fs.FS, name string) (*File, error) { return openAs(name, fsys, name) }

// openAs is open, with the name that its errors give the file.
func openAs(shown string, fsys fs.FS, name string) (*File, error) {
	file, err := open(fsys, name)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", shown, err)
	}
	return file, nil
}

// Close releases the files. Values that were already read stay valid.
func (f *File) Close() error {
	var errs []error
	for _, closer := range f.closers {
		errs = append(errs, closer.Close())
	}
	f.closers = nil
	return errors.Join(errs...)
}

// diskFS is the machine's file system, with paths as the user wrote them, which os.DirFS would refuse.
type diskFS struct{}

func (diskFS) Open(name string) (fs.File, error) { return os.Open(filepath.FromSlash(name)) }

func (diskFS) Stat(name string) (fs.FileInfo, error) { return os.Stat(filepath.FromSlash(name)) }

func open(fsys fs.FS, name string) (*File, error) {
	if fsys == nil {
		return nil, errors.New("the file system is nil")
	}
	info, err := fs.Stat(fsys, name)
	if err != nil {
		return nil, withoutPath(err)
	}
	if info.IsDir() {
		return openFolder(fsys, name)
	}
	file, err := openFile(fsys, name, info)
	if errors.Is(err, errIndex) {
		return openIndex(fsys, name, info.Size())
	}
	return file, err
}

func openFile(fsys fs.FS, name string, info fs.FileInfo) (*File, error) {
	if !info.Mode().IsRegular() { // opening a pipe could wait for ever
		return nil, errors.New("it is not a regular file; save a pipe's output to a file first")
	}
	handle, err := fsys.Open(name)
	if err != nil {
		return nil, withoutPath(err)
	}
	content, seekable := handle.(io.ReaderAt)
	if _, onDisk := handle.(*os.File); !seekable || onDisk && info.Size() <= smallFileBytes {
		defer handle.Close()
		data := make([]byte, info.Size())
		if err := readFull(handle, data); err != nil {
			return nil, withoutPath(err)
		}
		return readByContent(name, io.NewSectionReader(bytes.NewReader(data), 0, info.Size()))
	}
	file, err := readByContent(name, io.NewSectionReader(content, 0, info.Size()))
	if err != nil {
		handle.Close()
		return nil, err
	}
	file.closers = append(file.closers, handle)
	return file, nil
}

// withoutPath drops a path that the caller is about to give.
func withoutPath(err error) error {
	if pathErr, ok := err.(*fs.PathError); ok { //nolint:errorlint // a wrapped error's context is wanted
		return pathErr.Err
	}
	return err
}
