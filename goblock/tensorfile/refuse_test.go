package tensorfile_test

import (
	"archive/zip"
	"bytes"
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"io"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func safetensorsOf(header string, dataBytes int) []byte {
	return slices.Concat(binary.LittleEndian.AppendUint64(nil, uint64(len(header))), []byte(header), make([]byte, dataBytes))
}

func npyOf(header string, dataBytes int) []byte {
	return slices.Concat(binary.LittleEndian.AppendUint16([]byte("\x93NUMPY\x01\x00"), uint16(len(header))), []byte(header), make([]byte, dataBytes))
}

// zipOf stores entries, given as a name, its content, a name, and so on.
func zipOf(tb testing.TB, entries ...string) []byte {
	var archive bytes.Buffer
	w := zip.NewWriter(&archive)
	for pair := range slices.Chunk(entries, 2) {
		entry, err := w.CreateHeader(&zip.FileHeader{Name: pair[0]})
		require.NoError(tb, err)
		_, err = io.WriteString(entry, pair[1])
		require.NoError(tb, err)
	}
	require.NoError(tb, w.Close())
	return archive.Bytes()
}

func torchZip(tb testing.TB, pickle, storage string) []byte {
	return zipOf(tb, "archive/data.pkl", pickle, "archive/data/0", storage)
}

// claimingZip has an entry whose directory record overstates its size.
func claimingZip(tb testing.TB, name string, size uint64, content []byte) []byte {
	var archive bytes.Buffer
	w := zip.NewWriter(&archive)
	length := uint16(len(content))
	deflated := slices.Concat([]byte{1}, encode(tb, []uint16{length, ^length}), content) // one block, stored
	entry, err := w.CreateRaw(&zip.FileHeader{
		Name: name, Method: zip.Deflate, CRC32: crc32.ChecksumIEEE(content), CompressedSize64: uint64(len(deflated)), UncompressedSize64: size,
	})
	require.NoError(tb, err)
	_, err = entry.Write(deflated)
	require.NoError(tb, err)
	require.NoError(tb, w.Close())
	return archive.Bytes()
}

// pickledView makes a uint8 tensor with one axis, out of storage 0.
func pickledView(offset, size, stride int32) string {
	number := func(n int32) string { return string(binary.LittleEndian.AppendUint32([]byte("J"), uint32(n))) }
	return "ctorch._utils\n_rebuild_tensor_v2\n((U\x07storagectorch\nByteStorage\nU\x010U\x03cpuK\x04tQ" +
		number(offset) + number(size) + "\x85" + number(stride) + "\x85tR"
}

// readEverything returns the first thing that goes wrong in opening a file and reading all of it.
func readEverything(data []byte) error {
	file, err := openBytes(data)
	if err != nil {
		return err
	}
	for _, name := range file.Tensors.Names() {
		r, err := file.Tensors[name].Reader()
		if err == nil {
			_, err = io.Copy(io.Discard, r)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

type refusal struct {
	name  string
	data  []byte
	cause string
}

func TestDamagedFilesAreRefusedWithTheCause(t *testing.T) {
	const entry = `{"dtype":"F32","shape":[2],"data_offsets":[0,8]}`
	const array = `{'descr': '<f4', 'fortran_order': False, 'shape': (2,), }`
	for _, c := range []refusal{
		{"empty", nil, "is empty"},
		{"zeros", make([]byte, 5000), "zero-filled"},
		{"LFS", []byte("version https://git-lfs.github.com/spec/v1\r\noid sha256:00\r\n"), "git lfs pull"},
		{"HTML", []byte("\ufeff\n<!doctype html><title>Sign in</title>"), "HTML"},
		{"a server's JSON", []byte(`{"error":"Entry not found"}`), "no weight_map"},
		{"a server's text", []byte("Invalid username or password."), "is text"},
		{"gzip", []byte("\x1f\x8b\x08\x00\x00\x00\x00\x00"), "gzip"},
		{"GGUF", []byte("GGUF\x03\x00\x00\x00"), "GGUF"},
		{"ONNX", []byte("\x08\x0a\x12\x07pytorch\x1a\x062.14.1:\x80\x01"), "an ONNX file"},
		{"HDF5", []byte("\x89HDF\r\n\x1a\n\x00\x00\x00\x00"), "an HDF5 file"},
		{"TFLite", []byte("\x1c\x00\x00\x00TFL3\x14\x00\x20\x00"), "TensorFlow Lite"},
		{"Flax", []byte("\x81\xa6params\x82\xa4bias\xc7\x0f\x01"), "Flax"},
		{"Keras", zipOf(t, "config.json", "{}", "model.weights.h5", "x"), "Keras"},
		{"equal archives in a row", bytes.Repeat(savedBytes(t, "bare.pt"), 2), ".distcp"},
		{"archives in a row", slices.Concat(savedBytes(t, "bare.pt"), savedBytes(t, "gpu.pt")), ".distcp"},
		{"npz in a row", bytes.Repeat(savedBytes(t, "arrays.npz"), 2), "several files"},
		{"an array after an archive", slices.Concat(savedBytes(t, "bare.pt"), npyOf(array, 8)), "several files"},
		{"legacy files in a row", bytes.Repeat(savedBytes(t, "views-legacy.pt"), 2), "several files"},
		{"arrays in a row", bytes.Repeat(npyOf(array, 8), 2), "another array follows"},
		{"two zipped together", zipOf(t, "a/data.pkl", "N.", "b/data.pkl", "N."), "more than one"},
		{"npz and more", zipOf(t, "a.npy", string(npyOf(array, 8)), "b.bin", "x"), "no array"},
		{"pickle", []byte("\x80\x04\x95\x05\x00\x00\x00\x00\x00\x00\x00]\x94K\x01a."), "plain Python pickle"},
		{"noise", bytes.Repeat([]byte{7, 200}, 40), "corrupted, or not"},
		{"zipped by hand", zipOf(t, "model.pt", "x"), "unpack it first"},

		{"safetensors not JSON", safetensorsOf(`{"a":`, 0), "header is corrupted"},
		{"safetensors repeated name", safetensorsOf(`{"a":`+entry+`,"a":`+entry+`}`, 8), "repeated"},
		{"safetensors overlap", safetensorsOf(`{"a":`+entry+`,"b":`+entry+`}`, 8), "overlap"},
		{"safetensors trailing bytes", safetensorsOf(`{"a":`+entry+`}`, 9), "follow its last tensor"},
		{"safetensors wrong size", safetensorsOf(`{"a":{"dtype":"F64","shape":[2],"data_offsets":[0,8]}}`, 8), "takes 16 bytes"},
		{"safetensors no shape", safetensorsOf(`{"a":{"dtype":"F64","data_offsets":[0,8]}}`, 8), "needs a dtype, a shape"},
		{"safetensors negative", safetensorsOf(`{"a":{"dtype":"U8","shape":[-2,-4],"data_offsets":[0,8]}}`, 8), "negative"},
		{"safetensors unknown dtype", safetensorsOf(`{"a":{"dtype":"F9","shape":[2],"data_offsets":[0,8]}}`, 8), `"F9" is unknown`},

		{"npy trailing bytes", npyOf(array, 9), "follow the array"},
		{"npy no shape", npyOf(`{'descr': '<f4'}`, 8), "needs descr"},

		{"storage missing", zipOf(t, "archive/data.pkl", pickledView(0, 4, 1)+"."), `no entry "archive/data/0"`},
		{"view past the end", torchZip(t, pickledView(1, 4, 1)+".", "abcd"), "does not fit"},
		{"view stepping past the end", torchZip(t, pickledView(0, 2, 4)+".", "abcd"), "does not fit"},
		{"view stepping back", torchZip(t, pickledView(3, 2, -1)+".", "abcd"), "does not fit"},
		{"view before the start", torchZip(t, pickledView(-1, 2, 1)+".", "abcd"), "corrupted"},
		{"unknown maker", torchZip(t, strings.Replace(pickledView(0, 4, 1), "torch._utils", "mine", 1)+".", "abcd"), "made by mine."},
		{"odd dict", torchZip(t, "}(K\x01u.", ""), "corrupted"},
		{"reference to nothing", torchZip(t, "h\x05.", ""), "refers to object 5"},
		{"opcode 255", torchZip(t, "\xff.", ""), "no pickle opcode"},
		{"inflates short", claimingZip(t, "a.npy", uint64(len(npyOf(array, 8))), npyOf(array, 4)), "compressed data is damaged"},
	} {
		assert.ErrorContains(t, readEverything(c.data), c.cause, c.name)
	}
}

func TestASafetensorsHeaderMayStartWithSpaces(t *testing.T) {
	for _, spaces := range []string{" ", "\r\n\t", strings.Repeat(" ", 600)} {
		assert.NoError(t, readEverything(safetensorsOf(spaces+`{"a":{"dtype":"F32","shape":[2],"data_offsets":[0,8]}}`, 8)))
	}
}

func TestEveryTruncationIsRefused(t *testing.T) {
	for _, name := range []string{"gpu.pt", "views-legacy.pt", "dtypes.safetensors", "fortran.npy", "arrays.npz"} {
		whole := savedBytes(t, name)
		for length := 1; length < len(whole); length++ {
			_, err := openBytes(whole[:length])
			require.Error(t, err, "%s cut to %d bytes", name, length)
			if length > 24 {
				require.ErrorContains(t, err, "truncated", "%s cut to %d bytes", name, length)
			}
		}
	}
}

// A zip entry has a checksum, so no flipped bit may change what is read, even through a small view.
func TestNoFlippedBitChangesAValue(t *testing.T) {
	for _, name := range []string{"views.pt", "zip64-deflated.pt"} {
		whole, refused := savedBytes(t, name), 0
		intact, err := openBytes(slices.Clone(whole))
		require.NoError(t, err)
		for position := 0; position < len(whole); position += 3 {
			whole[position] ^= 1 << (position % 8)
			if file, err := openBytes(whole); err == nil {
				require.Equal(t, intact.Tensors.Names(), file.Tensors.Names())
				for tensorName, stored := range file.Tensors {
					want, _ := rawBytes(intact.Tensors[tensorName])
					if got, err := rawBytes(stored); err != nil {
						refused++
					} else if !bytes.Equal(want, got) {
						t.Fatalf("%s: a flip in byte %d changed %s", name, position, tensorName)
					}
				}
			}
			whole[position] ^= 1 << (position % 8)
		}
		assert.Greater(t, refused, 1000)
	}
}

func TestLimitsAreCheckedBeforeAllocating(t *testing.T) {
	// doubled(n) wraps the top of the stack in n tuples, each of which holds the one before it twice.
	doubled := func(n int) string { return strings.Repeat("2\x86", n) }
	hugeArray := npyOf(`{'descr': '|u1', 'fortran_order': False, 'shape': (4000000000,), }`, 0)
	for _, c := range []refusal{
		{"safetensors header", append(binary.LittleEndian.AppendUint64(nil, 1<<31), "{}"...), "size of the safetensors header"},
		{"vast safetensors header", append(binary.LittleEndian.AppendUint64(nil, 1<<63), "{}"...), "size of the safetensors header"},
		{"npy header", []byte("\x93NUMPY\x02\x00\xff\xff\xff\xff{}"), "size of the npy header"},
		{"axes", safetensorsOf(`{"a":{"shape":[`+strings.Repeat("1,", 99)+`1]}}`, 0), "number of axes"},
		{"elements", safetensorsOf(fmt.Sprintf(`{"a":{"dtype":"U8","shape":[%d,%[1]d],"data_offsets":[0,0]}}`, int64(1<<32)), 0), "elements"},
		{"pickle", claimingZip(t, "a/data.pkl", 1<<40, []byte("N.")), "size of the pickle"},
		{"string in a pickle", torchZip(t, "\x8d\x00\x00\x00\x00\x00\x00\x00\x40.", ""), "size of the pickle"},
		{"open marks", torchZip(t, strings.Repeat("(", 1<<20), ""), "depth of nesting"},
		{"nested tuples", torchZip(t, "N"+strings.Repeat("\x85", 1<<16)+".", ""), "depth of nesting"},
		{"objects", torchZip(t, strings.Repeat("(t", 2<<20)+".", ""), "memory for the pickle"},
		{"names", torchZip(t, pickledView(0, 4, 1)+doubled(1000)+".", "abcd"), "length of the tensors' names"},
		{"broadcast", torchZip(t, pickledView(0, 1<<30, 0)+".", "abcd"), "broadcast view"},
		{"many broadcasts", torchZip(t, pickledView(0, 1<<27, 0)+doubled(8)+".", "abcd"), "its tensors expand"},
		{"compressed entry", claimingZip(t, "a.npy", uint64(len(hugeArray))+4e9, hugeArray), "compressed entry"},
	} {
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		err := readEverything(c.data)
		runtime.ReadMemStats(&after)
		assert.ErrorContains(t, err, c.cause, c.name)
		assert.ErrorContains(t, err, "over the limit", c.name)
		assert.Less(t, after.TotalAlloc-before.TotalAlloc, uint64(200<<20), c.name)
	}
	assert.ErrorContains(t, readEverything(torchZip(t, pickledView(0, 4, 1)+doubled(21)+".", "abcd")), "number of tensors")
	// Paths that lead to no tensor are not followed twice, so they need no limit.
	assert.NoError(t, readEverything(torchZip(t, "N"+doubled(1000)+".", "")))
}
