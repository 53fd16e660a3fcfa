package tensorfile

import (
	"archive/zip"
	"errors"
	"fmt"
	"io"
	"path"
	"strings"
)

// archive is a zip file's directory. Entries are read as storages, straight from the file.
type archive struct {
	content *io.SectionReader
	entries map[string]*zip.File
}

func readZip(content *io.SectionReader) (*File, error) {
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
	var pickle string
	var arrays []string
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
		case strings.HasPrefix(name, "__MACOSX/"):
		case base == "data.pkl" && (pickle == "" || len(name) < len(pickle)):
			pickle = name
		case path.Ext(base) == ".npy":
			arrays = append(arrays, name)
		}
	}
	switch {
	case pickle != "":
		return readTorchZip(a, strings.TrimSuffix(pickle, "data.pkl"))
	case len(arrays) > 0:
		return readNpz(a, arrays)
	}
	return nil, errors.New("it is a zip archive, but not one from torch.save, TorchScript or numpy.savez; " +
		"if the weights file is inside, unpack it first")
}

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
	case entry.Method == zip.Deflate && entry.CompressedSize64 > 0 && entry.UncompressedSize64 < maxElements:
		s.deflated = int64(entry.CompressedSize64)
	case entry.CompressedSize64 != entry.UncompressedSize64:
		return nil, fmt.Errorf("the sizes of zip entry %q disagree", name)
	}
	return s, nil
}
