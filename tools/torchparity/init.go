package main

import (
	"embed"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"
)

//go:embed adapters/*/adapter.py adapters/goadapter/*.go adapters/rust/Cargo.toml adapters/rust/src
var adapterFiles embed.FS

// adapters are the programs that init writes. Each stands alone, and passes review as written.
var adapters = map[string]struct{ folder, edit, build, arguments string }{
	"go":     {"adapters/goadapter", "block.go", "", "-- go run ."},
	"python": {"adapters/python", "adapter.py", "", "-- python adapter.py"},
	"mlx":    {"adapters/llama", "adapter.py", "", againstLlama},
	"jax":    {"adapters/llama", "adapter.py", "", againstLlama},
	// Under cargo run, a first build would count against the review's time-out.
	"rust": {"adapters/rust", "src/block.rs", "cargo build --release && ", "-- target/release/adapter"},
}

const againstLlama = "--against hf:HuggingFaceTB/SmolLM2-135M-Instruct -- python adapter.py"

// forJAX is all that sets its adapter apart from MLX's.
var forJAX = strings.NewReplacer("mlx.core", "jax.numpy", "mlx", "jax", "MLX", "JAX")

func newInitCommand(out *output) *cobra.Command {
	return &cobra.Command{
		Use:   "init go|python|rust|mlx|jax DIR",
		Short: "Write a working adapter to start from",
		Long: `Write a program that answers review's cases and passes as it is. Then replace its forward function
with a call to your own block. The Go adapter needs only the standard library; the Python one needs
numpy and safetensors; the Rust one needs the safetensors crate, and the serde_json that it brings.
The MLX and JAX ones are a Llama for --against, and name their steps by source line.
No existing file is changed.`,
		Example: `  torchparity init go adapter && cd adapter && torchparity review -- go run .
  torchparity init python . && torchparity review -- python adapter.py
  torchparity init rust adapter && cd adapter && cargo build --release && torchparity review -- target/release/adapter`,
		Args: cobra.ExactArgs(2),
		ValidArgsFunction: func(_ *cobra.Command, args []string, _ string) ([]string, cobra.ShellCompDirective) {
			if len(args) == 0 {
				return slices.Sorted(maps.Keys(adapters)), cobra.ShellCompDirectiveNoFileComp
			}
			return nil, cobra.ShellCompDirectiveFilterDirs
		},
		RunE: func(_ *cobra.Command, args []string) error { return writeAdapter(out, args[0], args[1]) },
	}
}

func writeAdapter(out *output, language, dir string) error {
	adapter, ok := adapters[language]
	if !ok {
		return fmt.Errorf("there is no %q adapter: choose go, python, rust, mlx or jax", language)
	}
	files := map[string][]byte{}
	if err := fs.WalkDir(adapterFiles, adapter.folder, func(source string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			files[strings.TrimPrefix(source, adapter.folder+"/")], err = adapterFiles.ReadFile(source)
		}
		return err
	}); err != nil {
		return err
	}
	if language == "jax" {
		files[adapter.edit] = []byte(forJAX.Replace(string(files[adapter.edit])))
	}
	// Inside the user's module, a go.mod would cut the adapter off from the block that it is to import.
	if language == "go" && !insideGoModule(dir) {
		files["go.mod"] = []byte("module adapter\n\ngo 1.22\n")
	}
	written, err := createAll(dir, files)
	if err != nil {
		return err
	}
	review := adapter.build + "torchparity review " + adapter.arguments
	return out.sayf(map[string]any{"dir": dir, "files": written, "command": review},
		"Wrote %s.\nIt passes as it is. In %s, run:\n\n    %s\n\nThen call your own block from forward, in %s.\n",
		strings.Join(written, ", "), dir, review, adapter.edit)
}

func insideGoModule(dir string) bool {
	dir, err := filepath.Abs(dir)
	if err != nil {
		return false
	}
	_, err = os.Stat(filepath.Join(dir, "go.mod"))
	return err == nil || dir != filepath.Dir(dir) && insideGoModule(filepath.Dir(dir))
}

// createAll creates every file or none, and never replaces one. It returns their paths.
func createAll(dir string, files map[string][]byte) (written []string, err error) {
	for _, name := range slices.Sorted(maps.Keys(files)) {
		target := filepath.Join(dir, name)
		var file *os.File
		err := os.MkdirAll(filepath.Dir(target), 0o777)
		if err == nil {
			file, err = os.OpenFile(target, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o666)
		}
		if err == nil {
			written = append(written, target)
			_, err = file.Write(files[name])
			err = errors.Join(err, file.Close())
		}
		if err == nil {
			continue
		}
		for _, ours := range written {
			_ = os.Remove(ours)
		}
		if errors.Is(err, fs.ErrExist) {
			err = fmt.Errorf("%s already exists, so nothing was written: choose another folder", target)
		}
		return nil, err
	}
	return written, nil
}
