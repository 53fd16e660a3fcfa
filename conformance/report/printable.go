package report

import (
	"strconv"
	"strings"
	"unicode"
)

// Printable spells out the characters that would steer a terminal, such as ESC as \x1b, so that a name or a log
// from a user's program can only ever be read. Line ends and tabs are kept.
func Printable(text string) string {
	var shown strings.Builder
	for _, r := range text {
		if r == '\n' || r == '\t' || !unicode.In(r, unicode.Cc, unicode.Bidi_Control) {
			shown.WriteRune(r)
			continue
		}
		shown.WriteString(strings.Trim(strconv.QuoteRuneToASCII(r), "'"))
	}
	return shown.String()
}

// inline is Printable for a name or a sentence, in which a line end could pass for a line of the report.
func inline(text string) string { return strings.ReplaceAll(Printable(text), "\n", `\n`) }
