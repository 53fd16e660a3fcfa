package project

import (
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestNoActionRunsOnARetiredNode(t *testing.T) {
	firstOnNode24 := map[string]int{
		"actions/checkout": 5, "actions/setup-go": 6, "actions/upload-artifact": 6, "astral-sh/setup-uv": 7, "mamba-org/setup-micromamba": 3,
	}
	workflows, err := filepath.Glob(root + "/.github/workflows/*.yml")
	require.NoError(t, err)
	for _, path := range append(workflows, root+"/.github/actions/review/action.yml", root+"/docs/ci.md") {
		text, err := os.ReadFile(path)
		require.NoError(t, err)
		uses := regexp.MustCompile(`uses: (\S+)@v(\d+)`).FindAllStringSubmatch(string(text), -1)
		require.NotEmpty(t, uses, path)
		for _, use := range uses {
			major, _ := strconv.Atoi(use[2])
			assert.GreaterOrEqual(t, major, firstOnNode24[use[1]], "%s: %s", path, use[0])
		}
	}
}
