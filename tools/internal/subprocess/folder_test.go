package subprocess_test

import (
	"context"
	"encoding/binary"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/tensor"
	"github.com/torchparity/torchparity/goblock/tensorfile"
	"github.com/torchparity/torchparity/tools/internal/subprocess"
)

// makeCases returns cases that share their weights, and whose inputs file is also a well-formed answer.
func makeCases(names ...string) (cases []*suite.Case) {
	weights := tensorfile.Tensors{"linear1.bias": tensorfile.From(tensor.Of([]float32{1, 2, 3}, 3))}
	for i, name := range names {
		cases = append(cases, &suite.Case{
			Name: name, Config: suite.Default(), Weights: weights,
			Inputs:   tensorfile.Tensors{"output": tensorfile.From(tensor.Of([]float32{float32(i), 0.5}, 2))},
			Expected: []suite.Expected{{Name: "output", Value: tensor.Of([]float64{0.123456789, 0.987654321}, 2), OwnError: 1e-7}},
		})
	}
	return cases
}

func TestACaseFolderHoldsWhatIsGivenAndNothingElse(t *testing.T) {
	dir, cases := filepath.Join(t.TempDir(), "my cases"), makeCases("b", "a")
	require.NoError(t, subprocess.Export(t.Context(), dir, cases))
	files, err := filepath.Glob(filepath.Join(dir, "*", "*"))
	require.NoError(t, err)
	assert.Len(t, files, 6)

	read, err := subprocess.ReadCases(dir)
	require.NoError(t, err)
	defer read.Close()
	require.Len(t, read.Cases, 2)
	assert.Equal(t, "001of2-b-float32", read.Cases[0].Name)
	for i, c := range read.Cases {
		assert.Empty(t, cmp.Diff(cases[i].Config, c.Config))
		assert.Equal(t, []string{"linear1.bias"}, c.Weights.Names())
		input, err := tensorfile.Values[float32](c.Inputs["output"])
		require.NoError(t, err)
		assert.Equal(t, []float32{float32(i), 0.5}, input.Data)
	}
}

func TestACaseWithNoWeightsHasNoWeightsFile(t *testing.T) {
	dir, cases := t.TempDir(), makeCases("a", "b")
	cases[0].Weights, cases[1].Weights, cases[1].WeightsPrefix = nil, nil, "model.layers.0"
	require.NoError(t, subprocess.Export(t.Context(), dir, cases))
	files, err := filepath.Glob(filepath.Join(dir, "*", "weights*"))
	require.NoError(t, err)
	assert.Empty(t, files)

	exported, err := subprocess.Answered{Dir: dir}.Cases()
	require.NoError(t, err)
	defer exported.Close()
	assert.Nil(t, exported.Cases[1].Weights)
	assert.Equal(t, "model.layers.0", exported.Cases[1].WeightsPrefix)
	config, err := os.ReadFile(filepath.Join(dir, "002of2-b-float32", "config.json"))
	require.NoError(t, err)
	assert.Contains(t, string(config), `"layer_index": 0`)
	_, err = subprocess.ReadCases(dir)
	assert.ErrorContains(t, err, "weights.safetensors")
}

func TestReadCasesTakesAConfigAsPeopleSaveIt(t *testing.T) {
	dir := t.TempDir()
	require.NoError(t, subprocess.WriteCase(dir, makeCases("a")[0]))
	for text, wantErr := range map[string]string{
		"\xef\xbb\xbf{\r\n\"d_model\": 16\r\n}\r\n": "",
		utf16(`{"d_model": 16}`):                    "",
		`{"dmodel": 16}`:                            `unknown field "dmodel"`,
		`{"d_model": 15}`:                           "not divisible",
		`{"protocol": 2}`:                           "protocol is 2",
		``:                                          "config.json",
	} {
		require.NoError(t, os.WriteFile(filepath.Join(dir, "config.json"), []byte(text), 0o600))
		read, err := subprocess.ReadCases(dir)
		if wantErr != "" {
			assert.ErrorContains(t, err, wantErr)
			continue
		}
		require.NoError(t, err)
		assert.Equal(t, 16, read.Cases[0].Config.DModel)
		assert.NoError(t, read.Close())
	}
	_, err := subprocess.ReadCases(t.TempDir())
	assert.ErrorContains(t, err, "holds no case")
}

func utf16(ascii string) string {
	encoded := "\xff\xfe"
	for _, letter := range ascii {
		encoded += string(letter) + "\x00"
	}
	return encoded
}

func safetensors(header string, data int) string {
	return string(binary.LittleEndian.AppendUint64(nil, uint64(len(header)))) + header + string(make([]byte, data))
}

func TestReadAnswer(t *testing.T) {
	entry := func(name string) string { return `{"` + name + `":{"dtype":"F64","shape":[2],"data_offsets":[0,16]}}` }
	const outputs = "outputs.safetensors"
	for name, test := range map[string]struct {
		files     map[string]string
		skip, err string
	}{
		"an answer":         {files: map[string]string{outputs: safetensors(entry("output"), 16)}},
		"nothing":           {err: "no answer"},
		"a skip":            {files: map[string]string{"skip.txt": utf16("no masks\r\n")}, skip: "no masks"},
		"an empty skip":     {files: map[string]string{"skip.txt": ""}, skip: "no reason given"},
		"an error":          {files: map[string]string{"error.txt": "boom\n", outputs: safetensors(entry("output"), 16)}, err: "boom"},
		"an empty error":    {files: map[string]string{"error.txt": ""}, err: "error.txt is empty"},
		"a skip and answer": {files: map[string]string{"skip.txt": "no", outputs: safetensors(entry("output"), 16)}, err: "both"},
		"cut short":         {files: map[string]string{outputs: safetensors(entry("output"), 9)}, err: outputs},
		"text":              {files: map[string]string{outputs: "0.1 0.2"}, err: outputs},
		"another name":      {files: map[string]string{outputs: safetensors(entry("out"), 16)}, err: `no tensor named "output", only ["out"]`},
	} {
		t.Run(name, func(t *testing.T) {
			dir := t.TempDir()
			for file, content := range test.files {
				require.NoError(t, os.WriteFile(filepath.Join(dir, file), []byte(content), 0o600))
			}
			answer := subprocess.ReadAnswer(dir, makeCases("a")[0])
			assert.Equal(t, test.skip, answer.Skip)
			if test.err == "" {
				assert.NoError(t, answer.Err)
				return
			}
			require.ErrorContains(t, answer.Err, test.err)
			assert.NotContains(t, answer.Err.Error(), dir)
		})
	}
}

func TestAnOversizedAnswerIsRefusedUnread(t *testing.T) {
	const count = 1 << 28
	dir := t.TempDir()
	path := filepath.Join(dir, "outputs.safetensors")
	header := safetensors(fmt.Sprintf(`{"output":{"dtype":"F32","shape":[%d],"data_offsets":[0,%d]}}`, count, 4*count), 0)
	require.NoError(t, os.WriteFile(path, []byte(header), 0o600))
	require.NoError(t, os.Truncate(path, int64(len(header)+4*count)))
	assert.ErrorContains(t, subprocess.ReadAnswer(dir, makeCases("a")[0]).Err, "the limit for this case is")
}

func TestExportedCasesAreJudgedLater(t *testing.T) {
	dir, cases := t.TempDir(), makeCases("twice", "twice", "probe")
	require.NoError(t, subprocess.Export(t.Context(), dir, cases[:2]))
	assert.ErrorContains(t, subprocess.Export(t.Context(), dir, cases), "is not empty")
	_, err := subprocess.Answered{Dir: dir}.Run(t.Context(), cases)
	require.ErrorContains(t, err, "has an answer")

	for _, name := range []string{"001of2-twice-float32", "002of2-twice-float32"} {
		require.NoError(t, os.Link(filepath.Join(dir, name, "inputs.safetensors"), filepath.Join(dir, name, "outputs.safetensors")))
	}
	answers, err := subprocess.Answered{Dir: dir}.Run(t.Context(), cases)
	require.NoError(t, err)
	assert.Equal(t, []float64{0, 0.5}, answers[0].Tensors["output"].Data)
	assert.Equal(t, []float64{1, 0.5}, answers[1].Tensors["output"].Data)
	assert.Equal(t, "not among the exported cases", answers[2].Skip)

	cases[0].Config.NormFirst = true
	_, err = subprocess.Answered{Dir: dir}.Run(t.Context(), cases)
	assert.ErrorContains(t, err, "is not the case that this review asks")
}

func TestAFailedExportLeavesNothing(t *testing.T) {
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	dir := filepath.Join(t.TempDir(), "cases")
	require.Error(t, subprocess.Export(cancelled, dir, makeCases("a")))
	require.ErrorContains(t, subprocess.Export(t.Context(), dir, makeCases("a", "../b")), "cannot name a folder")
	assert.NoDirExists(t, dir)
}

func TestAnExportedFolderMustComeBackWhole(t *testing.T) {
	// The first names are as they are written now, and the second as protocol 1 first wrote them.
	for _, names := range [][]string{{"001of3-a", "002of3-b", "003of3-c"}, {"000-a", "001-b", "002-c"}} {
		dir := t.TempDir()
		for i, c := range makeCases("a", "b", "c") {
			require.NoError(t, subprocess.WriteCase(filepath.Join(dir, names[i]+"-float32"), c))
		}
		exported, err := subprocess.Answered{Dir: dir}.Cases()
		require.NoError(t, err)
		assert.Equal(t, "c-float32", exported.Cases[2].ID())

		require.NoError(t, os.WriteFile(filepath.Join(dir, names[0]+"-float32", "skip.txt"), nil, 0o600))
		_, err = subprocess.Answered{Dir: dir}.Run(t.Context(), exported.Cases)
		require.ErrorContains(t, err, "no answer to 2 of its cases")
		require.NoError(t, exported.Close())

		require.NoError(t, os.RemoveAll(filepath.Join(dir, names[1]+"-float32")))
		_, err = subprocess.Answered{Dir: dir}.Cases()
		assert.ErrorContains(t, err, "holds 2 of the 3 cases")
	}
}
