package pyclass_test

import (
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/tools/internal/pyclass"
	"github.com/torchparity/torchparity/tools/testenv"
)

var zooResults = flag.String("zoo", "", "review every model of transformers, keep the results in this `folder`, and skip those that it has")

// animal is a model of transformers, and the fields that ports of it misread.
type animal struct {
	Module, Class string
	Fields        []string
}

// TestZoo reviews an unchanged copy of each model, and copies that misread a field, with no settings.
func TestZoo(t *testing.T) {
	// The first has a kind of layer that only its sixth is. The second runs only as a miniature.
	animals := []animal{
		{"transformers.models.gemma3.modeling_gemma3", "Gemma3ForCausalLM", []string{"rope_parameters.full_attention.rope_theta"}},
		{"transformers.models.deepseek_v3.modeling_deepseek_v3", "DeepseekV3ForCausalLM", []string{"routed_scaling_factor"}},
	}
	results := *zooResults
	if results == "" {
		results = t.TempDir()
	} else {
		list, err := exec.CommandContext(t.Context(), testenv.Python(t), "-B", "testdata/zoo.py").Output()
		require.NoError(t, err)
		require.NoError(t, json.Unmarshal(list, &animals))
		require.NoError(t, os.MkdirAll(results, 0o777))
	}
	copies, misread := map[string]int{}, map[string]int{}
	for _, a := range animals {
		t.Run("copy/"+a.Class, func(t *testing.T) { copies[a.result(t, results, "")]++ })
	}
	for _, a := range animals {
		for _, field := range a.Fields {
			t.Run("misread/"+a.Class+"/"+field, func(t *testing.T) {
				if a.result(t, results, "") == "passes" {
					misread[a.result(t, results, field)]++
				}
			})
		}
	}
	t.Logf("unchanged copies: %v; misread fields: %v", copies, misread)
	assert.Zero(t, copies["fails"], "unchanged copies that are accused")
	assert.GreaterOrEqual(t, float64(copies["passes"]), 0.85*float64(copies["passes"]+copies["stops"]))
	assert.Zero(t, misread["passes"], "misread fields that pass, and are not listed as unseen")
	assert.GreaterOrEqual(t, float64(misread["fails"]), 0.95*float64(misread["fails"]+misread["unseen"]+misread["stops"]))
}

// result returns passes, unseen, fails or stops. The file that keeps it also says why.
func (a animal) result(t *testing.T, results, field string) string {
	t.Helper()
	path := filepath.Join(results, strings.TrimSuffix(a.Class+"-"+field, "-"))
	kept, err := os.ReadFile(path)
	if err != nil {
		report, err := a.review(t, field)
		switch {
		case err != nil:
			kept = fmt.Append(nil, "stops ", err)
		case report.Verdict != conformance.VerdictPass:
			kept = fmt.Append(nil, "fails ", report.Findings[0].ID, " ", report.Findings[0].Case, " ", report.Findings[0].Summary)
		case slices.Contains(report.Scope.Unseen, field):
			kept = fmt.Append(nil, "unseen ", report.Scope)
		default:
			kept = fmt.Append(nil, "passes ", report.Scope)
		}
		require.NoError(t, os.WriteFile(path, kept, 0o666))
	}
	t.Log(string(kept))
	return strings.Fields(string(kept))[0]
}

func (a animal) review(t *testing.T, field string) (*conformance.Report, error) {
	t.Helper()
	helper, err := os.ReadFile("testdata/zoo.py")
	require.NoError(t, err)
	port := fmt.Sprintf("%s\nclass Port(transformers.%s):\n", helper, a.Class)
	if field == "" {
		port += "    pass\n"
	} else {
		port += fmt.Sprintf("    def __init__(self, config):\n        super().__init__(misread(config, %q))\n", field)
	}
	dir := t.TempDir()
	file, cases := filepath.Join(dir, "port.py"), filepath.Join(dir, "cases")
	require.NoError(t, os.WriteFile(file, []byte(port), 0o666))

	reference := pyclass.Reference{Class: pyclass.Class{File: a.Module, Name: a.Class}}
	compared, err := sharedPython(t).Compare(reference, &pyclass.Class{File: file, Name: "Port"}, suite.Settings{}, cases)
	if err != nil {
		return nil, err
	}
	recorded, err := suite.Load(os.DirFS(cases))
	require.NoError(t, err)
	defer recorded.Close()
	options := compared.Options(conformance.ReviewOptions{Cases: recorded.Cases, Against: conformance.AgainstOf(recorded.Manifest)})
	options.Against.Explainer = noEdits{compared}
	return conformance.Review(t.Context(), compared, options)
}

// noEdits saves the search for a cause, since only verdicts are counted.
type noEdits struct{ conformance.Explainer }

func (noEdits) Explain(context.Context, conformance.Question) (*conformance.Explanation, error) {
	return &conformance.Explanation{}, nil
}
