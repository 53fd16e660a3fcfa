package main

import (
	"io"
	"os"

	"charm.land/lipgloss/v2"
	"golang.org/x/term"

	"github.com/torchparity/torchparity/conformance/report"
)

// minWrap is the narrowest column that text is wrapped into.
const minWrap = 30

// terminalOf wraps text to w's window, if it has one, and colours it unless NO_COLOR is set.
func terminalOf(w io.Writer) report.Terminal {
	t := report.Terminal{Width: lipgloss.Width}
	if file, ok := w.(*os.File); ok && term.IsTerminal(int(file.Fd())) {
		lipgloss.EnableLegacyWindowsANSI(file)
		t.Colour = os.Getenv("NO_COLOR") == "" && os.Getenv("TERM") != "dumb"
		columns, _, _ := term.GetSize(int(file.Fd()))
		t.Wrap = func(text string, indent int) string {
			if columns-indent < minWrap {
				return text
			}
			return lipgloss.Wrap(text, columns-indent, "")
		}
	}
	return t
}
