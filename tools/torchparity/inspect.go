package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
	"unicode/utf8"

	"github.com/dustin/go-humanize"
	"github.com/dustin/go-humanize/english"
	"github.com/spf13/cobra"

	"github.com/torchparity/torchparity/tools/internal/gguffile"
	"github.com/torchparity/torchparity/tools/internal/inspect"
	"github.com/torchparity/torchparity/tools/internal/table"
)

// quickReadBytes of data take no noticeable time to read, so inspect checks them for damage unasked.
const quickReadBytes = 64 << 20

func newInspectCommand(out *output) *cobra.Command {
	var prefix string
	var stats bool
	cmd := &cobra.Command{
		Use:   "inspect FILE",
		Short: "List a file's tensors, its architecture and its parameter count",
		Long: "FILE is a torch.save, TorchScript, safetensors, npy, npz, ONNX or GGUF file, or an index or a folder of shards.\n" +
			"Nothing in it is executed. Of a large file only the list of tensors is read, unless --stats is given.",
		Example: "  torchparity inspect model.safetensors\n  torchparity inspect --stats --prefix model checkpoint.pt",
		Args:    cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			if gguffile.Is(args[0]) {
				return inspectGGUF(out, args[0], prefix, stats)
			}
			file, err := openTensors(args[0], prefix)
			if err != nil {
				return err
			}
			defer file.Close()
			summary := inspect.Summarise(file.File)
			if file.graph != nil {
				summary = inspect.SummariseONNX(file.graph, prefix)
			}
			if stats || summary.Bytes <= quickReadBytes {
				bar := out.byteProgress("reading", summary.Bytes)
				err := summary.Read(cmd.Context(), stats, bar.Add)
				bar.Close()
				if err != nil {
					return fmt.Errorf("%s: %w", args[0], err)
				}
			}
			return out.show(summary, func(w io.Writer) { printSummary(w, summary, stats) })
		},
	}
	cmd.Flags().StringVar(&prefix, "prefix", "", "look only at the tensors under this `path`")
	cmd.Flags().BoolVar(&stats, "stats", false, "read all the data, and add ranges, means, and counts of NaN and infinity")
	return cmd
}

func inspectGGUF(out *output, path, prefix string, stats bool) error {
	if stats {
		return errors.New("--stats cannot read a GGUF file's data; torchparity review compares that with the checkpoint's")
	}
	file, err := gguffile.Open(path)
	if err != nil {
		return err
	}
	summary := inspect.SummariseGGUF(file, prefix)
	return out.show(summary, func(w io.Writer) {
		for _, key := range slices.Sorted(maps.Keys(file.Metadata)) {
			fmt.Fprintf(w, "%s = %.100s\n", oneCell(key), oneCell(file.Metadata[key]))
		}
		fmt.Fprintln(w)
		printSummary(w, summary, false)
	})
}

// printSummary puts the totals last, where they are still on the screen after a long list.
func printSummary(w io.Writer, summary *inspect.Summary, stats bool) {
	fmt.Fprint(w, tensorTable(summary.Tensors, stats))
	columns := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintf(columns, "\nFormat\t%s", summary.Format)
	if len(summary.Shards) > 0 {
		fmt.Fprintf(columns, ", in %s", counted(len(summary.Shards), "shard"))
	}
	fmt.Fprintf(columns, "\nTensors\t%s, holding %s", humanize.Comma(int64(len(summary.Tensors))), byteSize(summary.Bytes))
	if !summary.DataRead && summary.Format != inspect.GGUF {
		fmt.Fprint(columns, " (not read; --stats reads it)")
	}
	fmt.Fprintf(columns, "\nParameters\t%s", humanize.Comma(summary.Parameters))
	if summary.SharedParameters > 0 {
		fmt.Fprintf(columns, ", with %s shared ones counted once", humanize.Comma(summary.SharedParameters))
	}
	if summary.OtherElements > 0 {
		fmt.Fprintf(columns, "\nNot counted\t%s values in buffers and training state", humanize.Comma(summary.OtherElements))
	}
	if graph := summary.Graph; graph != nil {
		fmt.Fprintf(columns, "\nGraph\t%s, and %s that only --json lists", counted(graph.Nodes, "node"), counted(graph.Constants, "constant"))
		for _, input := range graph.Inputs {
			fmt.Fprint(columns, "\n  input\t", oneCell(input))
		}
		for _, output := range graph.Outputs {
			fmt.Fprint(columns, "\n  output\t", oneCell(output))
		}
		for _, path := range graph.ExternalData {
			fmt.Fprint(columns, "\n  data in\t", oneCell(path))
		}
	}
	if len(summary.Architectures) == 0 {
		fmt.Fprint(columns, "\nArchitecture\t", oneCell(cmp.Or(summary.Metadata["general.architecture"], "not recognised")))
	}
	for _, found := range summary.Architectures {
		fmt.Fprintf(columns, "\nArchitecture\t%s", found.Name)
		if found.Prefix != "" {
			fmt.Fprintf(columns, ", under %q", found.Prefix)
		}
		fmt.Fprintf(columns, "\n  weights say\t%s\n  cannot tell\t%s", found.Settings, strings.Join(found.Unknown, ", "))
	}
	fmt.Fprintln(columns)
	columns.Flush()
}

func tensorTable(tensors []inspect.Tensor, stats bool) string {
	var text strings.Builder
	columns := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	fmt.Fprint(columns, "name\tdtype\tshape\t")
	if stats {
		fmt.Fprint(columns, "min\tmax\tmean\tNaN\tinf\t")
	}
	fmt.Fprintln(columns)
	for _, t := range tensors {
		if t.Role == inspect.Constant {
			continue
		}
		fmt.Fprintf(columns, "%s\t%s\t%v\t", oneCell(t.Name), oneCell(string(t.DType)), t.Shape)
		if s := t.Stats; s != nil {
			fmt.Fprintf(columns, "%.4g\t%.4g\t%.4g\t%d\t%d\t", s.Min, s.Max, s.Mean, s.NaN, s.Inf)
		} else if stats {
			fmt.Fprint(columns, "-\t-\t-\t-\t-\t")
		}
		switch {
		case t.Unreadable != "":
			fmt.Fprint(columns, "not readable: ", oneCell(t.Unreadable))
		case t.Transposes != "":
			fmt.Fprint(columns, oneCell(t.Transposes), ", transposed")
		case t.Tied:
			fmt.Fprint(columns, "tied to ", oneCell(t.SharesWith))
		case t.SharesWith != "":
			fmt.Fprint(columns, "shares storage with ", oneCell(t.SharesWith))
		}
		fmt.Fprintln(columns)
	}
	columns.Flush()
	return table.Trimmed(text.String())
}

// oneCell quotes a name that would otherwise break out of its place in a table.
func oneCell(text string) string {
	if strings.ContainsAny(text, "\t\n\v\f") || !utf8.ValidString(text) {
		return strconv.Quote(text)
	}
	return text
}

func counted(n int, noun string) string { return english.Plural(n, noun, "") }

func byteSize(n int64) string { return humanize.Bytes(uint64(n)) }
