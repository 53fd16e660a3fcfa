package tensorfile

import (
	"archive/zip"
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"path"
	"slices"
	"strings"
)

// archive is a zip file's directory. Entries are read as storages, straight from the file.
type archive struct {
	content *io.SectionReader
	entries map[string]*zip.File
}

func readZip(content *io.SectionReader) (*File, error) {
	if err := checkOneArchive(content); err != nil {
		return nil, err
	}
	directory := &budgetedReader{ReaderAt: content, left: maxHeaderBytes}
	reader, err := zip.NewReader(directory, content.Size())
	if errors.Is(err, errLimit) {
		return nil, err
	} else if reader == nil {
		return nil, fmt.Errorf("%w or corrupted: it starts as a zip archive, but the directory at its end is missing or damaged; "+
			"copy or download it again", errTruncated)
	}
	directory.left = 1 << 62
	a := archive{content, map[string]*zip.File{}}
	var pickles, files []string
	room := uint64(content.Size())
	for _, entry := range reader.File {
		if entry.CompressedSize64 > room {
			return nil, errors.New("the zip archive is corrupted: its entries add up to more than the file holds")
		}
		room -= entry.CompressedSize64
		name := strings.ReplaceAll(entry.Name, `\`, "/")
		if a.entries[name] != nil {
			return nil, fmt.Errorf("the zip archive is corrupted: it has two entries named %q", name)
		}
		a.entries[name] = entry
		switch base := path.Base(name); {
		case strings.HasPrefix(name, "__MACOSX/") || strings.HasSuffix(name, "/") || base == ".DS_Store":
		case base == "data.pkl":
			pickles = append(pickles, name)
		default:
			files = append(files, name)
		}
	}
	for _, name := range files {
		if cause := otherArchives[path.Base(name)]; cause != "" {
			return nil, errors.New(cause)
		}
	}
	hasArrays := slices.ContainsFunc(files, func(name string) bool { return path.Ext(name) == ".npy" })
	switch {
	case len(pickles) > 1 || len(pickles) == 1 && hasArrays:
		return nil, fmt.Errorf("%w: the zip archive holds more than one saved object; unpack it first", errSeveral)
	case len(pickles) == 1:
		return readTorchZip(a, strings.TrimSuffix(pickles[0], "data.pkl"))
	case hasArrays:
		return readNpz(a, files)
	}
	return nil, errors.New("it is a zip archive, but not one from torch.save, TorchScript or numpy.savez; " +
		"if the weights file is inside, unpack it first")
}

// otherArchives are the zip formats that are not read, by an entry that each has.
var otherArchives = map[string]string{
	"archive_format":                   "it is a torch.export archive, which is not read; save the program's state_dict",
	"serialized_exported_program.json": "it is a torch.export archive, which is not read; save the program's state_dict",
	"extern_modules":                   "it is a torch.package archive, which is not read; save the model's state_dict",
	"model.weights.h5":                 "it is a Keras archive, which is not read; use the model's PyTorch weights",
}

// checkOneArchive makes sure that the directory at the file's end describes the file from its first byte to its last.
// archive/zip would read one of several archives in a row, and say nothing.
func checkOneArchive(content *io.SectionReader) error {
	const endBytes, locatorBytes, end64Bytes, maxComment = 22, 20, 56, 1 << 16
	tail := make([]byte, min(content.Size(), end64Bytes+locatorBytes+endBytes+maxComment))
	tailStart := content.Size() - int64(len(tail))
	if err := readAt(content, tail, tailStart); err != nil {
		return err
	}
	at := bytes.LastIndex(tail[:max(0, len(tail)-endBytes+4)], []byte("PK\x05\x06"))
	if at < 0 {
		return nil // it was cut short, as archive/zip will find
	}
	number, end := binary.LittleEndian, tail[at:]
	claimed := uint64(number.Uint32(end[12:])) + uint64(number.Uint32(end[16:])) // the directory's size and place
	if locator := tail[max(0, at-locatorBytes):]; bytes.HasPrefix(locator, []byte("PK\x06\x07")) {
		claimed = number.Uint64(locator[8:]) + end64Bytes + locatorBytes
	}
	afterComment := end[min(len(end), endBytes+int(number.Uint16(end[20:]))):]
	if claimed != uint64(tailStart+int64(at)) || len(bytes.Trim(afterComment, "\x00")) > 0 {
		return errSeveralArchives
	}
	return nil
}

const joinDistributed = "join the folder with `python -m torch.distributed.checkpoint.format_utils dcp_to_torch FOLDER OUT.pt`"

var errSeveralArchives = fmt.Errorf("%w: more data comes before or after its zip archive. "+
	"If it is a .distcp file of torch.distributed.checkpoint, %s", errSeveral, joinDistributed)

// budgetedReader stops archive/zip from building an enormous directory.
type budgetedReader struct {
	io.ReaderAt
	left int64
}

func (b *budgetedReader) ReadAt(p []byte, offset int64) (int, error) {
	if b.left -= int64(len(p)); b.left < 0 {
		return 0, tooMany("the size of the zip directory", maxHeaderBytes)
	}
	return b.ReaderAt.ReadAt(p, offset)
}

func (a archive) storage(name string) (*storage, error) {
	entry := a.entries[name]
	if entry == nil {
		return nil, fmt.Errorf("the zip archive has no entry %q", name)
	}
	start, err := entry.DataOffset()
	if err != nil {
		return nil, fmt.Errorf("the header of zip entry %q is damaged", name)
	}
	s := &storage{data: a.content, start: start, size: int64(entry.UncompressedSize64), checksum: entry.CRC32}
	const encrypted = 1
	switch {
	case entry.Flags&encrypted != 0:
		return nil, fmt.Errorf("zip entry %q is encrypted", name)
	case start > a.content.Size() || entry.CompressedSize64 > uint64(a.content.Size()-start):
		return nil, fmt.Errorf("zip entry %q runs past the end of the file", name)
	case entry.Method != zip.Store && entry.Method != zip.Deflate:
		return nil, fmt.Errorf("zip entry %q is compressed by method %d, and only deflate is read", name, entry.Method)
	case entry.Method == zip.Deflate && entry.CompressedSize64 > 0 && entry.UncompressedSize64 < 1<<46:
		s.deflated = int64(entry.CompressedSize64)
	case entry.CompressedSize64 != entry.UncompressedSize64:
		return nil, fmt.Errorf("the sizes of zip entry %q disagree", name)
	}
	return s, nil
}
