// Package pretrained loads a Hugging Face model folder into a goblock.Model, with no Python.
//
// Package family has the model types that it knows. The folder holds config.json beside
// safetensors or pytorch_model.bin, whole or in shards. A setting that goblock does not implement, or a weight
// that it has no use for, is an error that names it. The exceptions are a pooler or a task head on top
// of the model, which [Checkpoint.Unused] lists, and the dropout rates: a loaded model has no dropout.
package pretrained

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"slices"

	"github.com/torchparity/torchparity/goblock"
	"github.com/torchparity/torchparity/goblock/pretrained/family"
	"github.com/torchparity/torchparity/goblock/tensor"
	"github.com/torchparity/torchparity/goblock/tensorfile"
)

// Open loads the model in a folder. A language model or a T5 gives logits.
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
	// Stop holds the model's end tokens, for [goblock.Model.GenerateUntil].
	Stop goblock.Stop

	described *family.Description
	dir       string
	file      *tensorfile.File
	pieces    map[string][]piece // by goblock's names
	// tied are the tensors that stand for the table of tokens, and must be equal.
	tied []*tensorfile.Tensor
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
	d, err := family.Describe(text)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", shown, err)
	}
	c := &Checkpoint{Config: d.Config, Stop: goblock.Stop(d.Stop), dir: shown, described: d}
	// As in the transformers library, this file replaces what config.json says of decoding, if it can be read.
	if text, err := readConfig(fsys, path.Join(dir, "generation_config.json")); err == nil {
		if stop, err := family.ParseStop(text); err == nil {
			c.Stop = goblock.Stop(stop)
		}
	}
	return c, nil
}

// ParseConfig translates the text of a config.json.
func ParseConfig(text []byte) (goblock.Config, error) {
	d, err := family.Describe(text)
	if err != nil {
		return goblock.Config{}, err
	}
	return d.Config, nil
}

func (c *Checkpoint) withWeights(file *tensorfile.File, err error) (*Checkpoint, error) {
	if err != nil {
		return nil, err
	}
	c.file = file
	if err := c.match(); err != nil {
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

// Load reads the weights, converted to T as [goblock.Stored] does.
func Load[T tensor.Float](c *Checkpoint) (*goblock.Model[T], error) {
	if c == nil || c.file == nil {
		return nil, errors.New("the checkpoint has no weights: open one with Read")
	}
	model, err := build[T](c)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", c.dir, err)
	}
	return model, nil
}

func build[T tensor.Float](c *Checkpoint) (*goblock.Model[T], error) {
	if err := checkTied[T](c.tied); err != nil {
		return nil, err
	}
	parameters, err := goblock.Parameters(c.Config)
	if err != nil {
		return nil, err
	}
	tensors, j := tensorfile.Tensors{}, &joiner{}
	for _, p := range parameters {
		tensors[p.Name] = j.join(c.pieces[p.Name], p.Shape)
	}
	return goblock.Build(goblock.Stored[T](tensors), c.Config)
}

func checkTied[T tensor.Float](tied []*tensorfile.Tensor) error {
	for _, other := range tied[1:] {
		if tensorfile.SameStorage(other, tied[0]) {
			continue
		}
		table, errTable := tensorfile.Values[T](tied[0])
		twin, errTwin := tensorfile.Values[T](other)
		if err := cmp.Or(errTable, errTwin); err != nil {
			return err
		}
		if !slices.Equal(table.Data, twin.Data) {
			return errors.New("the weights are to be tied, and the table of tokens differs from the head or from another copy")
		}
	}
	return nil
}
