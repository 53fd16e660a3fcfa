package subprocess

import (
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
)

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
