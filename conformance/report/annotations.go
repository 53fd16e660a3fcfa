package report

import (
	"fmt"
	"io"
	"strings"

	"github.com/torchparity/torchparity/conformance"
)

// annotationsHeader is no command, and lets a later run know the file for a report.
const annotationsHeader = "torchparity annotations"

// Annotations writes each finding as a workflow command of GitHub Actions, which shows it at its line.
func Annotations(w io.Writer, r *conformance.Report) error {
	lines := []string{annotationsHeader}
	for _, f := range r.Findings {
		level, place := "error", ""
		if f.Allowed {
			level = "notice"
		}
		if f.Source.File != "" {
			place = fmt.Sprintf("file=%s,line=%d,", inProperty.Replace(Printable(f.Source.File)), f.Source.Line)
		}
		message := f.Summary
		for _, more := range fields(sourceLine("Reference", f.ReferenceSource), field{Label: "Fix", Text: f.Fix}) {
			message += "\n" + more.Label + ": " + more.Text
		}
		lines = append(lines, fmt.Sprintf("::%s %stitle=%s::%s", level, place, inProperty.Replace(f.ID), inMessage.Replace(Printable(message))))
	}
	_, err := io.WriteString(w, strings.Join(lines, "\n")+"\n")
	return err
}

// With no line end in it, a user's text cannot start a command of its own.
var (
	inMessage  = strings.NewReplacer("%", "%25", "\n", "%0A")
	inProperty = strings.NewReplacer("%", "%25", "\n", "%0A", ":", "%3A", ",", "%2C")
)
