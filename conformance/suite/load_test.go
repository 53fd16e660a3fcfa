package suite_test

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"io/fs"
	"slices"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/fixtures"
	"github.com/torchparity/torchparity/goblock/tensorfile"
)

func inStorageGroup(c *suite.Case) bool { return c.Group == "storage" }

// storageFolder copies the built-in folder, without the files of the other groups.
func storageFolder(t testing.TB) fstest.MapFS {
	folder := fstest.MapFS{}
	checkpoints, err := fs.Glob(fixtures.FS, "checkpoints/*/*")
	require.NoError(t, err)
	for _, name := range append(checkpoints, "manifest.json", "weights.pt", "weights.safetensors", "storage.pt", "storage.safetensors") {
		data, err := fs.ReadFile(fixtures.FS, name)
		require.NoError(t, err)
		folder[name] = &fstest.MapFile{Data: data}
	}
	return folder
}

func editManifest(folder fstest.MapFS, old, replacement string) {
	folder["manifest.json"].Data = bytes.Replace(folder["manifest.json"].Data, []byte(old), []byte(replacement), 1)
}

func checksum(data []byte) string { return fmt.Sprintf("%x", sha256.Sum256(data)) }

func TestLoadOpensOnlyTheFilesThatItNeeds(t *testing.T) {
	loaded, err := suite.Load(storageFolder(t), inStorageGroup)
	require.NoError(t, err)
	require.NotEmpty(t, loaded.Cases)
	for _, c := range loaded.Cases {
		assert.Equal(t, tensorfile.DType(c.Config.DType), c.Weights["linear1.weight"].DType, c.ID())
		assert.Equal(t, suite.Output, c.Expected[len(c.Expected)-1].Name)
	}
	assert.NoError(t, loaded.Close())
}

func TestLoadMarksChangedFiles(t *testing.T) {
	for message, rechecksum := range map[string]bool{
		"weights.safetensors does not match its checksum": false,
		"weights.safetensors and weights.pt differ at ":   true,
	} {
		folder := storageFolder(t)
		data := folder["weights.safetensors"].Data
		before := checksum(data)
		data[len(data)-2] ^= 1
		if rechecksum {
			editManifest(folder, before, checksum(data))
		}
		loaded, err := suite.Load(folder, inStorageGroup)
		require.ErrorIs(t, err, suite.ErrChanged)
		assert.ErrorContains(t, err, message)
		assert.ErrorContains(t, loaded.Cases[0].Changed, message)
	}
}

func TestLoadChecksFilesThatNoCaseReads(t *testing.T) {
	folder := storageFolder(t)
	folder["checkpoints/bert/model.safetensors"].Data[9000] ^= 1
	loaded, err := suite.Load(folder, inStorageGroup)
	require.ErrorIs(t, err, suite.ErrChanged)
	assert.ErrorContains(t, loaded.Cases[0].Changed, "checkpoints/bert/model.safetensors does not match")
}

func TestLoadRefusesDamage(t *testing.T) {
	edit := func(old, replacement string) func(fstest.MapFS) {
		return func(folder fstest.MapFS) { editManifest(folder, old, replacement) }
	}
	truncate := func(name string) func(fstest.MapFS) {
		return func(folder fstest.MapFS) { folder[name].Data = folder[name].Data[:len(folder[name].Data)/2] }
	}
	const entry = `"name":"storage-encoder-pre-float16-weights"`
	for message, damage := range map[string]func(fstest.MapFS){
		"not a fixture folder":                  func(folder fstest.MapFS) { delete(folder, "manifest.json") },
		"open storage.pt":                       func(folder fstest.MapFS) { delete(folder, "storage.pt") },
		"storage.safetensors: ":                 truncate("storage.safetensors"),
		"weights.pt: ":                          truncate("weights.pt"),
		"manifest.json: unexpected EOF":         truncate("manifest.json"),
		"upgrade torchparity":                   edit(`"format": 1`, `"format": 2, "novel": 1`),
		"no format version":                     edit(`"format": 1,`, ``),
		`unknown field "colour"`:                edit(`"nhead":3`, `"nhead":3,"colour":4`),
		"not divisible by nhead":                edit(`"nhead":3`, `"nhead":5`),
		"no checksum for storage.safetensors":   edit(`"storage.safetensors"`, `"storage.npz"`),
		"only letters":                          edit(entry, `"name":"../up"`),
		"listed twice":                          edit(entry, `"name":"storage-encoder-pre-float64-weights"`),
		"storage.safetensors has no inputs for": edit(entry, `"name":"absent"`),
		"it has no output":                      edit(`,"output"]`, `]`),
	} {
		folder := storageFolder(t)
		damage(folder)
		loaded, err := suite.Load(folder, inStorageGroup)
		assert.ErrorContains(t, err, message)
		assert.NotErrorIs(t, err, suite.ErrChanged, message)
		assert.Nil(t, loaded, message)
	}
}

func TestManifestMayHaveABOMAndCRLF(t *testing.T) {
	folder := storageFolder(t)
	manifest := folder["manifest.json"]
	manifest.Data = []byte("\ufeff" + strings.ReplaceAll(string(manifest.Data), "\n", "\r\n"))
	_, err := suite.Load(folder, inStorageGroup)
	assert.NoError(t, err)
}

func TestShardsPartitionTheSelection(t *testing.T) {
	folder := storageFolder(t)
	ids := func(shardText string) (found []string) {
		shard, err := suite.Shard(shardText)
		require.NoError(t, err)
		loaded, err := suite.Load(folder, inStorageGroup, shard)
		require.NoError(t, err)
		require.NotEmpty(t, loaded.Cases)
		for _, c := range loaded.Cases {
			found = append(found, c.ID())
		}
		return found
	}
	assert.ElementsMatch(t, ids("1/1"), slices.Concat(ids("1/3"), ids("2/3"), ids("3/3")))

	for _, text := range []string{"", "0/2", "3/2", "1", "1/0", "-1/2", "1/2/3"} {
		_, err := suite.Shard(text)
		assert.Error(t, err, text)
	}
	_, err := suite.Glob("[")
	assert.Error(t, err)
}

func BenchmarkLoad(b *testing.B) {
	for b.Loop() {
		_, err := suite.Load(fixtures.FS)
		require.NoError(b, err)
	}
}
