package report

import (
	"io"
	"slices"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/torchparity/torchparity/conformance"
)

// Text writes the report for a person to read, as plain text.
func Text(w io.Writer, r *conformance.Report) error { return Terminal{}.Text(w, r) }

// Terminal says how text is fitted to a screen. Its caller brings that knowledge, so that a program which only
// wants plain text depends on no library for terminals.
type Terminal struct {
	Colour bool
	// Verbose keeps the table of weights in a report that passes.
	Verbose bool
	// Width counts the columns that a line takes, without its colour codes. If it is nil, a character takes one.
	Width func(line string) int
	// Wrap, if not nil, breaks text into lines that fit after an indent.
	Wrap func(text string, indent int) string
}

// Text writes the report for a person to read.
func (t Terminal) Text(w io.Writer, r *conformance.Report) error {
	s := screen{Terminal: t}
	room := screenRoom
	room.weights = t.Verbose
	_, err := io.WriteString(w, s.draw(outlineOf(r, room)))
	return err
}

func (t Terminal) width(line string) int {
	if t.Width == nil {
		return utf8.RuneCountInString(line)
	}
	return t.Width(line)
}

// screen draws an outline as lines of text.
type screen struct {
	Terminal
	lines []string
}

// A style is a run of ANSI codes.
const strong, unstyled = "\x1b[1m", "\x1b[m"

var styles = map[tone]string{good: "\x1b[32m", bad: "\x1b[31m", warn: "\x1b[33m", quiet: "\x1b[2m"}

func (s *screen) draw(o outline) string {
	s.hang(s.paint(o.Verdict, styles[o.Tone]+strong)+"  ", o.Headline, strong)
	s.fields("", o.Facts)
	for _, section := range o.Sections {
		s.lines = append(s.lines, "")
		if section.Title != "" && (section.Table == nil || !section.Table.HasHead()) {
			s.hang("", section.Title, strong)
		}
		for _, card := range section.Cards {
			s.hang("  "+s.paint(card.Title, styles[card.Tone]+strong)+"  ", strings.Join(card.Tags, ", "), styles[quiet])
			s.hang("    ", card.Lead, styles[plain])
			s.fields("    ", card.Fields)
		}
		indent := "  "
		if section.Table != nil && section.Table.HasHead() || section.Title == "" {
			indent = ""
		}
		if section.Table != nil {
			s.table(indent, section.Table)
		}
		s.fields(indent, section.Fields)
		s.hang(indent, section.More, styles[quiet])
	}
	return strings.Join(s.lines, "\n") + "\n"
}

func (s *screen) fields(indent string, fields []field) {
	for _, f := range fields {
		label := indent + s.paint(f.Label+":", styles[quiet]) + " "
		if !f.Code {
			s.hang(label, f.Text, styles[plain])
			continue
		}
		lines := strings.Split(Printable(f.Text), "\n")
		if len(lines) == 1 {
			s.lines = append(s.lines, label+lines[0])
			continue
		}
		s.lines = append(s.lines, strings.TrimSuffix(label, " "))
		for _, line := range lines {
			s.lines = append(s.lines, strings.TrimRight(indent+"    "+line, " "))
		}
	}
}

func (s *screen) table(indent string, t *table) {
	rows := t.Rows
	if t.HasHead() && len(rows) > 0 {
		head := make([]cell, len(t.Columns))
		for i, c := range t.Columns {
			head[i] = cell{c.Title, quiet}
		}
		rows = slices.Concat([][]cell{head}, rows)
	}
	widths := make([]int, len(t.Columns))
	for _, row := range rows {
		for i, c := range row {
			widths[i] = max(widths[i], s.width(oneLine(c.Text)))
		}
	}
	for _, row := range rows {
		line := indent
		for i, c := range row {
			gap := strings.Repeat(" ", widths[i]-s.width(oneLine(c.Text)))
			if t.Columns[i].Number {
				line, gap = line+gap, ""
			}
			switch {
			case i < len(row)-1:
				line += s.paint(c.Text, styles[c.Tone]) + gap + "  "
			case c.Text != "":
				s.hang(line, oneLine(c.Text), styles[c.Tone])
			default:
				s.lines = append(s.lines, strings.TrimRight(line, " "))
			}
		}
	}
}

// hang writes text after a prefix, with any further lines indented to match. It writes nothing for no text.
func (s *screen) hang(prefix, text, style string) {
	if text == "" {
		return
	}
	indent := s.width(prefix)
	text = inline(text)
	if s.Wrap != nil {
		text = s.Wrap(text, indent)
	}
	for line := range strings.SplitSeq(text, "\n") {
		s.lines = append(s.lines, prefix+s.paint(line, style))
		prefix = strings.Repeat(" ", indent)
	}
}

func (s *screen) paint(text, style string) string {
	if !s.Colour || style == "" {
		return oneLine(text)
	}
	return style + oneLine(text) + unstyled
}

// oneLine makes any text safe for a title or a cell.
func oneLine(text string) string { return lineBreaks.Replace(Printable(text)) }

var lineBreaks = strings.NewReplacer("\n", " ", "\t", " ")

// HasHead reports whether the columns have titles.
func (t *table) HasHead() bool { return t.Columns[0].Title != "" }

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
