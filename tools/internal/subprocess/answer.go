package subprocess

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/tensor"
	"github.com/torchparity/torchparity/goblock/tensorfile"
)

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
