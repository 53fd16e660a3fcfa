package tensorfile_test

import (
	"archive/zip"
	"bytes"
	"flag"
	"io"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/goblock/tensorfile"
)

var corruptions = flag.Int("corruptions", 10_000, "how many seeded corruptions TestCorruptions tries")

// savedFiles returns the content of each generated file, in a fixed order.
func savedFiles(tb testing.TB) (files [][]byte) {
	for _, name := range slices.Sorted(maps.Keys(expectedIn(tb, saved))) {
		if data, err := os.ReadFile(filepath.Join(saved, name)); err == nil { // not a folder
			files = append(files, data)
		}
	}
	return files
}

// unzip returns a name, its content, a name, and so on, with the position of data.pkl's content. That is 0 if there is none.
func unzip(tb testing.TB, data []byte) (entries []string, pickle int) {
	archive, err := zip.NewReader(bytes.NewReader(data), int64(len(data)))
	if err != nil {
		return nil, 0
	}
	for _, entry := range archive.File {
		r, err := entry.Open()
		require.NoError(tb, err)
		content, _ := io.ReadAll(r) // one file has no checksums
		if entries = append(entries, entry.Name, string(content)); strings.HasSuffix(entry.Name, "/data.pkl") {
			pickle = len(entries) - 1
		}
	}
	return entries, pickle
}

// exercise does all that a caller can with a file, and says whether it opened. Errors are allowed; panics and wrong sizes are not.
func exercise(t *testing.T, data []byte) bool {
	file, err := openBytes(data)
	if err != nil {
		return false
	}
	file.Tensors.Overlaps()
	for name, stored := range file.Tensors {
		if values, err := tensorfile.Values[float32](stored); err == nil {
			require.NoError(t, values.Validate(), name)
		}
		if r, err := stored.Transposed().Reader(); err == nil {
			if n, err := io.Copy(io.Discard, r); err == nil {
				require.Equal(t, stored.Bytes(), n, name)
			}
		}
	}
	return true
}

func corrupt(random *rand.Rand, data []byte) []byte {
	data = slices.Clone(data)
	for range 1 + random.IntN(3) {
		at := random.IntN(len(data))
		run := data[at:min(len(data), at+1+random.IntN(1<<random.IntN(8)))]
		switch random.IntN(7) {
		case 0:
			data[at] ^= 1 << random.IntN(8)
		case 1:
			data[at] = byte(random.IntN(256))
		case 2:
			clear(run)
		case 3:
			copy(data[at:], "\xff\xff\xff\x7f\xff\xff\xff\x7f"[:1+random.IntN(8)]) // a huge length
		case 4:
			data = slices.Insert(data, random.IntN(len(data)), slices.Clone(run)...)
		case 5:
			data = slices.Delete(data, at+1, at+len(run))
		case 6:
			data = data[:at+1]
		}
	}
	return data
}

// Half of the zip files are corrupted inside their pickle and zipped again, so that the checksum does not hide the damage.
func TestCorruptions(t *testing.T) {
	files, opened := savedFiles(t), 0
	for seed := range *corruptions {
		random := rand.New(rand.NewPCG(uint64(seed), 0))
		data := files[seed%len(files)]
		if entries, pickle := unzip(t, data); pickle > 0 && random.IntN(2) == 0 {
			entries[pickle] = string(corrupt(random, []byte(entries[pickle])))
			data = zipOf(t, entries...)
		} else {
			data = corrupt(random, data)
		}
		require.NotPanics(t, func() {
			if exercise(t, data) {
				opened++
			}
		}, "seed %d", seed)
	}
	t.Logf("%d of %d corrupted files opened", opened, *corruptions)
	assert.Greater(t, opened, *corruptions/20, "too few get past the header to test what follows it")
}

func FuzzOpen(f *testing.F) {
	for _, data := range savedFiles(f) {
		f.Add(data)
	}
	f.Fuzz(func(t *testing.T, data []byte) { exercise(t, data) })
}

func FuzzPickle(f *testing.F) {
	for _, data := range savedFiles(f) {
		if entries, pickle := unzip(f, data); pickle > 0 {
			f.Add([]byte(entries[pickle]))
		}
	}
	exotic, pickle := unzip(f, savedBytes(f, "exotic.pt"))
	f.Fuzz(func(t *testing.T, data []byte) {
		entries := slices.Clone(exotic)
		entries[pickle] = string(data)
		exercise(t, zipOf(t, entries...))
	})
}
