// Package pretrained loads a Hugging Face model folder into a goblock.Model, with no Python.
//
// It knows the model types gpt2, bert, llama, mistral and mixtral. The folder holds config.json beside
// safetensors or pytorch_model.bin, whole or in shards. A setting that goblock does not implement, or a weight
// that it has no use for, is an error that names it. The exceptions are a pooler or a task head on top
// of the model, which [Checkpoint.Unused] lists, and the dropout rates: a loaded model has no dropout.
package pretrained

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"slices"

	"github.com/torchparity/torchparity/goblock"
	"github.com/torchparity/torchparity/goblock/tensor"
	"github.com/torchparity/torchparity/goblock/tensorfile"
)

// Open loads the model in a folder. A GPT-2 or a Llama gives logits.
// A BERT gives its last hidden state, and so does a model that was saved with no head.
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
	// Stop holds the model's end tokens, for [goblock.Model.GenerateUntil].
	Stop goblock.Stop

	described description
	dir       string
	file      *tensorfile.File
	pieces    map[string]piece // by goblock's names
}

// Read opens a folder and checks it, without reading the values of any weight.
// A model's folder in Hugging Face's cache stands for its snapshot.
func Read(dir string) (*Checkpoint, error) {
	c, err := Describe(dir)
	if err != nil {
		return nil, err
	}
	return c.withWeights(tensorfile.Open(dir))
}

// ReadFS is Read within a file system, such as an embedded one.
func ReadFS(fsys fs.FS, dir string) (*Checkpoint, error) {
	if fsys == nil {
		return nil, errors.New("the file system is nil")
	}
	c, err := describeFolder(fsys, dir, dir)
	if err != nil {
		return nil, err
	}
	return c.withWeights(tensorfile.OpenFS(fsys, dir))
}

// Describe is Read for a folder that may have no weights. What it returns cannot be loaded, and needs no closing.
func Describe(dir string) (*Checkpoint, error) {
	if info, err := os.Stat(dir); err != nil {
		return nil, err
	} else if !info.IsDir() {
		return nil, fmt.Errorf("%s is a file: name the folder that holds config.json and the weights", dir)
	}
	return describeFolder(os.DirFS(dir), ".", dir)
}

func describeFolder(fsys fs.FS, dir, shown string) (*Checkpoint, error) {
	dir = tensorfile.Snapshot(fsys, dir)
	text, err := readConfig(fsys, path.Join(dir, "config.json"))
	if err != nil {
		return nil, fmt.Errorf("%s: %w", shown, err)
	}
	d, err := describe(text)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", shown, err)
	}
	c := &Checkpoint{Config: d.Config, Stop: d.stop, dir: shown, described: d}
	// As in the transformers library, this file replaces what config.json says of decoding, if it can be read.
	if text, err := readConfig(fsys, path.Join(dir, "generation_config.json")); err == nil {
		if s, err := parseSettings(text); err == nil {
			c.Stop = s.stop()
		}
	}
	parameters, err := goblock.Parameters(d.Config)
	for _, p := range parameters {
		if name := parseName(p.Name); name.kind == "bias" && slices.Contains(d.unbiased, name.module) {
			c.Zeros = append(c.Zeros, p.Name)
		}
	}
	return c, err
}

func (c *Checkpoint) withWeights(file *tensorfile.File, err error) (*Checkpoint, error) {
	if err != nil {
		return nil, err
	}
	c.file = file
	if err := c.match(c.described); err != nil {
		return nil, errors.Join(fmt.Errorf("%s: %w", c.dir, err), file.Close())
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
func (c *Checkpoint) Close() error {
	if c == nil || c.file == nil {
		return nil
	}
	return c.file.Close()
}

// Load reads the weights, converted to T.
func Load[T tensor.Float](c *Checkpoint) (*goblock.Model[T], error) {
	if c == nil || c.file == nil {
		return nil, errors.New("the checkpoint has no weights: open one with Read")
	}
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
