package tensorfile

import (
	"bytes"
	"encoding/binary"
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
	Tensors  Tensors
	Format   Format
	Metadata map[string]string // from a safetensors header
	Shards   []string          // the files that an index or a folder stood for

	closers []io.Closer
}

// Open opens a tensor file, an index of shards, or a folder that holds a model's weights.
func Open(path string) (*File, error) {
	file, err := open(diskFS{}, filepath.ToSlash(path))
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return file, nil
}

// OpenFS is [Open] within a file system, such as an embedded one.
func OpenFS(fsys fs.FS, name string) (*File, error) {
	file, err := open(fsys, name)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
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

func open(fsys fs.FS, name string) (*File, error) {
	handle, err := fsys.Open(name)
	if err != nil {
		return nil, withoutPath(err)
	}
	content, keepOpen, err := contentOf(handle)
	var file *File
	if err == nil {
		file, err = readByContent(content)
	}
	if err != nil || !keepOpen {
		handle.Close()
		return file, withoutPath(err)
	}
	file.closers = append(file.closers, handle)
	return file, nil
}

// contentOf gives random access to a file, and says whether that goes through the handle.
func contentOf(handle fs.File) (content *io.SectionReader, keepOpen bool, err error) {
	info, err := handle.Stat()
	if err != nil {
		return nil, false, err
	}
	_, onDisk := handle.(*os.File)
	if r, ok := handle.(io.ReaderAt); ok && (!onDisk || info.Size() > smallFileBytes) {
		return io.NewSectionReader(r, 0, info.Size()), true, nil
	}
	data := make([]byte, info.Size())
	return io.NewSectionReader(bytes.NewReader(data), 0, info.Size()), false, readFull(handle, data)
}

func withoutPath(err error) error {
	if pathErr, ok := err.(*fs.PathError); ok { //nolint:errorlint // a wrapped error's context is wanted
		return pathErr.Err
	}
	return err
}

func readByContent(r *io.SectionReader) (*File, error) {
	head := make([]byte, min(r.Size(), 512))
	if err := readAt(r, head, 0); err != nil {
		return nil, err
	}
	if len(head) > 8 && head[8] == '{' {
		return readSafetensors(r, binary.LittleEndian.Uint64(head))
	}
	return nil, errors.New("not a tensor file")
}
