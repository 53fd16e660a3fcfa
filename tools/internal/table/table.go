// Package table prints rows of figures.
package table

import (
	"fmt"
	"io"
	"strings"
	"text/tabwriter"
	"unicode/utf8"
)

// Write aligns the first column, of labels, to the left, and all others to the right.
func Write(w io.Writer, rows [][]string) error {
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
	err := columns.Flush()
	for line := range strings.Lines(text.String()) {
		fmt.Fprintln(w, strings.TrimRight(line, " \n"))
	}
	return err
}
