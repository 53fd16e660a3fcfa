// Package pretrained loads a Hugging Face model folder into a goblock.Model, with no Python.
//
// It knows the model types gpt2, bert, llama, mistral and mixtral. The folder holds config.json beside
// safetensors or pytorch_model.bin, whole or in shards. A setting or a weight that goblock has no use for
// is an error that names it. The exceptions are a pooler or a task head on top of the model, which
// [Checkpoint.Unused] lists, and the dropout rates: a loaded model has no dropout.
package pretrained

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"

	"github.com/torchparity/torchparity/goblock"
	"github.com/torchparity/torchparity/goblock/tensor"
	"github.com/torchparity/torchparity/goblock/tensorfile"
)

// Open loads the model in a folder. A GPT-2 or a Llama gives logits, and a BERT its last hidden state.
func Open[T tensor.Float](dir string) (*goblock.Model[T], error) {
	c, err := Read(dir)
	if err != nil {
		return nil, err
	}
	defer c.Close()
	return Load[T](c)
}

// Checkpoint is an open folder whose weights have the names and shapes that its config.json calls for.
type Checkpoint struct {
	Config goblock.Config
	// Unused are the tensors of a pooler or a task head, under Hugging Face's names, to be read until Close.
	Unused tensorfile.Tensors
	// Zeros names the biases that goblock's model has and this one lacks, which Load sets to zero:
	// a Llama may have biases in its attention alone, or in its feed-forward network alone.
	Zeros []string

	dir    string
	file   *tensorfile.File
	pieces map[string]piece // by goblock's names
}

// Read opens a folder and checks it, without reading the values of any weight.
func Read(dir string) (*Checkpoint, error) {
	if info, err := os.Stat(dir); err != nil {
		return nil, err
	} else if !info.IsDir() {
		return nil, fmt.Errorf("%s is a file: name the folder that holds config.json and the weights", dir)
	}
	return read(os.DirFS(dir), ".", dir, func() (*tensorfile.File, error) { return tensorfile.Open(dir) })
}

// ReadFS is Read within a file system, such as an embedded one.
func ReadFS(fsys fs.FS, dir string) (*Checkpoint, error) {
	return read(fsys, dir, dir, func() (*tensorfile.File, error) { return tensorfile.OpenFS(fsys, dir) })
}

func read(fsys fs.FS, dir, shown string, open func() (*tensorfile.File, error)) (*Checkpoint, error) {
	text, err := readConfig(fsys, path.Join(dir, "config.json"))
	if err != nil {
		return nil, fmt.Errorf("%s: %w", shown, err)
	}
	described, err := describe(text)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", shown, err)
	}
	file, err := open()
	if err != nil {
		return nil, err
	}
	c := &Checkpoint{Config: described.Config, dir: shown, file: file}
	if err := c.match(described); err != nil {
		return nil, errors.Join(fmt.Errorf("%s: %w", shown, err), file.Close())
	}
	return c, nil
}

const maxConfigBytes = 16 << 20 // a classifier's labels can take megabytes

func readConfig(fsys fs.FS, name string) ([]byte, error) {
	file, err := fsys.Open(name)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	text, err := io.ReadAll(io.LimitReader(file, maxConfigBytes+1))
	if len(text) > maxConfigBytes {
		return nil, fmt.Errorf("config.json is longer than the limit of %d bytes", maxConfigBytes)
	}
	return text, err
}

// Close releases the files. A model that was loaded stays valid.
func (c *Checkpoint) Close() error { return c.file.Close() }

// Load reads the weights, converted to T.
func Load[T tensor.Float](c *Checkpoint) (*goblock.Model[T], error) {
	tensors, split := tensorfile.Tensors{}, map[*tensorfile.Tensor][]T{}
	for name, p := range c.pieces {
		switch {
		case p.stored == nil:
			tensors[name] = tensorfile.From(tensor.New[T](p.shape...))
		case p.stored.Shape.Equal(p.shape):
			tensors[name] = p.stored
		default:
			if split[p.stored] == nil {
				whole, err := tensorfile.Values[T](p.stored)
				if err != nil {
					return nil, fmt.Errorf("%s: %w", c.dir, err)
				}
				split[p.stored] = whole.Data
			}
			tensors[name] = tensorfile.From(tensor.Of(split[p.stored][p.index*p.shape.Len():][:p.shape.Len()], p.shape...))
		}
	}
	model, err := goblock.Load[T](tensors, c.Config)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", c.dir, err)
	}
	return model, nil
}
