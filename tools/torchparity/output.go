package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/report"
	"github.com/torchparity/torchparity/conformance/suite"
)

// output is where a command writes, and in which form.
type output struct {
	stdout, stderr io.Writer
	json           bool
	started        time.Time
	printed        bool // a result is on stdout, so --json may add nothing more
}

// show prints value as JSON under --json, and otherwise what text writes.
// That is plain text: it may quote users' names, so any control character in it is spelled out.
func (o *output) show(value any, text func(io.Writer)) error {
	if o.json {
		err := report.JSON(o.stdout, value)
		o.printed = err == nil
		return err
	}
	var plain strings.Builder
	text(&plain)
	_, err := io.WriteString(o.stdout, report.Printable(plain.String()))
	return err
}

// sayf is show for a text of one format.
func (o *output) sayf(value any, format string, args ...any) error {
	return o.show(value, func(w io.Writer) { fmt.Fprintf(w, format, args...) })
}

// couldNotRun says why a command stopped, in every form that was asked for: a report file left by an
// earlier run must not stand for this one.
func (o *output) couldNotRun(ctx context.Context, cmd *cobra.Command, cause error) {
	if errors.Is(cause, suite.ErrSettings) {
		cause = fmt.Errorf("%w (see --set)", cause)
	}
	fmt.Fprintln(o.stderr, "torchparity:", report.Printable(cause.Error()))
	if o.printed {
		return
	}
	r := &conformance.Report{Verdict: conformance.VerdictError, Error: cause.Error()}
	if ctx.Err() == nil {
		_ = o.saveReports(cmd, r) // the cause above is what matters now
	}
	if o.json {
		_ = report.JSON(o.stdout, r)
	}
}
