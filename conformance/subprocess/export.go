package subprocess

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/tensorfile"
)

// Export writes cases into dir, which must be new or empty, for a program to answer elsewhere.
// The folder appears whole or not at all.
func Export(ctx context.Context, dir string, cases []*suite.Case) error {
	entries, err := readDirAfterKill(dir)
	if len(entries) > 0 {
		return fmt.Errorf("%s is not empty: cases are exported into a new folder", dir)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	existed := err == nil

	// Staging inside dir keeps the moves on one file system, and works when dir is the working directory.
	staging := filepath.Join(dir, "."+rand.Text()+".partial")
	names, err := writeCases(ctx, staging, cases)
	for i := 0; err == nil && i < len(names); i++ {
		err = os.Rename(filepath.Join(staging, names[i]), filepath.Join(dir, names[i]))
	}
	err = errors.Join(err, os.RemoveAll(staging))
	if err != nil && !existed {
		_ = os.Remove(dir)
	}
	return err
}

// Answered is a folder that Export wrote and a program has since answered.
type Answered struct{ Dir string }

// Run implements conformance.Implementation. A case that was never exported, as a further probe, is skipped.
// A case that was exported with other settings is an error, since its answer cannot be judged.
func (a Answered) Run(ctx context.Context, cases []*suite.Case) ([]conformance.Answer, error) {
	dirs, err := caseFolders(a.Dir)
	if err != nil {
		return nil, err
	}
	byID, anyAnswer := map[string][]string{}, false
	for _, dir := range dirs {
		_, id, _ := strings.Cut(filepath.Base(dir), "-")
		byID[id] = append(byID[id], dir)
		anyAnswer = anyAnswer || hasAnswer(dir)
	}
	if !anyAnswer {
		return nil, fmt.Errorf("no case in %s has an answer: run your program with that folder as its last argument", a.Dir)
	}
	found := make([]string, len(cases))
	for i, c := range cases {
		if dirs := byID[c.ID()]; len(dirs) > 0 { // a case may be sent twice, to see whether its answer changes
			found[i], byID[c.ID()] = dirs[0], dirs[1:]
		}
	}

	answers := make([]conformance.Answer, len(cases))
	return answers, forEach(ctx, len(cases), func(i int) error {
		if found[i] == "" {
			answers[i].Skip = "not among the exported cases"
			return nil
		}
		answers[i] = ReadAnswer(found[i], cases[i])
		return checkExported(found[i], cases[i])
	})
}

// checkExported makes sure that the case in dir is c, and not another of the same name.
func checkExported(dir string, c *suite.Case) error {
	stored, err := ReadCases(dir)
	if err != nil {
		return err
	}
	defer stored.Close()
	got, err := digest(stored.Cases[0])
	if err != nil {
		return fmt.Errorf("%s: %w", dir, err)
	}
	want, err := digest(c)
	if err == nil && got != want {
		err = fmt.Errorf("%s is not the case that this review asks: judge with the --set, --fixtures and version that exported it", dir)
	}
	return err
}

// digest identifies what a program is given of a case.
func digest(c *suite.Case) (string, error) {
	hash := sha256.New()
	if err := json.NewEncoder(hash).Encode(c.Config); err != nil {
		return "", err
	}
	for _, tensors := range []tensorfile.Tensors{c.Weights, c.Inputs} {
		for _, name := range tensors.Names() {
			fmt.Fprintln(hash, name, tensors[name].DType, tensors[name].Shape)
			data, err := tensors[name].Reader()
			if err == nil {
				_, err = io.Copy(hash, data)
			}
			if err != nil {
				return "", err
			}
		}
	}
	return string(hash.Sum(nil)), nil
}
