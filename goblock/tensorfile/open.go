package tensorfile

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"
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

const (
	headBytes     = 512
	byteOrderMark = "\xef\xbb\xbf"
)

// errIndex says that a file is JSON, which only a caller that knows its folder can follow.
var errIndex = errors.New("it is JSON, not a tensor file")

// ErrONNX is the error for an ONNX file, which this package does not read.
var ErrONNX = errors.New("it is an ONNX file; `torchparity convert` writes its weights as safetensors")

// onnxStart is the version of that format and then any field, in hexadecimal.
var onnxStart = regexp.MustCompile("^08[01].(12|1a|22|28|32|3a|42|72)")

func readByContent(name string, content *io.SectionReader) (file *File, err error) {
	head := make([]byte, min(content.Size(), headBytes))
	if err := readAt(content, head, 0); err != nil {
		return nil, err
	}
	// Safetensors starts with a length, whose low bytes may spell any other format's mark, so it goes first.
	hasHeader := len(head) > 8 && opensJSON(head[8:])
	switch {
	case hasHeader && binary.LittleEndian.Uint32(head[4:]) == 0:
		file, err = readSafetensors(content, binary.LittleEndian.Uint64(head))
	case bytes.HasPrefix(head, []byte("PK\x03\x04")):
		file, err = readZip(content)
	case bytes.HasPrefix(head, []byte(npyMagic)):
		file, err = readNpy(content)
	case bytes.Contains(head[:min(len(head), 24)], []byte(legacyMagic)):
		file, err = readTorchLegacy(content)
	case hasHeader && !isText(head[:8]):
		file, err = readSafetensors(content, binary.LittleEndian.Uint64(head))
	default:
		err = whatElse(head)
	}
	if err != nil {
		return nil, err
	}
	file.Paths = []string{name}
	return file, checkFileExpansion(file.Tensors, content.Size())
}

// opensJSON allows white space before the brace, even more of it than a head holds.
func opensJSON(text []byte) bool {
	text = bytes.TrimLeft(text, " \t\r\n")
	return len(text) == 0 || text[0] == '{'
}

// otherFormats are the things that are mistaken for weights files, by how they start.
var otherFormats = []struct{ start, cause string }{
	{"version https://git-lfs", "it is a Git LFS pointer, not the file itself; run `git lfs pull`"},
	{"/annex/objects/", "it is a git-annex pointer, not the file itself; run `git annex get`"},
	{"<", "it is an HTML or XML page, not a tensor file: the download probably failed or needs a login"},
	{"\x1f\x8b", "it is compressed with gzip; unpack it first"},
	{"\x28\xb5\x2f\xfd", "it is compressed with zstd; unpack it first"},
	{"\xfd7zXZ", "it is compressed with xz; unpack it first"},
	{"BZh", "it is compressed with bzip2; unpack it first"},
	{"PK\x05\x06", "it is an empty zip archive"},
	{"7z\xbc\xaf", "it is a 7z archive; unpack it first"},
	{"Rar!", "it is a RAR archive; unpack it first"},
	{"\x04\x22\x4d\x18", "it is compressed with LZ4; unpack it first"},
	{"\xff\xfe", "it is UTF-16 text, not a tensor file; an index must be saved as UTF-8"},
	{"\xfe\xff", "it is UTF-16 text, not a tensor file; an index must be saved as UTF-8"},
}

// otherData are the formats of weights and tables that are not read, by their first bytes in hexadecimal.
var otherData = []struct{ start, name string }{
	{"47475546", "a GGUF file"},
	{"(6c6d|666d|746a|616c)6767", "a GGML file"},
	{"89484446", "an HDF5 file"},
	{"4d41544c4142", "a MATLAB file"},
	{"434446(01|02|05)", "a NetCDF file"},
	{"50415231", "a Parquet file"},
	{"4152524f5731", "an Arrow file"},
	{"53514c69746520", "an SQLite database"},
	{"(66|70)747274", "a TensorRT engine"},
	{".{8}54464c33", "a TensorFlow Lite file"},
	{".{8}45543.3.", "an ExecuTorch file"},
	{".{8}50544d46", "a PyTorch Mobile file"},
	{"080112", "a TensorFlow SavedModel"},
	{"(8[1-9a-f]|de....)([ab].|d9)", "a MessagePack file, such as Flax writes"},
	{"78(01|5e|9c|da)", "a zlib stream, such as joblib writes"},
}

// whatElse says what a file is that holds no tensors.
func whatElse(head []byte) error {
	text := strings.TrimLeft(strings.TrimPrefix(string(head), byteOrderMark), " \t\r\n")
	for _, format := range otherFormats {
		if strings.HasPrefix(text, format.start) {
			return errors.New(format.cause)
		}
	}
	for _, format := range otherData {
		if regexp.MustCompile("^"+format.start).MatchString(hex.EncodeToString(head)) && !isText(head) {
			return fmt.Errorf("it is %s, which is not read; use the model's safetensors or PyTorch weights", format.name)
		}
	}
	const tarMark = 257
	switch {
	case onnxStart.MatchString(hex.EncodeToString(head)):
		return ErrONNX
	case len(head) == 0:
		return errors.New("the file is empty")
	case len(bytes.Trim(head, "\x00")) == 0:
		return errors.New("the file is zero-filled where its header should be: a copy or download did not finish")
	case strings.HasPrefix(text, "{") && isText(head):
		return errIndex
	case len(head) < 16 && !isText(head):
		return truncated(16, int64(len(head)))
	case len(head) > tarMark && bytes.HasPrefix(head[tarMark:], []byte("ustar")):
		return errors.New("it is a tar archive; unpack it first or, if it is from PyTorch 0.1, save it again with a later version")
	case len(head) > 1 && head[0] == 0x80 && head[1] <= 5:
		return errors.New("it is a plain Python pickle, not a file from torch.save; load it in Python and save it with torch.save")
	case isText(head):
		return errors.New("it is text, not a tensor file")
	}
	return errors.New("it is corrupted, or not a torch.save, TorchScript, safetensors, npy or npz file")
}

func isText(head []byte) bool {
	return !bytes.ContainsFunc(head, func(r rune) bool { return r < ' ' && r != '\t' && r != '\r' && r != '\n' })
}
