package subprocess

import (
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
	if err := os.CopyFS(dir, pyref.FS); err != nil {
		remove()
		return nil, nil, err
	}
	return []string{python, filepath.Join(dir, program)}, remove, nil
}
