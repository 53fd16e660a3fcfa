// Package table prints rows of figures.
package table

import (
	"fmt"
	"strings"
	"text/tabwriter"
	"unicode/utf8"
)

// Text aligns the first column, of labels, to the left, and all others to the right.
func Text(rows [][]string) string {
	width := 0
	for _, row := range rows {
		width = max(width, utf8.RuneCountInString(row[0]))
	}
	var text strings.Builder
	columns := tabwriter.NewWriter(&text, 0, 0, 0, ' ', tabwriter.AlignRight)
	for _, row := range rows {
		fmt.Fprintf(columns, "%-*s\t", width, row[0])
		for _, cell := range row[1:] {
			fmt.Fprintf(columns, "  %s\t", cell)
		}
		fmt.Fprintln(columns)
	}
	_ = columns.Flush() // into memory
	return Trimmed(text.String())
}

// Trimmed drops the spaces that empty cells leave at the ends of lines.
func Trimmed(text string) string {
	var trimmed strings.Builder
	for line := range strings.Lines(text) {
		fmt.Fprintln(&trimmed, strings.TrimRight(line, " \n"))
	}
	return trimmed.String()
}
