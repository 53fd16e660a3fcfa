package main

import (
	"bytes"
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/goblock/tensorfile"
	"github.com/torchparity/torchparity/tools/testenv"
)

const savedFiles = "../../goblock/tensorfile/testdata/saved/"

// fileCommand runs a command, requires its exit status, and returns all that it printed.
func fileCommand(t *testing.T, wantStatus int, args ...string) string {
	t.Helper()
	var printed bytes.Buffer
	status := execute(t.Context(), args, &printed, &printed)
	require.Equal(t, wantStatus, status, "%v: %s", args, &printed)
	return printed.String()
}

func TestInspectPrints(t *testing.T) {
	text := fileCommand(t, exitConforms, "inspect", "--stats", savedFiles+"module.pt")
	assert.Regexp(t, `head.weight +float32 +\[5, 2\] .* 0 +0 +tied to embed.weight\n`, text)
	assert.Regexp(t, `Parameters +14,`, text)
	assert.Contains(t, fileCommand(t, exitConforms, "inspect", savedFiles+"dtypes.safetensors"), `"a \"quoted\"\n名前"`)
	assert.Contains(t, fileCommand(t, exitConforms, "inspect", savedFiles+"exotic.pt"), "not readable: it was saved from the meta device")

	var summary struct{ Parameters int }
	require.NoError(t, json.Unmarshal([]byte(fileCommand(t, exitConforms, "inspect", "--json", "--stats", savedFiles+"checkpoint.pt", "--prefix", "model")), &summary))
	assert.Equal(t, 8, summary.Parameters)
}

func TestConvertThenDiff(t *testing.T) {
	converted := filepath.Join(t.TempDir(), "мои 权重 -x.safetensors")
	for _, name := range []string{"checkpoint-legacy-5.pt", "dtypes.pt", "views.pt", "arrays.npz", "shards-bin", "float4.pt", "module-extra.pt", "dtypes.safetensors"} {
		fileCommand(t, exitConforms, "convert", savedFiles+name, converted)
		assert.Contains(t, fileCommand(t, exitConforms, "diff", savedFiles+name, converted), "identical")
	}
	file, err := tensorfile.Open(converted)
	require.NoError(t, err)
	defer file.Close()
	assert.Equal(t, map[string]string{"format": "pt", "note": "kept"}, file.Metadata)

	checkpoint := savedFiles + "checkpoint.pt"
	fileCommand(t, exitConforms, "convert", "--prefix", "model", checkpoint, converted)
	assert.Contains(t, fileCommand(t, exitDiffers, "diff", checkpoint, converted), "--prefix-a model")
	fileCommand(t, exitConforms, "diff", "--prefix-a", "model", checkpoint, converted)
}

func TestAnONNXFileIsReadAsWeights(t *testing.T) {
	const folder = "../internal/onnxfile/testdata/"
	text := fileCommand(t, exitConforms, "inspect", folder+"fixed.onnx")
	assert.Contains(t, text, "bert.encoder.layer.1.output.dense.weight, transposed")
	assert.Regexp(t, `input +ids int32 \(2, 6\)`, text)
	assert.Regexp(t, `Architecture +BERT`, text)

	converted := filepath.Join(t.TempDir(), "weights.safetensors")
	fileCommand(t, exitConforms, "convert", folder+"fixed.onnx", converted)
	fileCommand(t, exitConforms, "diff", folder+"fixed.onnx", converted)
	fileCommand(t, exitConforms, "diff", "--prefix-a", "bert.encoder", "--prefix-b", "bert.encoder", folder+"fixed.onnx", folder+"bert.onnx")
	text = fileCommand(t, exitDiffers, "diff", "--prefix-a", "bert", folder+"bert.onnx", "../../fixtures/checkpoints/bert")
	assert.Contains(t, text, "differ in 2 of") // the export has no use for the pooler
	assert.Contains(t, text, "pooler.dense.weight")
}

func TestConvertLosesNothingUnasked(t *testing.T) {
	converted := filepath.Join(t.TempDir(), "out.safetensors")
	assert.Contains(t, fileCommand(t, exitCouldNotRun, "convert", savedFiles+"exotic.pt", converted), "--skip-unsupported")
	assert.NoFileExists(t, converted)
	assert.Contains(t, fileCommand(t, exitConforms, "convert", "--skip-unsupported", savedFiles+"exotic.pt", converted), `Left out "complex128"`)
	assert.Contains(t, fileCommand(t, exitCouldNotRun, "convert", converted, filepath.Join(t.TempDir(), "model.pt")), "must end in .safetensors")
}

func TestFileCommandsRefuseDamage(t *testing.T) {
	folder, intact := t.TempDir(), savedFiles+"views.pt"
	whole, err := os.ReadFile(intact)
	require.NoError(t, err)
	flipped := bytes.Clone(whole)
	flipped[bytes.Index(whole, []byte("/data/0"))+200] ^= 1
	for cause, data := range map[string][]byte{"is empty": nil, "truncated": whole[:len(whole)/2], "checksum": flipped} {
		path := filepath.Join(folder, "damaged")
		require.NoError(t, os.WriteFile(path, data, 0o600))
		for _, args := range [][]string{{"inspect", path}, {"convert", path, path + ".safetensors"}, {"diff", intact, path}, {"diff", path, path}} {
			assert.Contains(t, fileCommand(t, exitCouldNotRun, args...), cause)
		}
	}
	entries, err := os.ReadDir(folder)
	require.NoError(t, err)
	assert.Len(t, entries, 1, "convert left a file behind")
}

func TestDiffOfFixtureFolders(t *testing.T) {
	const folder = "../../fixtures"
	assert.Contains(t, fileCommand(t, exitConforms, "diff", "--case", "textbook", folder, folder), "identical in 8 cases")
	fileCommand(t, exitCouldNotRun, "diff", "--case", "nothing", folder, folder)
	assert.Contains(t, fileCommand(t, exitCouldNotRun, "diff", folder, savedFiles+"views.pt"), "not a fixture folder")
}

func TestProgressShowsOnlyForLongWork(t *testing.T) {
	draw := func(work time.Duration) string {
		var screen bytes.Buffer
		synctest.Test(t, func(*testing.T) {
			bar := &progress{}
			bar.start(&screen, "reading\x1b", 4)
			bar.Add(1)
			time.Sleep(work)
			bar.Close()
			bar.Close()
		})
		return screen.String()
	}
	assert.Empty(t, draw(progressDelay/2))
	assert.Regexp(t, `reading\\x1b +25%.*\r +\r$`, draw(2*progressDelay))

	var piped bytes.Buffer
	assert.Nil(t, (&output{stderr: &piped}).progress("reading", 4).stop, "a bar started away from a terminal")
}

func TestNoDataInAPickleIsPassedOver(t *testing.T) {
	const save = `
import numpy, torch, torch.distributed.checkpoint as distributed
for value in (0., 1.):
    torch.save({"bias": torch.ones(2), "weight": numpy.full(3, value)}, f"array{value}")
    module = torch.nn.Linear(1, 1, bias=False)
    module.weight.data.zero_()
    module.register_buffer("table", torch.tensor(value), persistent=False)
    torch.save(module, f"buffer{value}")
    module.table, module.scale = None, torch.tensor(value)
    torch.save(module, f"attribute{value}")
torch.save(module.state_dict(), "state")
distributed.save({"a": torch.ones(2), "b": torch.ones(2)}, checkpoint_id="distributed")
torch.export.save(torch.export.export(torch.nn.Linear(1, 1), (torch.ones(1),)), "exported.pt2")`
	python := testenv.Python(t)
	t.Chdir(t.TempDir())
	log, err := exec.CommandContext(t.Context(), python, "-c", save).CombinedOutput()
	require.NoError(t, err, "%s", log)
	for _, kind := range []string{"array", "buffer", "attribute"} {
		fileCommand(t, exitDiffers, "diff", kind+"0.0", kind+"1.0")
	}
	assert.Contains(t, fileCommand(t, exitConforms, "convert", "array0.0", "a.safetensors"), "2 tensors")
	assert.Contains(t, fileCommand(t, exitConforms, "convert", "buffer0.0", "b.safetensors"), `Left out "table"`)
	assert.Contains(t, fileCommand(t, exitConforms, "diff", "buffer0.0", "state"), "Not compared: 1 buffer")
	for path, name := range map[string]string{"distributed": ".distcp", "distributed/__0_0.distcp": ".distcp", "exported.pt2": "torch.export"} {
		assert.Contains(t, fileCommand(t, exitCouldNotRun, "diff", path, path), name)
	}
}
