package main

import (
	"io"
	"os"
	"sync/atomic"
	"time"

	"github.com/schollz/progressbar/v3"
	"golang.org/x/term"

	"github.com/torchparity/torchparity/conformance/report"
)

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
