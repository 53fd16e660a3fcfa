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
	"slices"
	"strings"
	"time"

	"charm.land/lipgloss/v2"
	"github.com/google/renameio/v2/maybe"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"golang.org/x/term"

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

// minWrap is the narrowest column that text is wrapped into.
const minWrap = 30

// terminalOf wraps text to w's window, if it has one, and colours it unless NO_COLOR is set.
func terminalOf(w io.Writer) report.Terminal {
	t := report.Terminal{Width: lipgloss.Width}
	if file, ok := w.(*os.File); ok && term.IsTerminal(int(file.Fd())) {
		lipgloss.EnableLegacyWindowsANSI(file)
		t.Colour = os.Getenv("NO_COLOR") == "" && os.Getenv("TERM") != "dumb"
		columns, _, _ := term.GetSize(int(file.Fd()))
		t.Wrap = func(text string, indent int) string {
			if columns-indent < minWrap {
				return text
			}
			return lipgloss.Wrap(text, columns-indent, "")
		}
	}
	return t
}

// checkReportPaths refuses, before any work is done, a report that would cost the user a file.
func (o *output) checkReportPaths(cmd *cobra.Command, _ []string) error {
	for _, format := range reportFormats {
		if path := reportPath(cmd, format.flag); path != "" {
			if err := o.checkReportPath(cmd, format, path); err != nil {
				return fmt.Errorf("--%s %s: %w", format.flag, path, err)
			}
		}
	}
	return nil
}

func (o *output) checkReportPath(cmd *cobra.Command, format reportFormat, path string) error {
	for _, other := range reportFormats {
		if taken := reportPath(cmd, other.flag); other.flag != format.flag && taken != "" && samePlace(path, taken) {
			return fmt.Errorf("--%s names the same file: give each form its own", other.flag)
		}
	}
	if err := checkNotAnInput(path, namedInputs(cmd)...); err != nil || o.stream(path) != nil || !holdsOtherData(path) {
		return err
	}
	// Weights are told by content and may have any name, so the name alone does not make a file a document.
	isDocument := slices.Contains(format.extensions, strings.ToLower(filepath.Ext(resolved(path))))
	if !isDocument || slices.Contains(startOf(path), 0) {
		return fmt.Errorf("it exists, and is neither an earlier report nor a %s document: choose another name", format.extensions[0])
	}
	return nil
}

func checkNotAnInput(output string, inputs ...string) error {
	for _, input := range inputs {
		if sameFile(output, input) {
			return fmt.Errorf("it is also an input, %s: choose another name for the output", input)
		}
	}
	return nil
}

// namedInputs returns every word of the command line that may name a file to be read,
// as a whole, as FILE:Class, or as a program's --option=FILE.
func namedInputs(cmd *cobra.Command) (inputs []string) {
	words := slices.Clone(cmd.Flags().Args())
	cmd.Flags().Visit(func(flag *pflag.Flag) {
		if list, ok := flag.Value.(pflag.SliceValue); ok {
			words = append(words, list.GetSlice()...)
		} else if !slices.ContainsFunc(reportFormats, func(f reportFormat) bool { return f.flag == flag.Name }) {
			words = append(words, flag.Value.String())
		}
	})
	for _, word := range words {
		_, value, _ := strings.Cut(word, "=")
		inputs = append(inputs, word, value, word[:max(0, strings.LastIndex(word, ":"))])
	}
	return inputs
}

// holdsOtherData reports whether replacing path would lose anything but an earlier report.
func holdsOtherData(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.Mode().IsRegular() && info.Size() > 0 && !report.Recognise(startOf(path))
}

func startOf(path string) []byte {
	file, err := os.Open(path)
	if err != nil {
		return nil
	}
	defer file.Close()
	start, _ := io.ReadAll(io.LimitReader(file, 64<<10))
	return start
}

// stream returns the standard output or error that path stands for, as /dev/stdout does, or else nil.
func (o *output) stream(path string) io.Writer {
	named, _ := os.Stat(path)
	for _, w := range []io.Writer{o.stdout, o.stderr} {
		if file, ok := w.(*os.File); ok {
			if info, err := file.Stat(); err == nil && os.SameFile(info, named) {
				return w
			}
		}
	}
	return nil
}

// sameFile reports whether two paths lead to one existing file, by any spelling or link.
func sameFile(a, b string) bool {
	infoA, _ := os.Stat(a)
	infoB, _ := os.Stat(b)
	return os.SameFile(infoA, infoB)
}

// samePlace is sameFile for files that may not exist yet.
func samePlace(a, b string) bool { return sameFile(a, b) || resolved(a) == resolved(b) }

// resolved returns an absolute path with the links followed, as far as it exists.
func resolved(path string) string {
	if !filepath.IsAbs(path) {
		here, _ := os.Getwd()
		path = here + string(filepath.Separator) + path // Join would take "link/.." for "."
	}
	if followed, err := filepath.EvalSymlinks(path); err == nil {
		return followed
	}
	dir, name := filepath.Split(strings.TrimRight(path, `/\`))
	if dir == "" || name == "" {
		return path
	}
	return filepath.Join(resolved(dir), name)
}
