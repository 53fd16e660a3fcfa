package project

import (
	"go/ast"
	"go/parser"
	"go/token"
	"os/exec"
	"path"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const (
	module = "github.com/torchparity/torchparity/"
	root   = "../.."
)

func goCommand(t *testing.T, args ...string) string {
	t.Helper()
	command := exec.CommandContext(t.Context(), "go", args...)
	command.Dir = root
	var stderr strings.Builder
	command.Stderr = &stderr
	output, err := command.Output()
	require.NoError(t, err, stderr.String())
	return string(output)
}

// within reports whether a package is one of the patterns. One that ends in "/..." covers a whole tree.
func within(name string, patterns ...string) bool {
	return slices.ContainsFunc(patterns, func(pattern string) bool {
		tree, isTree := strings.CutSuffix(pattern, "/...")
		return name == tree || isTree && strings.HasPrefix(name, tree+"/")
	})
}

func TestImportDirections(t *testing.T) {
	files := []string{"goblock/arch", "goblock/pretrained/family", "goblock/tensor", "goblock/tensorfile"}
	arithmetic := func(name string) bool { return within(name, "goblock/...") && !within(name, files...) }
	outside := func(name string) bool { first, _, _ := strings.Cut(name, "/"); return path.Ext(first) != "" }
	rules := []struct {
		reason string
		broken func(from, to string) bool
	}{
		{"goblock knows nothing of what checks it", func(from, to string) bool {
			return within(from, "goblock/...") && within(to, "conformance/...", "fixtures", "pyref", "tools/...")
		}},
		{"goblock stays light", func(from, to string) bool {
			return within(from, "goblock/...") && (to == "C" || outside(to)) && !within(to, "golang.org/x/sys/...", "golang.org/x/sync/...",
				"golang.org/x/text/...", "github.com/nlpodyssey/gopickle/...", "github.com/x448/float16", "github.com/go-json-experiment/json/...")
		}},
		{"tensor depends on nothing", func(from, to string) bool {
			return from == "goblock/tensor" && (outside(to) || within(to, "goblock/..."))
		}},
		{"arch is a leaf", func(from, to string) bool {
			return from == "goblock/arch" && (outside(to) || within(to, "goblock/...") && to != "goblock/tensor")
		}},
		{"only tensorfile decodes files", func(from, to string) bool {
			widens := from == "goblock/internal/kernel" && to == "github.com/x448/float16" // the kernels keep 16-bit weights
			return within(to, "github.com/nlpodyssey/gopickle/...", "github.com/x448/float16") && from != "goblock/tensorfile" && !widens
		}},
		{"gopickle's own loader misreads files", func(_, to string) bool { return to == "github.com/nlpodyssey/gopickle/pytorch" }},
		{"only op calls the kernels", func(from, to string) bool { return to == "goblock/internal/kernel" && from != "goblock/op" }},
		{"the judge shares no arithmetic with goblock", func(from, to string) bool {
			return within(from, "conformance/...", "tools/internal/diff", "tools/internal/drift", "tools/internal/pyclass") &&
				from != "conformance/builtin" && (arithmetic(to) || to == "conformance/builtin")
		}},
		{"renderers decide nothing", func(from, to string) bool {
			return from == "conformance/report" && within(to, "conformance/internal/...")
		}},
		{"libraries do not depend on the command line", func(from, to string) bool {
			return !within(from, "tools/...") && within(to, "tools/...", "github.com/spf13/...")
		}},
	}

	listing := goCommand(t, "list", "-f", `{{.ImportPath}} {{join .Imports " "}}`, "./...")
	require.Contains(t, listing, module+"goblock/op ")
	for line := range strings.Lines(strings.ReplaceAll(listing, module, "")) {
		names := strings.Fields(line)
		for _, to := range names[1:] {
			for _, rule := range rules {
				assert.False(t, rule.broken(names[0], to), "%s imports %s, but %s", names[0], to, rule.reason)
			}
		}
	}
}

// Each of these lands in the go.mod of whoever tests a block.
func TestConformancetestImportsAtMostSevenModules(t *testing.T) {
	for _, system := range []string{"linux", "darwin", "windows"} {
		t.Setenv("GOOS", system)
		listing := goCommand(t, "list", "-deps", "-f", "{{with .Module}}{{if not .Main}}{{.Path}}{{end}}{{end}}", "./conformance/conformancetest")
		assert.Subset(t, []string{
			"github.com/go-json-experiment/json", "github.com/nlpodyssey/gopickle", "github.com/x448/float16",
			"golang.org/x/sync", "golang.org/x/sys", "golang.org/x/text", "gonum.org/v1/gonum",
		}, strings.Fields(listing))
	}
}

// Whoever calls a library has no command line. The literals are read, since few errors can be provoked from here.
func TestLibrariesNameNoFlags(t *testing.T) {
	listing := goCommand(t, "list", "-deps", "-f", `{{if and .Module .Module.Main}}{{range .GoFiles}}{{$.Dir}}/{{.}}{{"\n"}}{{end}}{{end}}`,
		"./conformance/conformancetest", "./goblock/...")
	require.Contains(t, listing, "settings.go")
	for name := range strings.Lines(listing) {
		file, err := parser.ParseFile(token.NewFileSet(), strings.TrimSpace(name), nil, 0)
		require.NoError(t, err)
		for node := range ast.Preorder(file) {
			if literal, ok := node.(*ast.BasicLit); ok && strings.Contains(literal.Value, "--") {
				assert.NotRegexp(t, `\B--[a-z]`, literal.Value, name)
			}
		}
	}
}

func TestOnlyTheDocumentedPackagesArePublic(t *testing.T) {
	listing := goCommand(t, "list", "-f", `{{if ne .Name "main"}}{{.ImportPath}}{{end}}`, "./...")
	public := slices.DeleteFunc(strings.Fields(strings.ReplaceAll(listing, module, "")), func(name string) bool {
		return strings.Contains(name, "/internal/") || within(name, "goblock/...", "tools/project", "tools/testenv")
	})
	assert.Equal(t, []string{
		"conformance", "conformance/builtin", "conformance/conformancetest", "conformance/report", "conformance/suite", "fixtures", "pyref",
	}, public)
}

func TestGoblockBuildsFor32Bits(t *testing.T) {
	for _, architecture := range []string{"386", "arm"} {
		t.Setenv("GOOS", "linux")
		t.Setenv("GOARCH", architecture)
		assert.Empty(t, goCommand(t, "build", "./goblock/..."))
	}
}
