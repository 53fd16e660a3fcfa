package tensorfile_test

import (
	"bytes"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/goblock/tensorfile"
)

const (
	index       = "model.safetensors.index.json"
	firstShard  = "model-00001-of-00002.safetensors"
	secondShard = "model-00002-of-00002.safetensors"
)

func TestFolders(t *testing.T) {
	replace := func(folder fstest.MapFS, old, replacement string) {
		folder[index].Data = bytes.ReplaceAll(folder[index].Data, []byte(old), []byte(replacement))
	}
	for name, c := range map[string]struct {
		change func(fstest.MapFS)
		cause  string // empty if the folder must read as it did
	}{
		"no index":       {func(f fstest.MapFS) { delete(f, index) }, ""},
		"BOM and CRLF":   {func(f fstest.MapFS) { replace(f, `{"weight_map"`, "\ufeff\r\n{\r\n\"weight_map\"") }, ""},
		"training state": {func(f fstest.MapFS) { f["optimizer.pt"], f["extra.safetensors"] = f[firstShard], f[firstShard] }, ""},
		"macOS litter":   {func(f fstest.MapFS) { f["._"+firstShard] = f[index]; delete(f, index) }, ""},
		"subfolder": {func(f fstest.MapFS) {
			f["parts/"+firstShard] = f[firstShard]
			delete(f, firstShard)
			replace(f, firstShard, `.\\parts\\`+firstShard)
		}, ""},
		"missing shard":           {func(f fstest.MapFS) { delete(f, secondShard) }, secondShard + " is missing"},
		"missing shard, no index": {func(f fstest.MapFS) { delete(f, secondShard); delete(f, index) }, secondShard + " is missing"},
		"damaged shard":           {func(f fstest.MapFS) { f[secondShard].Data = nil }, secondShard + ": the file is empty"},
		"missing tensor":          {func(f fstest.MapFS) { replace(f, "layers.0.bias", "layers.9.bias") }, `"layers.9.bias"`},
		"parent folder":           {func(f fstest.MapFS) { replace(f, firstShard, "a/../../"+firstShard) }, "leaves"},
		"absolute path":           {func(f fstest.MapFS) { replace(f, firstShard, "/"+firstShard) }, "leaves"},
		"drive":                   {func(f fstest.MapFS) { replace(f, firstShard, `C:\\`+firstShard) }, "leaves"},
		"index as its own shard":  {func(f fstest.MapFS) { replace(f, firstShard, index) }, "it is JSON"},
		"truncated index":         {func(f fstest.MapFS) { f[index].Data = f[index].Data[:40] }, "truncated"},
		"two models":              {func(f fstest.MapFS) { delete(f, index); f[secondShard] = f[firstShard] }, "both hold"},
		"two checkpoints":         {func(f fstest.MapFS) { first := f[firstShard]; clear(f); f["a.pt"], f["b.pt"] = first, first }, "a.pt, b.pt"},
		"nothing":                 {func(f fstest.MapFS) { clear(f) }, "no weights"},
	} {
		t.Run(name, func(t *testing.T) {
			folder := fstest.MapFS{}
			for _, file := range []string{index, firstShard, secondShard} {
				folder[file] = &fstest.MapFile{Data: savedBytes(t, "shards/"+file)}
			}
			c.change(folder)
			file, err := tensorfile.OpenFS(folder, ".")
			if c.cause != "" {
				assert.ErrorContains(t, err, c.cause)
				return
			}
			require.NoError(t, err)
			requireHolds(t, expectedIn(t, saved)["shards"], file.Tensors)
		})
	}
}

func TestHuggingFaceCache(t *testing.T) {
	model := filepath.Join(t.TempDir(), "models--org--name")
	snapshot := filepath.Join(model, "snapshots", "abc123")
	require.NoError(t, os.CopyFS(model, fstest.MapFS{"refs/main": {Data: []byte("abc123")}, "snapshots/abc123/config.json": {}, "blobs/0": {}}))
	for i, name := range []string{index, firstShard, secondShard} {
		blob := strings.Repeat("f", i+1)
		require.NoError(t, os.WriteFile(filepath.Join(model, "blobs", blob), savedBytes(t, "shards/"+name), 0o600))
		if err := os.Symlink(filepath.Join("..", "..", "blobs", blob), filepath.Join(snapshot, name)); err != nil {
			t.Skip("cannot make symbolic links here:", err)
		}
	}
	for _, path := range []string{model, snapshot + "/", filepath.Join(snapshot, index)} {
		file := mustOpen(t, path)
		requireHolds(t, expectedIn(t, saved)["shards"], file.Tensors)
		assert.Equal(t, []string{firstShard, secondShard}, file.Shards)
	}
}
