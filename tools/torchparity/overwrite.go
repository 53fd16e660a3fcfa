package main

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/torchparity/torchparity/conformance/report"
)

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
