package main

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/google/renameio/v2/maybe"
	"github.com/spf13/cobra"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/report"
)

// reportFormat is a file that a report can also be written to.
type reportFormat struct {
	flag, usage string
	extensions  []string
	write       func(io.Writer, *conformance.Report) error
}

var reportFormats = []reportFormat{
	{"html", "also write the report to `FILE` as one page that works offline", []string{".html", ".htm"}, report.HTML},
	{"junit", "also write the report to `FILE` as JUnit XML", []string{".xml"}, report.JUnit},
	{"markdown", "also write the report to `FILE` as Markdown, for a pull request or a job summary", []string{".md", ".markdown"}, report.Markdown},
	{"annotations", "also write the findings to `FILE` as commands that make GitHub Actions annotate their lines", []string{".txt"}, report.Annotations},
	{"text", "also write the report to `FILE` as plain text", []string{".txt"}, report.Terminal{}.Text},
}

// reportFlags adds a flag for each file format to a command that ends in a report.
func (o *output) reportFlags(cmd *cobra.Command) {
	for _, format := range reportFormats {
		cmd.Flags().String(format.flag, "", format.usage)
	}
	cmd.PreRunE = o.checkReportPaths
}

// report prints r, writes the files that cmd's flags ask for, and returns the error for its verdict.
func (o *output) report(cmd *cobra.Command, r *conformance.Report) error {
	if err := cmd.Context().Err(); err != nil {
		return err // an interrupted check has no verdict
	}
	o.printed = true
	err := o.saveReports(cmd, r)
	switch {
	case !o.json:
		terminal := terminalOf(o.stdout)
		terminal.Verbose, _ = cmd.Flags().GetBool("verbose") // not every command has it
		err = errors.Join(err, terminal.Text(o.stdout, r))
	case err != nil:
		o.printed = false // the one object must agree with the exit status
	default:
		err = report.JSON(o.stdout, r)
	}
	switch {
	case err != nil:
		return err
	case r.Verdict == conformance.VerdictPass:
		return nil
	case r.Verdict == conformance.VerdictFail:
		return errDiffers
	}
	return errors.New(r.Error)
}

func (o *output) saveReports(cmd *cobra.Command, r *conformance.Report) error {
	r.Elapsed = time.Since(o.started)
	var errs []error
	for _, format := range reportFormats {
		path := reportPath(cmd, format.flag)
		if path == "" {
			continue
		}
		stream := o.stream(path)
		if r.Verdict == conformance.VerdictError && stream == nil && holdsOtherData(path) {
			continue // the error may be that the flag took another word for its value
		}
		var content bytes.Buffer
		err := cmp.Or(o.checkReportPath(cmd, format, path), format.write(&content, r))
		if err == nil && stream != nil {
			_, err = content.WriteTo(stream)
		} else if err == nil {
			err = saveFile(path, content.Bytes())
		}
		if err != nil {
			errs = append(errs, fmt.Errorf("--%s %s: %w", format.flag, path, err))
		}
	}
	return errors.Join(errs...)
}

func reportPath(cmd *cobra.Command, name string) string {
	path, _ := cmd.Flags().GetString(name) // not every command has it
	return path
}

// saveFile writes a file whole or not at all, making its folder if need be. It writes through a link, and
// straight into a device or a pipe.
func saveFile(path string, content []byte) error {
	info, err := os.Stat(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		err = os.MkdirAll(filepath.Dir(path), 0o777)
	case err == nil && !info.Mode().IsRegular():
		return os.WriteFile(path, content, 0o666)
	case err == nil:
		path, err = filepath.EvalSymlinks(path)
	}
	if err != nil {
		return err
	}
	return maybe.WriteFile(path, content, 0o666)
}
