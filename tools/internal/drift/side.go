package drift

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/torchparity/torchparity/tools/internal/pyenv"
	"github.com/torchparity/torchparity/tools/internal/subprocess"
)

// side is a version on one path: one of the things that are compared.
type side struct {
	Version
	fused     bool
	suffix    string // tells the two paths of one version apart
	installed bool   // by this run
	facts     map[string]string
}

// name is the release, as far as it is known.
func (s *side) name() string {
	switch {
	case s.release != "":
		return s.release + s.suffix
	case s.facts != nil:
		return pyenv.Release(s.facts["PyTorch"]) + s.suffix
	default:
		return s.python
	}
}

// launch calls run with the command line of one of the embedded programs, once PyTorch is installed.
//
// Each program starts by describing its environment. If it got that far, the version works, and the
// failure, if there is one, belongs to what it was asked to do. If not, unusable says why.
func (s *side) launch(ctx context.Context, program string, run func(args []string) error) (failure, unusable error) {
	if s.python == "" {
		env, err := s.install(ctx)
		if err != nil {
			return nil, err
		}
		s.python, s.installed = env.Python, env.Fresh
	}
	args, remove, err := subprocess.Python(s.python, program)
	if err != nil {
		return nil, err
	}
	defer remove()
	description := filepath.Join(filepath.Dir(args[1]), "environment.json")
	if s.install != nil { // the user's own site-packages would come before the environment's
		args = slices.Insert(args, 1, "-s")
	}
	failure = run(append(args, "--describe", description))
	if err := ctx.Err(); err != nil {
		return nil, err
	}

	text, err := os.ReadFile(description)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, errors.Join(errors.New("it did not start PyTorch"), failure)
	}
	if err == nil {
		err = json.Unmarshal(text, &s.facts)
	}
	if err != nil {
		return nil, err
	}
	if imported := pyenv.Release(s.facts["PyTorch"]); s.release != "" && imported != s.release {
		return nil, fmt.Errorf("it imported PyTorch %s instead; is there one on PYTHONPATH?", imported)
	}
	return failure, nil
}
