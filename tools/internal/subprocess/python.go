package subprocess

import (
	"cmp"
	"os"
	"path/filepath"

	"github.com/torchparity/torchparity/pyref"
	"github.com/torchparity/torchparity/tools/internal/scratch"
)

// Python unpacks pyref's programs into a temporary folder and returns the command line that runs one of them,
// such as "dump.py", under the given interpreter. The caller appends its arguments, and calls remove when
// the program has ended.
func Python(python, program string) (args []string, remove func(), err error) {
	dir, remove, err := scratch.New()
	if err != nil {
		return nil, nil, err
	}
	// The program lies beside the package, whose modules then take no name that a user's could have.
	unpacked, path := filepath.Join(dir, "pyref"), filepath.Join(dir, program)
	if err := cmp.Or(os.CopyFS(unpacked, pyref.FS), os.Rename(filepath.Join(unpacked, program), path)); err != nil {
		remove()
		return nil, nil, err
	}
	return []string{python, path}, remove, nil
}
