//go:build unix

package main

import (
	"io"
	"strings"
	"testing"

	"charm.land/lipgloss/v2"
	"github.com/creack/pty"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/conformance"
)

func onTerminal(t *testing.T, columns uint16) string {
	reader, terminal, err := pty.Open()
	require.NoError(t, err)
	defer reader.Close()
	require.NoError(t, pty.Setsize(terminal, &pty.Winsize{Rows: 40, Cols: columns}))
	r := &conformance.Report{Verdict: conformance.VerdictFail, Notes: []string{strings.Repeat("many words ", 30)}}
	go func() {
		assert.NoError(t, terminalOf(terminal).Text(terminal, r))
		terminal.Close()
	}()
	shown, _ := io.ReadAll(reader) // a terminal's end is an error on Linux
	return strings.ReplaceAll(string(shown), "\r\n", "\n")
}

func TestATerminalGetsColourAndWrapping(t *testing.T) {
	t.Setenv("TERM", "xterm")
	t.Setenv("NO_COLOR", "")
	shown := onTerminal(t, 72)
	assert.Contains(t, shown, "\x1b[")
	assert.LessOrEqual(t, lipgloss.Width(shown), 72)

	t.Setenv("NO_COLOR", "yes")
	shown = onTerminal(t, 72)
	assert.Contains(t, shown, "FAIL")
	assert.NotContains(t, shown, "\x1b")
}
