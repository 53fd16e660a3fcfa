//go:build unix

package main

import (
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/fixtures"
)

// enterProject moves into a new folder of weights, sources and links, and returns a function that reads it all.
func enterProject(t *testing.T) func() map[string]string {
	dir := t.TempDir()
	require.NoError(t, os.CopyFS(filepath.Join(dir, "shards"), os.DirFS(savedFiles+"shards")))
	weights, err := os.ReadFile(savedFiles + "dtypes.safetensors")
	require.NoError(t, err)
	t.Chdir(dir)
	for name, content := range map[string]string{
		"a.safetensors": string(weights), "weights.md": string(weights), "block.py": "pass", "Makefile": "all:",
		"README.md": "# Mine", "adapter.xml": "<a/>",
	} {
		require.NoError(t, os.WriteFile(name, []byte(content), 0o600))
	}
	require.NoError(t, os.Link("a.safetensors", "hard.safetensors"))
	for link, target := range map[string]string{"soft.safetensors": "a.safetensors", "link.html": "block.py", "here": "."} {
		require.NoError(t, os.Symlink(target, link))
	}
	return func() map[string]string {
		contents := map[string]string{}
		require.NoError(t, filepath.WalkDir(".", func(path string, _ fs.DirEntry, err error) error {
			content, _ := os.ReadFile(path) // a folder has none
			contents[path] = string(content)
			return err
		}))
		return contents
	}
}

func TestNoOutputCostsAFile(t *testing.T) {
	read := enterProject(t)
	before := read()
	const same = "diff a.safetensors a.safetensors "
	for line, cause := range map[string]string{
		"convert a.safetensors a.safetensors":                     "also an input",
		"convert a.safetensors hard.safetensors":                  "also an input",
		"convert soft.safetensors here/shards/../a.safetensors":   "also an input",
		"convert shards shards/model-00002-of-00002.safetensors":  "also an input",
		same + "--html soft.safetensors":                          "also an input",
		"review block.py:Block --html link.html":                  "also an input",
		"review --junit adapter.xml -- ant -f=adapter.xml":        "also an input",
		"bisect --script README.md --markdown README.md":          "also an input",
		same + "--html link.html":                                 "neither an earlier report",
		same + "--junit Makefile":                                 "neither an earlier report",
		same + "--markdown weights.md":                            "neither an earlier report",
		same + "--html shards/model.safetensors.index.json":       "neither an earlier report",
		same + "--html new/report --junit here/new/../new/report": "the same file",
		"diff a.safetensors absent.pt --markdown README.md":       "absent.pt",
		"diff --markdown README.md --no-such-flag":                "no-such-flag",
	} {
		e := commandLine(t, strings.Fields(line)...)
		assert.Equal(t, exitCouldNotRun, e.status, line)
		assert.Contains(t, e.stderr, cause, line)
		require.Equal(t, before, read(), line)
	}
}

func TestWhatMayBeReplaced(t *testing.T) {
	read := enterProject(t)
	for _, name := range []string{"README.md", "summary", "summary"} {
		fileCommand(t, exitConforms, "diff", "a.safetensors", "soft.safetensors", "--markdown", name)
		assert.Contains(t, read()[name], "identical")
	}
	fileCommand(t, exitCouldNotRun, "diff", "a.safetensors", "absent.pt", "--markdown", "summary")
	assert.Contains(t, read()["summary"], "absent.pt")
	assert.Contains(t, fileCommand(t, exitConforms, "convert", "shards", "a.safetensors"), "Replaced the existing a.safetensors")
}

func TestDumpKeepsItsOwnInput(t *testing.T) {
	dir := t.TempDir()
	require.NoError(t, os.CopyFS(dir, fixtures.FS))
	for flag, input := range map[string]string{"--checkpoint": "weights.safetensors", "--hf": "checkpoints/gpt2"} {
		assert.Contains(t, fileCommand(t, exitCouldNotRun, "dump", "--out", dir, flag, filepath.Join(dir, input)), "also an input")
	}
}
