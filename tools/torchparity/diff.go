package main

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"github.com/spf13/cobra"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/tensorfile"
	"github.com/torchparity/torchparity/tools/internal/diff"
)

func newDiffCommand(out *output) *cobra.Command {
	var prefixA, prefixB, pattern string
	cmd := &cobra.Command{
		Use:   "diff A B",
		Short: "Compare two tensor files or two fixture folders",
		Long: `Tensor files, in any format that inspect reads, are the same if they hold the same names, shapes and values.
Fixture folders are the same if they hold the same cases, and no result has moved by more than rounding explains.

Exit status: 0 same, 1 different, 2 could not compare.`,
		Example: `  torchparity diff model.pt model.safetensors
  torchparity diff --prefix-a state_dict last.ckpt model.safetensors
  torchparity diff fixtures regenerated --markdown summary.md`,
		Args: cobra.ExactArgs(2),
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			a, b := args[0], args[1]
			var result *conformance.Report
			switch folders := isFixtureFolder(a) || isFixtureFolder(b); {
			case folders && prefixA+prefixB != "":
				return errors.New("--prefix-a and --prefix-b are for tensor files, not fixture folders")
			case folders:
				result, err = diffFixtures(cmd.Context(), out, a, b, pattern)
			case cmd.Flags().Changed("case"):
				return errors.New("--case is for fixture folders, not tensor files")
			default:
				result, err = diffFiles(cmd.Context(), out, a, prefixA, b, prefixB)
			}
			if err != nil {
				return err
			}
			result.Reference, result.Subject = a, b
			return out.report(cmd, result)
		},
	}
	cmd.Flags().StringVar(&prefixA, "prefix-a", "", "compare only A's tensors under this `path`, and drop it from their names")
	cmd.Flags().StringVar(&prefixB, "prefix-b", "", "the same `path` option for B")
	cmd.Flags().StringVar(&pattern, "case", "*", "of fixture folders, compare only the cases whose name or group matches `GLOB`")
	out.reportFlags(cmd)
	return cmd
}

func isFixtureFolder(path string) bool {
	_, err := os.Stat(filepath.Join(path, suite.ManifestName))
	return path != "" && err == nil
}

func diffFixtures(ctx context.Context, out *output, a, b, pattern string) (*conformance.Report, error) {
	for _, path := range []string{a, b} {
		if !isFixtureFolder(path) {
			return nil, fmt.Errorf("%s is not a fixture folder (one with a %s), as the other side is", path, suite.ManifestName)
		}
	}
	only, err := suite.Glob(pattern)
	if err != nil {
		return nil, fmt.Errorf("--case %w", err)
	}
	bar := out.byteProgress("comparing", -1)
	defer bar.Close()
	return diff.Fixtures(ctx, os.DirFS(a), os.DirFS(b), only, bar.Add)
}

func diffFiles(ctx context.Context, out *output, pathA, prefixA, pathB, prefixB string) (*conformance.Report, error) {
	a, err := openTensors(pathA, prefixA)
	if err != nil {
		return nil, err
	}
	defer a.Close()
	b, err := openTensors(pathB, prefixB)
	if err != nil {
		return nil, err
	}
	defer b.Close()
	notes := slices.Concat(pairONNX(a, prefixA, b), pairONNX(b, prefixB, a))
	uncompared := slices.Concat(pairTransient(a.File, b.File), pairTransient(b.File, a.File))
	var total int64
	for name, t := range a.Tensors {
		if t.Err() == nil && (b.Tensors[name] != nil || len(a.Tensors) == 1) {
			total += t.Bytes()
		}
	}
	bar := out.byteProgress("comparing", total)
	defer bar.Close()
	result, err := diff.Tensors(ctx, a.Tensors, b.Tensors, bar.Add)
	if err != nil {
		return nil, err
	}
	if result.Notes = append(result.Notes, slices.Compact(notes)...); len(uncompared) > 0 {
		result.Notes = append(result.Notes, fmt.Sprintf("Not compared: %s, such as %q, that only one side has and that is marked as no part of its module's state.",
			counted(len(uncompared), "buffer"), uncompared[0]))
	}
	return result, nil
}

// pairONNX readies an ONNX file's tensors for comparing, and returns what a reader should know of that.
func pairONNX(file *tensorFile, prefix string, other *tensorFile) (notes []string) {
	switch {
	case file.graph == nil:
		return nil
	case other.graph != nil:
		file.Tensors = file.graph.AsInPyTorch().Under(prefix) // made-up names change from export to export
		return []string{"The files' tensors were compared, and not their nodes."}
	}
	renamed := 0
	for own, name := range file.graph.Linears() {
		if t := file.Tensors[own]; t != nil && other.Tensors[own] == nil {
			delete(file.Tensors, own)
			file.Tensors[name] = t.Transposed()
			renamed++
		}
	}
	if renamed > 0 {
		notes = append(notes, fmt.Sprintf("Compared under PyTorch's names and in its layout: %s of nn.Linear that the exporter renamed and transposed.", counted(renamed, "weight")))
	}
	before := len(file.Tensors)
	maps.DeleteFunc(file.Tensors, func(name string, _ *tensorfile.Tensor) bool {
		return file.graph.Constants[name] && other.Tensors[name] == nil
	})
	if left := before - len(file.Tensors); left > 0 {
		notes = append(notes, fmt.Sprintf("Not compared: %s of the ONNX graph, which are single numbers, shapes and masks.", counted(left, "constant")))
	}
	return notes
}

// pairTransient has a module's non-persistent buffers compared if the other file has them too, and returns the rest.
func pairTransient(file, other *tensorfile.File) (unpaired []string) {
	for _, name := range file.Transient.Names() {
		if file.Tensors[name] == nil && (other.Tensors[name] != nil || other.Transient[name] != nil) {
			file.Tensors[name] = file.Transient[name]
		} else {
			unpaired = append(unpaired, name)
		}
	}
	return unpaired
}
