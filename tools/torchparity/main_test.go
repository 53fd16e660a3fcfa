package main

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// ended is how a command line ended.
type ended struct {
	status         int
	stdout, stderr string
}

func commandLine(t *testing.T, args ...string) ended {
	var stdout, stderr strings.Builder
	status := execute(t.Context(), append([]string{}, args...), &stdout, &stderr)
	return ended{status, stdout.String(), stderr.String()}
}

// object requires standard output to be one JSON object and nothing else.
func (e ended) object(t *testing.T) (fields map[string]any) {
	t.Helper()
	require.NoError(t, json.Unmarshal([]byte(e.stdout), &fields), "%s%s", e.stdout, e.stderr)
	return fields
}

func allCommands(cmd *cobra.Command) []*cobra.Command {
	all := []*cobra.Command{cmd}
	for _, sub := range cmd.Commands() {
		all = append(all, allCommands(sub)...)
	}
	return all
}

func TestEveryCommandHasHelpWithAnExample(t *testing.T) {
	for _, cmd := range allCommands(newRootCommand(&output{})) {
		words := strings.Fields(cmd.CommandPath())[1:]
		help := commandLine(t, append(words, "--help")...)
		assert.Equal(t, exitConforms, help.status)
		_, examples, _ := strings.Cut(help.stdout, "Examples:\n")
		examples, _, _ = strings.Cut(examples, "\n\nFlags:")
		assert.Contains(t, examples, cmd.CommandPath(), "%s has no example of itself", cmd.CommandPath())
	}
}

func TestEveryCommandPrintsOneObjectWhenItCannotRun(t *testing.T) {
	for _, cmd := range allCommands(newRootCommand(&output{})) {
		words := strings.Fields(cmd.CommandPath())[1:]
		e := commandLine(t, append(words, "--no-such-flag", "--json")...)
		assert.Equal(t, exitCouldNotRun, e.status)
		fields := e.object(t)
		assert.Equal(t, "error", fields["verdict"])
		assert.Contains(t, fields["error"], "--no-such-flag")
		assert.Equal(t, []any{}, fields["findings"])
		assert.Contains(t, commandLine(t, append(words, "--help", "--json")...).object(t), "help")
	}
	assert.Equal(t, "error", commandLine(t, "no-such-command", "--json").object(t)["verdict"])
	assert.Empty(t, commandLine(t, "review", "--no-such-flag", "--", "program", "--json").stdout)
}

func TestRepeatedSettingsAddUp(t *testing.T) {
	together := commandLine(t, "count", "--json", "--set", "d_model=64,nhead=4,layer=decoder")
	apart := commandLine(t, "count", "--json", "--set", "d_model=64,nhead=4", "--set", "layer=decoder")
	assert.Equal(t, together.object(t), apart.object(t))
	for _, cmd := range allCommands(newRootCommand(&output{})) {
		if flag := cmd.Flags().Lookup("set"); flag != nil {
			assert.Equal(t, "func", flag.Value.Type(), cmd.Name())
		}
	}
}

func TestAnErrorInTheSettingsNamesTheFlag(t *testing.T) {
	assert.Contains(t, commandLine(t, "count", "--set", "nhead").stderr, `settings: "nhead" is not key=value (see --set)`)
}

func TestVersion(t *testing.T) {
	version = "v1.2.3"
	defer func() { version = "" }()
	assert.Equal(t, ended{stdout: "torchparity v1.2.3\n"}, commandLine(t, "--version"))
	assert.Equal(t, map[string]any{"version": "v1.2.3"}, commandLine(t, "--version", "--json").object(t))
}

func TestCompletion(t *testing.T) {
	for _, shell := range []string{"bash", "zsh", "fish", "powershell"} {
		assert.Contains(t, commandLine(t, "completion", shell).stdout, "__complete", shell)
	}
	assert.Contains(t, commandLine(t, "__complete", "rev").stdout, "review")
	assert.Contains(t, commandLine(t, "__complete", "init", "").stdout, "python")
	assert.Equal(t, exitCouldNotRun, commandLine(t, "completion", "csh").status)
}

func TestAnErrorSpellsOutControlCharacters(t *testing.T) {
	e := commandLine(t, "inspect", "no\x1b[2Jfile")
	assert.Contains(t, e.stderr, `no\x1b[2Jfile`)
	assert.NotContains(t, e.stderr, "\x1b")
}

func TestReportFilesAreAllWrittenAndReplacedByAnError(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "new folder")
	flags := []string{"--html", filepath.Join(dir, "r.html"), "--junit", filepath.Join(dir, "r.xml"), "--markdown", filepath.Join(dir, "r.md")}
	read := func() (contents []string) {
		entries, err := os.ReadDir(dir)
		require.NoError(t, err)
		require.Len(t, entries, 3)
		for _, entry := range entries {
			content, err := os.ReadFile(filepath.Join(dir, entry.Name()))
			require.NoError(t, err)
			contents = append(contents, string(content))
		}
		return contents
	}
	require.Equal(t, exitConforms, commandLine(t, append([]string{"run", "--case", "textbook*"}, flags...)...).status)
	for _, content := range read() {
		assert.Contains(t, content, "textbook")
	}
	require.Equal(t, exitCouldNotRun, commandLine(t, append([]string{"run", "--case", "nothing-at-all"}, flags...)...).status)
	for _, content := range read() {
		assert.Contains(t, content, "nothing-at-all")
	}
}

func TestAnErrorIsNotWrittenOverAnInput(t *testing.T) {
	input := filepath.Join(t.TempDir(), "a.pt")
	require.NoError(t, os.WriteFile(input, []byte("weights"), 0o600))
	assert.Equal(t, exitCouldNotRun, commandLine(t, "diff", "--html", input, "b.pt").status)
	content, err := os.ReadFile(input)
	require.NoError(t, err)
	assert.Equal(t, "weights", string(content))
}

func TestAReportThatCannotBeWrittenIsAnError(t *testing.T) {
	e := commandLine(t, "run", "--case", "textbook*", "--json", "--html", t.TempDir())
	assert.Equal(t, exitCouldNotRun, e.status)
	assert.Contains(t, e.object(t)["error"], "--html")
}

func TestAReportIsWrittenThroughALink(t *testing.T) {
	dir := t.TempDir()
	target, link := filepath.Join(dir, "target"), filepath.Join(dir, "link")
	require.NoError(t, os.WriteFile(target, []byte("old"), 0o600))
	require.NoError(t, os.Symlink(target, link))
	require.NoError(t, saveFile(link, []byte("new")))
	content, err := os.ReadFile(target)
	require.NoError(t, err)
	assert.Equal(t, "new", string(content))
}
