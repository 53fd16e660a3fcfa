package report

import (
	"fmt"
	"io"
	"regexp"
	"strings"

	"github.com/torchparity/torchparity/conformance"
)

// Markdown writes the report for a pull request or a job summary.
func Markdown(w io.Writer, r *conformance.Report) error {
	o := outlineOf(r, commentRoom)
	var m markdown
	m.paragraph("## %s%s: %s", signs[o.Tone], o.Verdict, literal(o.Headline))
	m.fields(o.Facts)
	for _, s := range o.Sections {
		if s.Title != "" {
			m.paragraph("### %s", s.Title)
		}
		for _, c := range s.Cards {
			m.paragraph("#### %s%s (%s)", signs[c.Tone], literal(c.Title), literal(strings.Join(c.Tags, ", ")))
			m.paragraph("%s", listMarker.ReplaceAllString(literal(c.Lead), `$1\$2`))
			m.fields(c.Fields)
		}
		if s.Table != nil && len(s.Table.Rows) > 0 {
			m.table(s.Table)
		}
		m.fields(s.Fields)
		m.paragraph("%s", literal(s.More))
	}
	_, err := io.WriteString(w, strings.Join(m.paragraphs, "\n\n")+"\n")
	return err
}

var signs = map[tone]string{good: "✅ ", bad: "❌ ", warn: "⚠️ "}

type markdown struct{ paragraphs []string }

func (m *markdown) paragraph(format string, args ...any) {
	if text := fmt.Sprintf(format, args...); text != "" {
		m.paragraphs = append(m.paragraphs, text)
	}
}

func (m *markdown) fields(fields []field) {
	for _, f := range fields {
		if !f.Code {
			m.paragraph("**%s:** %s", literal(f.Label), literal(f.Text))
			continue
		}
		fence := "```"
		for strings.Contains(f.Text, fence) {
			fence += "`"
		}
		block := fence + "\n" + Printable(f.Text) + "\n" + fence
		if f.Folded {
			m.paragraph("<details><summary>%s</summary>\n\n%s\n\n</details>", literal(f.Label), block)
		} else {
			m.paragraph("**%s:**\n\n%s", literal(f.Label), block)
		}
	}
}

func (m *markdown) table(t *table) {
	head, rule := "|", "|"
	for _, c := range t.Columns {
		head += " " + literal(c.Title) + " |"
		if c.Number {
			rule += " ---: |"
		} else {
			rule += " --- |"
		}
	}
	lines := []string{head, rule}
	for _, row := range t.Rows {
		line := "|"
		for _, c := range row {
			line += " " + signs[c.Tone] + literal(c.Text) + " |"
		}
		lines = append(lines, line)
	}
	m.paragraph("%s", strings.Join(lines, "\n"))
}

// markup escapes whatever could become a tag, a link, a table cell or a formula. The word joiner after @ and #
// keeps a log from notifying a person or linking an issue, which a backslash does not prevent.
var markup = strings.NewReplacer(
	`\`, `\\`, "`", "\\`", "*", `\*`, "_", `\_`, "[", `\[`, "]", `\]`, "|", `\|`, "~", `\~`, "$", `\$`,
	"<", "&lt;", ">", "&gt;", "&", "&amp;", "@", "@&#8288;", "#", `\#&#8288;`,
)

// listMarker finds what would turn a paragraph into a list or a rule.
var listMarker = regexp.MustCompile(`^(\d*)([-+.)])`)

// literal makes text read as itself within a line of Markdown.
func literal(text string) string { return markup.Replace(strings.TrimSpace(oneLine(text))) }
