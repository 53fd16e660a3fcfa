package drift

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/torchparity/torchparity/tools/internal/pyenv"
)

func TestRangeChoosesReleases(t *testing.T) {
	list := func() ([]pyenv.Version, error) {
		return []pyenv.Version{{1, 13, 1}, {2, 0, 0}, {2, 9, 1}, {2, 10, 0}, {2, 14, 1}}, nil
	}
	for want, r := range map[string]Range{
		"[2.0.0 2.9.1 2.10.0]":     {Good: "2.0", Bad: "2.10.0+cpu"},
		"[2.1.0 2.3.1 2.4.0]":      {Good: "2.1.0", Bad: "2.4.0", Only: []string{"2.5.0", "2.3.1", "2.1.0", "2.0.0"}},
		"[2.9.1 2.10.0]":           {Only: []string{"2.10.0", "2.9.1"}},
		"nearest are [2.0.0 2.9.1": {Good: "2.0.1", Bad: "2.14.1"},
		"is newer than":            {Good: "2.10.0", Bad: "2.9.1"},
		"not a PyTorch release":    {Good: "2.0.0; true", Bad: "2.9.1"},
		"name the versions":        {Good: "2.0.0"},
	} {
		assert.Contains(t, fmt.Sprint(r.choose(list)), want)
	}
}
