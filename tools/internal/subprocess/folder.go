package subprocess

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sync/errgroup"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/tensor"
	"github.com/torchparity/torchparity/goblock/tensorfile"
)

// The files of a case folder.
const (
	configFile  = "config.json"
	weightsFile = "weights.safetensors"
	inputsFile  = "inputs.safetensors"
	outputsFile = "outputs.safetensors"
	skipFile    = "skip.txt"
	errorFile   = "error.txt"
)

// WriteCase writes what a program is given of a case into dir. Expected values are never written, and a case
// whose Weights are nil has no weights file: the program loads its own.
func WriteCase(dir string, c *suite.Case) error { return writeCase(dir, c, "") }

// writeCase links the weights to those of the folder twin, if there is one and the file system can.
func writeCase(dir string, c *suite.Case, twin string) error {
	config, err := configOf(c)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(dir, 0o777); err != nil {
		return err
	}
	weights := filepath.Join(dir, weightsFile)
	if c.Weights != nil && (twin == "" || os.Link(filepath.Join(twin, weightsFile), weights) != nil) {
		err = tensorfile.Save(weights, c.Weights)
	}
	return errors.Join(err,
		tensorfile.Save(filepath.Join(dir, inputsFile), c.Inputs),
		os.WriteFile(filepath.Join(dir, configFile), append(config, '\n'), 0o666),
	)
}

// whichWeights are the keys of config.json that tell a program with its own weights which of them a case takes.
type whichWeights struct {
	WeightsPrefix string `json:"weights_prefix,omitempty"`
	LayerIndex    *int   `json:"layer_index,omitempty"`
}

func configOf(c *suite.Case) ([]byte, error) {
	config, err := json.Marshal(c.Config)
	if err != nil {
		return nil, err
	}
	if c.Weights == nil && c.WeightsPrefix != "" {
		which := whichWeights{WeightsPrefix: c.WeightsPrefix}
		if c.LayerIndex() >= 0 {
			which.LayerIndex = new(c.LayerIndex())
		}
		more, _ := json.Marshal(which) // a string and a number always encode
		config = slices.Concat(config[:len(config)-1], []byte(","), more[1:])
	}
	var indented bytes.Buffer
	err = json.Indent(&indented, config, "", "  ")
	return indented.Bytes(), err
}

// writeCases writes each case into a folder of root, and returns the folders' names, which sort in the cases' order.
// Each holds the count of all, so that a folder that has lost some can be told.
func writeCases(ctx context.Context, root string, cases []*suite.Case) ([]string, error) {
	names := make([]string, len(cases))
	digits := max(3, len(strconv.Itoa(len(cases))))
	for i, c := range cases {
		names[i] = fmt.Sprintf("%0*dof%d-%s", digits, i+1, len(cases), c.ID())
		if filepath.Base(names[i]) != names[i] {
			return nil, fmt.Errorf("case name %q cannot name a folder", c.Name)
		}
	}
	families := families(cases)
	return names, forEach(ctx, len(families), func(family int) error {
		twin := ""
		for _, i := range families[family] {
			dir := filepath.Join(root, names[i])
			if err := cmp.Or(writeCase(dir, cases[i], twin), ctx.Err()); err != nil {
				return err
			}
			twin = dir
		}
		return nil
	})
}

// forEach calls do for 0 to n-1 on every processor, and stops at the first error.
func forEach(ctx context.Context, n int, do func(i int) error) error {
	group, running := errgroup.WithContext(ctx)
	group.SetLimit(runtime.GOMAXPROCS(0))
	for i := 0; i < n && running.Err() == nil; i++ {
		group.Go(func() error { return do(i) })
	}
	return cmp.Or(group.Wait(), context.Cause(ctx))
}

// Folders are cases read from disk. Their tensors can be read until Close.
type Folders struct {
	Cases []*suite.Case // named after their folders, with each tensor in the dtype that it was stored in
	files []*tensorfile.File
}

// ReadCases reads every case folder in dir, in sorted order, or dir itself if it is one.
func ReadCases(dir string) (*Folders, error) { return readCases(dir, true) }

// readExported is ReadCases for what Export wrote, where a case may have no weights.
func readExported(dir string) (*Folders, error) { return readCases(dir, false) }

func readCases(dir string, needWeights bool) (*Folders, error) {
	dirs, err := caseFolders(dir)
	if err != nil {
		return nil, err
	}
	folders := &Folders{}
	for _, dir := range dirs {
		if err := folders.read(dir, needWeights); err != nil {
			return nil, errors.Join(err, folders.Close())
		}
	}
	return folders, nil
}

// Close releases the cases' files.
func (f *Folders) Close() error {
	var errs []error
	for _, file := range f.files {
		errs = append(errs, file.Close())
	}
	return errors.Join(errs...)
}

func (f *Folders) read(dir string, needWeights bool) error {
	path := filepath.Join(dir, configFile)
	config, err := readConfig(path)
	if err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	absolute, err := filepath.Abs(dir) // so that "." has a name
	if err != nil {
		return err
	}
	c := &suite.Case{Name: filepath.Base(absolute), Config: config.Config, WeightsPrefix: config.WeightsPrefix}
	if needWeights || holdsAny(dir, weightsFile) {
		if c.Weights, err = f.open(filepath.Join(dir, weightsFile)); err != nil {
			return err
		}
	}
	if c.Inputs, err = f.open(filepath.Join(dir, inputsFile)); err != nil {
		return err
	}
	f.Cases = append(f.Cases, c)
	return nil
}

type storedConfig struct {
	suite.Config
	whichWeights
}

func readConfig(path string) (storedConfig, error) {
	// In a case written by hand, a key that is left out has PyTorch's default.
	config := storedConfig{Config: suite.Default()}
	config.BatchFirst = false
	text, err := readText(path, maxConfigBytes)
	if err != nil {
		return config, err
	}
	decoder := json.NewDecoder(strings.NewReader(text))
	decoder.DisallowUnknownFields() // a misspelt key would otherwise change the case silently
	if err := decoder.Decode(&config); err != nil {
		return config, err
	}
	return config, config.Validate()
}

func (f *Folders) open(path string) (tensorfile.Tensors, error) {
	file, err := tensorfile.Open(path)
	if err != nil {
		return nil, err
	}
	f.files = append(f.files, file)
	return file.Tensors, nil
}

// caseFolders lists the folders that hold any part of a case, so that one that lacks a file is not passed over.
func caseFolders(root string) ([]string, error) {
	holdsCase := func(dir string) bool { return holdsAny(dir, configFile, weightsFile, inputsFile) }
	if holdsCase(root) {
		return []string{root}, nil
	}
	entries, err := os.ReadDir(root)
	if err != nil {
		return nil, err
	}
	var dirs []string
	for _, entry := range entries {
		if dir := filepath.Join(root, entry.Name()); holdsCase(dir) {
			dirs = append(dirs, dir)
		}
	}
	if len(dirs) == 0 {
		return nil, fmt.Errorf("%s holds no case: a case is a folder with %s, %s and %s", root, configFile, weightsFile, inputsFile)
	}
	return dirs, nil
}

func holdsAny(dir string, files ...string) bool {
	return slices.ContainsFunc(files, func(file string) bool {
		_, err := os.Lstat(filepath.Join(dir, file))
		return err == nil
	})
}

// checkRegular refuses a pipe or a device, which could block a read for ever.
func checkRegular(path string) error {
	info, err := os.Stat(path)
	if err == nil && !info.Mode().IsRegular() {
		err = fmt.Errorf("%s is not a regular file", filepath.Base(path))
	}
	return err
}

const (
	// maxTextBytes is how much is read of skip.txt and error.txt. A model's config.json may list thousands of labels.
	maxTextBytes, maxConfigBytes = 16 << 10, 16 << 20
	// An answer may hold spareValues more values than twice all those in its case. The spare ones are for
	// stages that the case does not record.
	spareValues = 1 << 25
)

// errNoAnswer is the error of a case whose folder holds no answer of any kind.
var errNoAnswer = errors.New("no answer: the program wrote no " + outputsFile + ", " + skipFile + " or " + errorFile)

// ReadAnswer reads what a program wrote into the folder of case c.
// A missing, garbled or oversized answer is an Answer with Err set.
func ReadAnswer(dir string, c *suite.Case) conformance.Answer {
	answer, err := readAnswer(dir, c)
	if err != nil {
		// The folder is usually gone by the time that the message is read.
		answer = conformance.Answer{Err: err}
		if short := strings.ReplaceAll(err.Error(), dir+string(filepath.Separator), ""); short != err.Error() {
			answer.Err = errors.New(short)
		}
	}
	return answer
}

func readAnswer(dir string, c *suite.Case) (conformance.Answer, error) {
	skipped, answered := holdsAny(dir, skipFile), holdsAny(dir, outputsFile)
	switch {
	case holdsAny(dir, errorFile):
		text, err := readText(filepath.Join(dir, errorFile), maxTextBytes)
		return conformance.Answer{}, cmp.Or(err, errors.New(cmp.Or(text, errorFile+" is empty")))
	case skipped && answered:
		return conformance.Answer{}, errors.New("the folder holds both " + outputsFile + " and " + skipFile)
	case skipped:
		text, err := readText(filepath.Join(dir, skipFile), maxTextBytes)
		return conformance.Answer{Skip: cmp.Or(text, "no reason given")}, err
	case answered:
		return readOutputs(filepath.Join(dir, outputsFile), c)
	}
	return conformance.Answer{}, errNoAnswer
}

func hasAnswer(dir string) bool { return holdsAny(dir, outputsFile, skipFile, errorFile) }

func readOutputs(path string, c *suite.Case) (answer conformance.Answer, err error) {
	if err := checkRegular(path); err != nil {
		return answer, err
	}
	file, err := tensorfile.Open(path)
	if err != nil {
		return answer, err
	}
	defer file.Close()

	output := file.Tensors[suite.Output]
	if output == nil {
		names := file.Tensors.Names()
		return answer, fmt.Errorf("%s has no tensor named %q, only %q", outputsFile, suite.Output, names[:min(len(names), 8)])
	}
	if count, limit := values(file.Tensors), answerLimit(c); count > limit {
		return answer, fmt.Errorf("%s holds %d values, and the limit for this case is %d", outputsFile, count, limit)
	}
	answer = conformance.Answer{DType: string(output.DType), Tensors: map[string]tensor.Tensor[float64]{}}
	for _, name := range file.Tensors.Names() {
		if answer.Tensors[name], err = tensorfile.Values[float64](file.Tensors[name]); err != nil {
			return answer, fmt.Errorf("%s: tensor %q: %w", outputsFile, name, err)
		}
	}
	return answer, nil
}

func answerLimit(c *suite.Case) int {
	count := values(c.Weights) + values(c.Inputs)
	for _, expected := range c.Expected {
		count += len(expected.Value.Data)
	}
	if c.Module != nil {
		count += 2 * spareValues // for all its steps
	}
	return 2*count + spareValues
}

func values(tensors tensorfile.Tensors) (count int) {
	for _, t := range tensors {
		count += t.Shape.Len()
	}
	return count
}

// readText reads the start of a text file, in UTF-8 or in the encoding that its byte order mark gives.
func readText(path string, limit int64) (string, error) {
	if err := checkRegular(path); err != nil {
		return "", err
	}
	file, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer file.Close()
	raw, err := io.ReadAll(transform.NewReader(io.LimitReader(file, limit), unicode.BOMOverride(transform.Nop)))
	return readable(raw), err
}
