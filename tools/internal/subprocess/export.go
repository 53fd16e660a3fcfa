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
	"regexp"
	"slices"
	"strconv"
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

// Cases reads the cases that the folder was exported with. It is an error if any have been lost since.
func (a Answered) Cases() (*Folders, error) {
	folders, err := readExported(a.Dir)
	if err != nil {
		return nil, err
	}
	present, total := map[int]bool{}, 0
	for _, c := range folders.Cases {
		parts := folderName.FindStringSubmatch(c.Name)
		if parts == nil {
			return nil, errors.Join(fmt.Errorf("%s in %s is not a case that a review exported", c.Name, a.Dir), folders.Close())
		}
		place, _ := strconv.Atoi(parts[1])
		count, _ := strconv.Atoi(parts[2])
		if parts[2] == "" { // such names count from 0
			place++
		}
		present[place], total, c.Name = true, max(total, place, count), parts[3]
	}
	if len(present) < total {
		first := 1
		for present[first] {
			first++
		}
		return nil, errors.Join(fmt.Errorf("%s holds %d of the %d cases that were exported, and the first that it lacks is number %d: bring back the whole folder",
			a.Dir, len(present), total, first), folders.Close())
	}
	return folders, nil
}

// folderName matches a case's place, the count of all cases if it is given, and the case's name.
var folderName = regexp.MustCompile(`^(\d{1,9})(?:of(\d{1,9}))?-(.+)-[a-z]+\d+$`)

// Run implements conformance.Implementation. A probe that was never exported is skipped. A case with no answer is
// an error, unless it is extreme, and so is a recorded one that was exported with other values.
func (a Answered) Run(ctx context.Context, cases []*suite.Case) ([]conformance.Answer, error) {
	dirs, err := caseFolders(a.Dir)
	if err != nil {
		return nil, err
	}
	if !slices.ContainsFunc(dirs, hasAnswer) {
		return nil, fmt.Errorf("no case in %s has an answer: run your program with that folder as its last argument", a.Dir)
	}
	byName := map[string][]string{}
	for _, dir := range dirs {
		_, id, _ := strings.Cut(filepath.Base(dir), "-")
		byName[likeName(id)] = append(byName[likeName(id)], dir)
	}
	found := make([]string, len(cases))
	var unanswered []string
	for i, c := range cases {
		name := likeName(c.ID())
		index, err := findExport(byName[name], c)
		if err != nil {
			return nil, err
		}
		if index < 0 {
			continue
		}
		// A case may be sent twice, to see whether its answer changes.
		found[i] = byName[name][index]
		if byName[name] = slices.Delete(byName[name], index, index+1); !hasAnswer(found[i]) && !c.HasTag(suite.Extreme) {
			unanswered = append(unanswered, filepath.Base(found[i]))
		}
	}
	if len(unanswered) > 0 {
		return nil, fmt.Errorf("%s came back with no answer to %d of its cases, of which the first is %s: run your program on the whole folder",
			a.Dir, len(unanswered), unanswered[0])
	}

	answers := make([]conformance.Answer, len(cases))
	return answers, forEach(ctx, len(cases), func(i int) error {
		if answers[i].Skip = "not among the exported cases"; found[i] != "" {
			answers[i] = ReadAnswer(found[i], cases[i])
		}
		return nil
	})
}

// sizeDigest ends the name of a case that was made. It may differ between releases for one and the same case.
var sizeDigest = regexp.MustCompile(`-[0-9a-f]{6}(-[a-z]+\d+)$`)

func likeName(id string) string { return sizeDigest.ReplaceAllString(id, "$1") }

// findExport returns which of some folders holds c, or -1.
func findExport(dirs []string, c *suite.Case) (int, error) {
	for index, dir := range dirs {
		if same, err := isExportOf(dir, c); same || err != nil {
			return index, err
		}
	}
	if len(dirs) > 0 && len(c.Expected) > 0 {
		return 0, fmt.Errorf("%s is not the case that this review asks: judge with the fixtures that exported it", dirs[0])
	}
	return -1, nil
}

// isExportOf reports whether the case in dir is c, and not another of the same name.
func isExportOf(dir string, c *suite.Case) (bool, error) {
	stored, err := readExported(dir)
	if err != nil {
		return false, err
	}
	defer stored.Close()
	if stored.Cases[0].Config.Differences(c.Config) != nil {
		return false, nil
	}
	got, err := digest(stored.Cases[0])
	if err != nil {
		return false, fmt.Errorf("%s: %w", dir, err)
	}
	want, err := digest(c)
	return err == nil && got == want, err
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

var stagingName = regexp.MustCompile(`^\.[A-Z2-7]{26}\.partial$`)

// readDirAfterKill lists a folder, having cleared it if it holds only what a killed export left:
// its staging folder, and perhaps some cases that it had moved out and nobody has touched.
func readDirAfterKill(dir string) ([]fs.DirEntry, error) {
	entries, err := os.ReadDir(dir)
	isStaging := func(entry fs.DirEntry) bool { return entry.IsDir() && stagingName.MatchString(entry.Name()) }
	isOthers := func(entry fs.DirEntry) bool {
		return !isStaging(entry) && !isUntouchedCase(filepath.Join(dir, entry.Name()))
	}
	if err != nil || !slices.ContainsFunc(entries, isStaging) || slices.ContainsFunc(entries, isOthers) {
		return entries, err
	}
	for _, entry := range slices.Backward(entries) { // the staging folder sorts first, and marks the rest
		if err := os.RemoveAll(filepath.Join(dir, entry.Name())); err != nil {
			return nil, err
		}
	}
	return nil, nil
}

func isUntouchedCase(dir string) bool {
	files, _ := os.ReadDir(dir)
	return len(files) > 0 && folderName.MatchString(filepath.Base(dir)) && !slices.ContainsFunc(files, func(file fs.DirEntry) bool {
		return !slices.Contains([]string{configFile, weightsFile, inputsFile}, file.Name())
	})
}
