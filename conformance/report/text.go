package report

import (
	"io"
	"os"
	"slices"
	"strings"

	"charm.land/lipgloss/v2"
	"golang.org/x/term"

	"github.com/torchparity/torchparity/conformance"
)

// minWrap is the narrowest column that text is wrapped into.
const minWrap = 30

// Text writes the report for a person to read. On a terminal it is wrapped to the window and, unless
// NO_COLOR is set, coloured.
func Text(w io.Writer, r *conformance.Report) error {
	var s screen
	if file, ok := w.(*os.File); ok && term.IsTerminal(int(file.Fd())) {
		s.width, _, _ = term.GetSize(int(file.Fd()))
		s.colour = os.Getenv("NO_COLOR") == "" && os.Getenv("TERM") != "dumb"
		lipgloss.EnableLegacyWindowsANSI(file)
	}
	_, err := io.WriteString(w, s.draw(outlineOf(r, screenRoom)))
	return err
}

// screen draws an outline as lines of text.
type screen struct {
	width  int // 0 leaves long lines whole
	colour bool
	lines  []string
}

var (
	strong = lipgloss.NewStyle().Bold(true)
	styles = map[tone]lipgloss.Style{
		good:  lipgloss.NewStyle().Foreground(lipgloss.Green),
		bad:   lipgloss.NewStyle().Foreground(lipgloss.Red),
		warn:  lipgloss.NewStyle().Foreground(lipgloss.Yellow),
		quiet: lipgloss.NewStyle().Faint(true),
	}
)

func (s *screen) draw(o outline) string {
	s.hang(s.paint(o.Verdict, styles[o.Tone].Bold(true))+"  ", o.Headline, strong)
	s.fields("", o.Facts)
	for _, section := range o.Sections {
		s.lines = append(s.lines, "")
		if section.Title != "" && (section.Table == nil || !section.Table.HasHead()) {
			s.hang("", section.Title, strong)
		}
		for _, card := range section.Cards {
			s.hang("  "+s.paint(card.Title, styles[card.Tone].Bold(true))+"  ", strings.Join(card.Tags, ", "), styles[quiet])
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
			widths[i] = max(widths[i], lipgloss.Width(oneLine(c.Text)))
		}
	}
	for _, row := range rows {
		line := indent
		for i, c := range row {
			gap := strings.Repeat(" ", widths[i]-lipgloss.Width(oneLine(c.Text)))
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
func (s *screen) hang(prefix, text string, style lipgloss.Style) {
	if text == "" {
		return
	}
	indent := lipgloss.Width(prefix)
	text = Printable(text)
	if s.width-indent >= minWrap {
		text = lipgloss.Wrap(text, s.width-indent, "")
	}
	for line := range strings.SplitSeq(text, "\n") {
		s.lines = append(s.lines, prefix+s.paint(line, style))
		prefix = strings.Repeat(" ", indent)
	}
}

func (s *screen) paint(text string, style lipgloss.Style) string {
	if !s.colour {
		return oneLine(text)
	}
	return style.Render(oneLine(text))
}

// oneLine makes any text safe for a title or a cell.
func oneLine(text string) string { return lineBreaks.Replace(Printable(text)) }

var lineBreaks = strings.NewReplacer("\n", " ", "\t", " ")

// HasHead reports whether the columns have titles.
func (t *table) HasHead() bool { return t.Columns[0].Title != "" }
