package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"sync/atomic"
	"time"

	"github.com/schollz/progressbar/v3"
	"github.com/spf13/cobra"
	"golang.org/x/term"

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

// Work that ends within progressDelay shows no bar.
const progressDelay, progressInterval = 300 * time.Millisecond, 100 * time.Millisecond

// progress is a bar on standard error, if that is a terminal. Any goroutine may add to it.
type progress struct {
	done          atomic.Int64
	doing         atomic.Pointer[string]
	stop, stopped chan struct{}
}

// progress starts a bar that counts up to total, or a spinner if total is -1. Close it before printing.
// With no label, it shows nothing until it is told what is being done.
func (o *output) progress(label string, total int64, options ...progressbar.Option) *progress {
	p := &progress{}
	if file, ok := o.stderr.(*os.File); ok && total != 0 && term.IsTerminal(int(file.Fd())) && os.Getenv("TERM") != "dumb" {
		p.start(file, label, total, options...)
	}
	return p
}

// byteProgress starts a bar that shows sizes and a rate.
func (o *output) byteProgress(label string, total int64) *progress {
	return o.progress(label, total, progressbar.OptionShowBytes(true))
}

func (p *progress) start(w io.Writer, label string, total int64, options ...progressbar.Option) {
	p.stop, p.stopped = make(chan struct{}), make(chan struct{})
	if label != "" {
		options = append(options, progressbar.OptionShowCount())
	}
	bar := progressbar.NewOptions64(total, append(options,
		progressbar.OptionSetWriter(w), progressbar.OptionSetDescription(report.Printable(label)), progressbar.OptionSetWidth(20),
		progressbar.OptionSetSpinnerChangeInterval(0), progressbar.OptionClearOnFinish())...)
	bar.StartWithoutRender()
	go func() {
		defer close(p.stopped)
		for wait := progressDelay; ; wait = progressInterval {
			select {
			case <-time.After(wait):
				if doing := p.doing.Load(); doing != nil {
					bar.Describe(report.Printable(*doing))
				} else if label == "" {
					continue
				}
				done := p.done.Load()
				if total > 0 {
					done = min(done, total-1) // a full bar erases itself
				}
				_ = bar.Set64(done)
			case <-p.stop:
				if wait != progressDelay {
					_ = bar.Clear()
				}
				return
			}
		}
	}()
}

// Add records that a further amount is done.
func (p *progress) Add(amount int64) { p.done.Add(amount) }

// Say changes the label.
func (p *progress) Say(doing string) { p.doing.Store(&doing) }

// Close erases the bar. It may be called again.
func (p *progress) Close() {
	if p.stop != nil {
		close(p.stop)
		<-p.stopped
		p.stop = nil
	}
}
