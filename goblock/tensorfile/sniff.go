package tensorfile

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"strings"
)

const (
	headBytes     = 512
	byteOrderMark = "\xef\xbb\xbf"
)

// errIndex says that a file is JSON, which only a caller that knows its folder can follow.
var errIndex = errors.New("it is JSON, not a tensor file")

func readByContent(content *io.SectionReader) (file *File, err error) {
	head := make([]byte, min(content.Size(), headBytes))
	if err := readAt(content, head, 0); err != nil {
		return nil, err
	}
	// Safetensors starts with a length, whose low bytes may spell any other format's mark, so it goes first.
	hasHeader := len(head) > 8 && head[8] == '{'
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
	return file, checkFileExpansion(file.Tensors, content.Size())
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
	{"GGUF", "it is a GGUF file, which is not read; use the model's safetensors"},
	{"\x89HDF", "it is an HDF5 file, which is not read; use the model's PyTorch weights"},
	{"\xff\xfe", "it is UTF-16 text, not a tensor file; an index must be saved as UTF-8"},
	{"\xfe\xff", "it is UTF-16 text, not a tensor file; an index must be saved as UTF-8"},
}

// whatElse says what a file is that holds no tensors.
func whatElse(head []byte) error {
	text := strings.TrimLeft(strings.TrimPrefix(string(head), byteOrderMark), " \t\r\n")
	for _, format := range otherFormats {
		if strings.HasPrefix(text, format.start) {
			return errors.New(format.cause)
		}
	}
	const tarMark = 257
	switch {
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
