package project

import (
	"archive/zip"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/tools/testenv"
)

var (
	shellBlock = regexp.MustCompile("(?ms)^```sh\n(.*?)^```$")
	// A command that cannot run here, as it installs something or needs the user's own files.
	consoleBlock = regexp.MustCompile("(?ms)^```console\n(.*?)^```$")
	invocation   = regexp.MustCompile(`(?m)^(?:\$ )?torchparity ((?:[a-z]+ ?)+)(.*)$`)
	longFlag     = regexp.MustCompile(` --[a-z-]+`)
	localLink    = regexp.MustCompile(`\]\(([^):#]+)[^):]*\)`)
)

func pages(t *testing.T) map[string]string {
	paths, err := filepath.Glob(filepath.Join(root, "docs", "*.md"))
	require.NoError(t, err)
	texts := map[string]string{}
	for _, path := range append(paths, filepath.Join(root, "README.md")) {
		text, err := os.ReadFile(path)
		require.NoError(t, err)
		texts[path] = string(text)
	}
	return texts
}

// unpackedWheel packs the binary into a wheel as make dist does, and returns a folder with its contents.
func unpackedWheel(t *testing.T, python, binary string) string {
	venv, dist, site := t.TempDir(), t.TempDir(), t.TempDir()
	// An environment that uv made has no pip of its own.
	output, err := exec.CommandContext(t.Context(), python, "-m", "venv", venv).CombinedOutput()
	require.NoError(t, err, "%s", output)
	pip := exec.CommandContext(t.Context(), filepath.Join(venv, "bin", "python"), "-m", "pip", "wheel", "--no-deps", "--wheel-dir", dist, ".")
	pip.Dir = root
	pip.Env = append(os.Environ(), "TORCHPARITY_WHEEL_BINARY="+binary, "TORCHPARITY_WHEEL_PLATFORM="+runtime.GOOS+"-"+runtime.GOARCH)
	output, err = pip.CombinedOutput()
	require.NoError(t, err, "%s", output)
	wheels, err := filepath.Glob(filepath.Join(dist, "torchparity-*.whl"))
	require.NoError(t, err)
	require.Len(t, wheels, 1)
	wheel, err := zip.OpenReader(wheels[0])
	require.NoError(t, err)
	defer wheel.Close()
	require.NoError(t, os.CopyFS(site, wheel))
	return site
}

// The sh blocks of a page run in order, in one empty folder. Its console blocks must name real commands and flags.
func TestCommandsInTheDocs(t *testing.T) {
	python, bin := testenv.Python(t), t.TempDir()
	goCommand(t, "build", "-o", bin, "./tools/torchparity")
	site := unpackedWheel(t, python, filepath.Join(bin, "torchparity"))
	path := strings.Join([]string{bin, filepath.Dir(python), os.Getenv("PATH")}, string(os.PathListSeparator))
	for page, text := range pages(t) {
		t.Run(filepath.Base(page), func(t *testing.T) {
			t.Parallel()
			folder := t.TempDir()
			for _, block := range shellBlock.FindAllStringSubmatch(text, -1) {
				command := exec.CommandContext(t.Context(), "bash", "-euo", "pipefail", "-c", block[1])
				command.Dir, command.Env = folder, append(os.Environ(), "PATH="+path, "PYTHONPATH="+site)
				output, err := command.CombinedOutput()
				require.NoError(t, err, "%s\n%s", block[1], output)
			}
			for _, block := range consoleBlock.FindAllStringSubmatch(text, -1) {
				for _, line := range invocation.FindAllStringSubmatch(block[1], -1) {
					help, err := exec.CommandContext(t.Context(), filepath.Join(bin, "torchparity"), append(strings.Fields(line[1]), "--help")...).Output()
					require.NoError(t, err, line[0])
					ours, _, _ := strings.Cut(" "+line[2], " -- ")
					for _, flag := range longFlag.FindAllString(ours, -1) {
						assert.Contains(t, string(help), flag+" ", line[0])
					}
				}
			}
		})
	}
}

func TestLinksInTheDocs(t *testing.T) {
	for page, text := range pages(t) {
		for _, link := range localLink.FindAllStringSubmatch(regexp.MustCompile("(?ms)^```.*?^```$|`[^`\n]*`").ReplaceAllString(text, ""), -1) {
			_, err := os.Stat(filepath.Join(filepath.Dir(page), link[1]))
			assert.NoError(t, err, page)
		}
	}
}
