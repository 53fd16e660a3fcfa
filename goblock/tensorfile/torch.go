package tensorfile

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"strings"
)

// legacyMagic is the number that the first pickle of a legacy torch.save file holds.
const legacyMagic = "\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"

var storageDTypes = dtypesBy(func(facts dtypeFacts) string { return facts.storage })

// storages resolves a pickle's persistent ids, which stand for the data that is kept outside it.
type storages struct {
	byKey map[string]*typedStorage
	find  func(key string, size int64) (*storage, error)
}

// load takes ("storage", class, key, device, length), with a further element in legacy files.
func (s storages) load(id any) (any, error) {
	a := &arguments{rest: sequenceOf(id)}
	if kind := next[string](a); kind == "module" { // a legacy file keeps each module's source beside its class
		return a.optional(), nil
	}
	class, key, _, length := nameOf(a.optional()), next[string](a), a.optional(), next[int](a)
	dtype := storageDTypes[strings.TrimSuffix(class, "Storage")]
	if class == "UntypedStorage" || class == "_UntypedStorage" {
		dtype = Uint8
	}
	if a.bad || length < 0 || length > maxElements || dtype == "" {
		return nil, errors.New("it refers to a storage of an unknown form")
	}
	if s.byKey[key] == nil {
		found, err := s.find(key, int64(length)*int64(dtype.size()))
		if err != nil {
			return nil, err
		}
		s.byKey[key] = &typedStorage{storage: found, dtype: dtype}
	}
	typed := &typedStorage{storage: s.byKey[key].storage, dtype: dtype}
	if view := sequenceOf(a.optional()); len(view) == 3 {
		offset, _ := view[1].(int)
		typed.offset = int64(min(max(offset, 0), length)) * int64(dtype.size())
	}
	return typed, nil
}

func readTorchZip(a archive, root string) (*File, error) {
	file := &File{Format: TorchZip, Tensors: Tensors{}}
	err := a.readPickle(file, root, "data")
	if err == nil && a.entries[root+"constants.pkl"] != nil {
		file.Format = TorchScript
		err = a.readPickle(file, root, "constants", step{key: "constants"}) // a frozen module's weights
	}
	return file, corrupted("the file", err)
}

// readPickle adds the tensors of NAME.pkl, whose storages are the entries NAME/KEY.
func (a archive) readPickle(file *File, root, name string, path ...step) error {
	bigEndian, err := a.isBigEndian(root)
	if err != nil {
		return err
	}
	entry, err := a.storage(root + name + ".pkl")
	if err != nil {
		return err
	}
	if entry.size > maxPickleBytes {
		return overLimit("the size of the pickle", uint64(entry.size), maxPickleBytes)
	}
	// The checksum comes first, as it gives a plainer cause than whatever a damaged pickle trips over.
	if _, err := io.Copy(io.Discard, entry.whole()); err != nil {
		return err
	}
	loader := storages{map[string]*typedStorage{}, func(key string, _ int64) (*storage, error) {
		s, err := a.storage(root + name + "/" + key)
		if err == nil {
			s.bigEndian = bigEndian
		}
		return s, err
	}}
	value, err := unpickle(newPickleScanner(entry), loader.load)
	if err != nil {
		return err
	}
	return nameTensors(file, value, path...)
}

func (a archive) isBigEndian(root string) (bool, error) {
	if a.entries[root+"byteorder"] == nil {
		return false, nil
	}
	s, err := a.storage(root + "byteorder")
	if err != nil {
		return false, err
	}
	order, err := io.ReadAll(io.LimitReader(s.whole(), 16))
	if err == nil && string(order) != "little" && string(order) != "big" {
		err = fmt.Errorf("its byte order is %q", order)
	}
	return string(order) == "big", err
}

func readTorchLegacy(content *io.SectionReader) (*File, error) {
	file := &File{Format: TorchLegacy, Tensors: Tensors{}}
	return file, corrupted("the file", readLegacyTensors(file, content))
}

// readLegacyTensors reads five pickles, and then finds the storages that follow them, always little-endian.
func readLegacyTensors(file *File, content *io.SectionReader) error {
	loader := storages{map[string]*typedStorage{}, func(_ string, size int64) (*storage, error) {
		return &storage{data: content, size: size}, nil
	}}
	scanner := newPickleScanner(&storage{data: content, size: content.Size()})
	var magic, version, system, root, keys any
	for _, value := range []*any{&magic, &version, &system, &root, &keys} {
		var err error
		if *value, err = unpickle(scanner, loader.load); err != nil {
			return err
		}
	}
	position := scanner.position
	for _, key := range sequenceOf(keys) {
		name, _ := key.(string)
		s := loader.byKey[name]
		if s == nil {
			return fmt.Errorf("storage %.40q belongs to no tensor", name)
		}
		delete(loader.byKey, name)
		var length [8]byte
		s.start = position + int64(len(length))
		if s.start+s.size > content.Size() {
			return truncated(s.start+s.size, content.Size())
		}
		if err := readAt(content, length[:], position); err != nil {
			return err
		}
		if binary.LittleEndian.Uint64(length[:]) != uint64(s.size)/uint64(s.dtype.size()) {
			return fmt.Errorf("storage %.40q is not of the length that its tensors expect", name)
		}
		position = s.start + s.size
	}
	if len(loader.byKey) > 0 {
		return fmt.Errorf("%d of its storages are missing", len(loader.byKey))
	}
	if rest := content.Size() - position; rest > 0 {
		return fmt.Errorf("%w: %d bytes follow the first object that torch.save wrote; save each to a file of its own", errSeveral, rest)
	}
	return nameTensors(file, root)
}
