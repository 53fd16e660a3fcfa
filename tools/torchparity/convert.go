package main

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/torchparity/torchparity/goblock/tensorfile"
	"github.com/torchparity/torchparity/tools/internal/onnxfile"
)

// conversion is what convert did.
type conversion struct {
	Output   string            `json:"output"`
	Tensors  int               `json:"tensors"`
	Bytes    int64             `json:"bytes"`
	Replaced bool              `json:"replaced,omitempty"` // the output was there before
	LeftOut  map[string]string `json:"left_out,omitempty"` // reasons, by name
}

func newConvertCommand(out *output) *cobra.Command {
	var prefix string
	var skipUnsupported bool
	cmd := &cobra.Command{
		Use:   "convert IN OUT.safetensors",
		Short: "Write a file's tensors as safetensors, with their values unchanged",
		Long: "IN is a torch.save, TorchScript, safetensors, npy, npz or ONNX file, or an index or a folder of shards.\n" +
			"Every tensor is written under its dotted path. Nothing in IN is executed, and OUT appears whole or not at all.",
		Example: "  torchparity convert model.pt model.safetensors\n  torchparity convert --prefix state_dict last.ckpt weights.safetensors",
		Args:    cobra.ExactArgs(2),
		RunE: func(cmd *cobra.Command, args []string) error {
			if !strings.EqualFold(filepath.Ext(args[1]), ".safetensors") { // also saves a checkpoint from swapped arguments
				return fmt.Errorf("convert writes safetensors, so the output's name must end in .safetensors: %s does not", args[1])
			}
			file, err := openTensors(args[0], prefix)
			if err != nil {
				return err
			}
			defer file.Close()
			if err := checkNotAnInput(args[1], file.Paths...); err != nil {
				return fmt.Errorf("%s: %w", args[1], err)
			}
			result, err := planConversion(file.Tensors, args[1], skipUnsupported)
			if err != nil {
				return fmt.Errorf("%s: %w", args[0], err)
			}
			for name := range file.Transient {
				result.LeftOut[name] = "its module marks it as no part of its state"
			}
			result.Replaced = holdsOtherData(args[1])
			metadata := map[string]string{"format": "pt"} // the transformers library asks for it
			maps.Copy(metadata, file.Metadata)

			bar := out.byteProgress("converting", result.Bytes)
			err = tensorfile.SaveContext(cmd.Context(), args[1], file.Tensors, tensorfile.SaveOptions{Metadata: metadata, Progress: bar.Add})
			bar.Close()
			if err != nil {
				return fmt.Errorf("converting %s: %w", args[0], err)
			}
			return out.show(result, result.print)
		},
	}
	cmd.Flags().StringVar(&prefix, "prefix", "", "convert only the tensors under this `path`, and drop it from their names")
	cmd.Flags().BoolVar(&skipUnsupported, "skip-unsupported", false, "leave out tensors that cannot be read, or that safetensors cannot hold")
	return cmd
}

// tensorFile is a file that inspect, convert and diff read.
type tensorFile struct {
	*tensorfile.File
	graph *onnxfile.Model // if it is an ONNX file
}

// openTensors opens a file and narrows it to the tensors under prefix.
func openTensors(path, prefix string) (file *tensorFile, err error) {
	file = &tensorFile{}
	if file.File, err = tensorfile.Open(path); errors.Is(err, tensorfile.ErrONNX) {
		if file.graph, err = onnxfile.Open(path); err == nil {
			file.File = file.graph.File(prefix)
		}
	}
	if err != nil {
		return nil, err
	}
	names := file.Tensors.Names()
	file.Transient = file.Transient.Under(prefix)
	if file.Tensors = file.Tensors.Under(prefix); len(file.Tensors) > 0 {
		return file, nil
	}
	file.Close()
	if len(names) == 0 {
		return nil, fmt.Errorf("%s holds no tensors", path)
	}
	return nil, fmt.Errorf("%s holds no tensors under %q; its names run from %q to %q", path, prefix, names[0], names[len(names)-1])
}

// planConversion removes from tensors those that may be left out. One with no values always may, as no value is lost.
func planConversion(tensors tensorfile.Tensors, output string, skipUnsupported bool) (*conversion, error) {
	result := &conversion{Output: output, LeftOut: map[string]string{}}
	var lastProblem error
	for _, name := range tensors.Names() {
		err := tensors[name].Savable()
		if err == nil {
			result.Tensors++
			result.Bytes += tensors[name].Bytes()
			continue
		}
		lastProblem = fmt.Errorf("tensor %q: %w", name, err)
		if !skipUnsupported && !errors.Is(err, tensorfile.ErrNoValues) {
			return nil, fmt.Errorf("%w (--skip-unsupported converts the rest)", lastProblem)
		}
		result.LeftOut[name] = err.Error()
		delete(tensors, name)
	}
	if result.Tensors == 0 {
		return nil, fmt.Errorf("no tensor can be converted: %w", lastProblem)
	}
	return result, nil
}

func (c *conversion) print(w io.Writer) {
	for _, name := range slices.Sorted(maps.Keys(c.LeftOut)) {
		fmt.Fprintf(w, "Left out %q: %s.\n", name, c.LeftOut[name])
	}
	if c.Replaced {
		fmt.Fprintf(w, "Replaced the existing %s.\n", c.Output)
	}
	fmt.Fprintf(w, "Wrote %s (%s) to %s.\n", counted(c.Tensors, "tensor"), byteSize(c.Bytes), c.Output)
}
