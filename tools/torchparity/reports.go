package main

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/google/renameio/v2/maybe"
	"github.com/spf13/cobra"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/report"
)

// reportFormats are the files that a report can also be written to, by flag.
var reportFormats = []struct {
	flag, extension, usage string
	write                  func(io.Writer, *conformance.Report) error
}{
	{"html", ".html", "also write the report to `FILE` as one page that works offline", report.HTML},
	{"junit", ".xml", "also write the report to `FILE` as JUnit XML", report.JUnit},
	{"markdown", ".md", "also write the report to `FILE` as Markdown, for a pull request or a job summary", report.Markdown},
}

// reportFlags adds a flag for each file format to a command that ends in a report.
func (o *output) reportFlags(cmd *cobra.Command) {
	for _, format := range reportFormats {
		cmd.Flags().String(format.flag, "", format.usage)
	}
}

// report prints r, writes the files that cmd's flags ask for, and returns the error for its verdict.
func (o *output) report(cmd *cobra.Command, r *conformance.Report) error {
	if err := cmd.Context().Err(); err != nil {
		return err // an interrupted check has no verdict
	}
	o.printed = true
	err := saveReports(cmd, r)
	switch {
	case !o.json:
		err = errors.Join(err, report.Text(o.stdout, r))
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

func saveReports(cmd *cobra.Command, r *conformance.Report) error {
	var errs []error
	for _, format := range reportFormats {
		path := reportPath(cmd, format.flag)
		if path == "" {
			continue
		}
		// The error may be that the flag took an input for its value, as in "diff --html a.pt b.pt".
		if info, err := os.Stat(path); r.Verdict == conformance.VerdictError &&
			err == nil && info.Size() > 0 && filepath.Ext(path) != format.extension {
			continue
		}
		var content bytes.Buffer
		err := format.write(&content, r)
		if err == nil {
			err = saveFile(path, content.Bytes())
		}
		if err != nil {
			errs = append(errs, fmt.Errorf("--%s %s: %w", format.flag, path, err))
		}
	}
	return errors.Join(errs...)
}

func reportPath(cmd *cobra.Command, name string) string {
	if flag := cmd.Flags().Lookup(name); flag != nil {
		return flag.Value.String()
	}
	return ""
}

// saveFile writes a file whole or not at all, making its folder if need be. It writes through a link, and
// straight into a device or a pipe such as /dev/stderr.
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
