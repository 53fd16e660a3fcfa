package onnxfile

import (
	"bytes"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/encoding/protowire"

	"github.com/torchparity/torchparity/goblock/tensorfile"
)

func TestEveryTensorIsReadAsONNXReadsIt(t *testing.T) {
	model, err := Open("testdata/everywhere.onnx")
	require.NoError(t, err)
	expected, err := tensorfile.Open("testdata/everywhere.safetensors")
	require.NoError(t, err)
	require.ElementsMatch(t, append(expected.Tensors.Names(), "words"), model.Tensors.Names())
	for name, stored := range expected.Tensors {
		want, _ := tensorfile.Values[float64](stored)
		got, err := tensorfile.Values[float64](model.Tensors[name])
		require.NoError(t, err, name)
		assert.Equal(t, want, got, name)
	}
	assert.ErrorContains(t, model.Tensors["words"].Err(), "string is not read")
	assert.Equal(t, map[string]bool{"int": true, "fill.value": true}, model.Constants)
	assert.Equal(t, []Value{{"x", tensorfile.Float32, []Axis{{Size: 2}}}}, model.Inputs)
	assert.Contains(t, model.Nodes[4].Inputs, "x", "a branch reads it")
}

func TestBothExportersWeightsAreTheCheckpoints(t *testing.T) {
	checkpoint, err := tensorfile.Open("../../../fixtures/checkpoints/bert")
	require.NoError(t, err)
	for name, input := range map[string]string{"bert.onnx": "input_ids int64 (batch, length)", "fixed.onnx": "ids int32 (2, 6)"} {
		model, err := Open("testdata/" + name)
		require.NoError(t, err)
		assert.Equal(t, input, model.Inputs[0].String())
		assert.Len(t, model.Linears(), 12)
		assert.True(t, slices.ContainsFunc(model.Nodes, func(n Node) bool { return n.Module == "bert.encoder.layer.1.output.dense" }))
		weights := model.AsInPyTorch().Under("bert")
		for path, stored := range checkpoint.Tensors {
			// Neither export uses the pooler, and at a fixed length the positions are folded into a constant.
			if !strings.HasPrefix(path, "pooler.") && (name == "bert.onnx" || !strings.Contains(path, "position")) {
				want, _ := tensorfile.Values[float32](stored)
				got, err := tensorfile.Values[float32](weights[path])
				require.NoError(t, err, path)
				assert.Equal(t, want, got, path)
			}
		}
	}
}

func nested(number protowire.Number, parts ...[]byte) []byte {
	return protowire.AppendBytes(protowire.AppendTag(nil, number, protowire.BytesType), slices.Concat(parts...))
}

func number(field protowire.Number, value uint64) []byte {
	return protowire.AppendVarint(protowire.AppendTag(nil, field, protowire.VarintType), value)
}

// withData returns a model whose one tensor is two floats in another file.
func withData(location, offset string) []byte {
	entry := func(key, value string) []byte { return nested(13, nested(1, []byte(key)), nested(2, []byte(value))) }
	return nested(7, nested(5, number(1, 2), number(2, 1), nested(8, []byte("w")), entry("location", location), entry("offset", offset), number(14, 1)))
}

func TestExternalDataStaysInTheModelsFolder(t *testing.T) {
	root := t.TempDir()
	write := func(name string, data []byte) string {
		path := filepath.Join(root, name)
		require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o777))
		require.NoError(t, os.WriteFile(path, data, 0o600))
		return path
	}
	outside := write("outside", make([]byte, 8))
	write("model/sub/data", make([]byte, 12))
	require.NoError(t, os.Symlink(outside, filepath.Join(root, "model/link")))
	for _, test := range []struct{ location, offset, err string }{
		{"sub/data", "4", ""},
		{"sub/data", "5", "truncated"},
		{"sub/data", "-1", "corrupted"},
		{"sub", "0", "not a regular file"},
		{"absent", "0", "must be copied along"},
		{"../outside", "0", "not in the model's folder"},
		{outside, "0", "not in the model's folder"},
		{"link", "0", "a link that leaves"},
	} {
		_, err := Open(write("model/m.onnx", withData(test.location, test.offset)))
		if test.err == "" {
			assert.NoError(t, err)
		} else {
			assert.ErrorContains(t, err, test.err, test.location)
		}
	}

	// Hugging Face's cache links both files into one other folder.
	require.NoError(t, os.Symlink(write("blobs/1", withData("data", "0")), filepath.Join(root, "model/cached.onnx")))
	require.NoError(t, os.Symlink(write("blobs/2", make([]byte, 8)), filepath.Join(root, "model/data")))
	_, err := Open(filepath.Join(root, "model/cached.onnx"))
	assert.NoError(t, err)
}

func readBytes(data []byte) (*Model, error) {
	file := bytes.NewReader(data)
	return read(filepath.Join("testdata", "fixed.onnx"), file, file, file.Size())
}

func TestAFunctionsConstantDoesNotHideAnInput(t *testing.T) {
	constant := nested(7, nested(2, []byte("x")), nested(4, []byte("Constant")), nested(5, nested(1, []byte("value_int")), number(3, 1)))
	model, err := readBytes(slices.Concat(nested(7, nested(11, nested(1, []byte("x")))), nested(25, constant)))
	require.NoError(t, err)
	assert.Len(t, model.Inputs, 1)
	assert.Contains(t, model.Tensors, "x")
}

func TestDamageIsNamed(t *testing.T) {
	whole, err := os.ReadFile("testdata/bert.onnx")
	require.NoError(t, err)
	deep := []byte{}
	for range 2 * maxDepth {
		deep = nested(1, nested(5, nested(6, deep)))
	}
	for want, data := range map[string][]byte{
		"truncated":           whole[:len(whole)/2],
		"no graph":            number(1, 9),
		"nested more than":    nested(7, deep),
		"shape is too large":  nested(7, nested(5, number(1, 1<<39), number(1, 1<<39))),
		"too few values":      nested(7, nested(5, number(1, 1<<30), number(2, 1))),
		"of shape [2] needs ": nested(7, nested(5, number(1, 2), number(2, 1), nested(9, make([]byte, 4)))),
	} {
		_, err := readBytes(data)
		assert.ErrorContains(t, err, want)
	}
}

func FuzzRead(f *testing.F) {
	for _, name := range []string{"everywhere.onnx", "fixed.onnx"} {
		data, err := os.ReadFile("testdata/" + name)
		require.NoError(f, err)
		f.Add(data)
	}
	f.Add(withData("fixed.onnx.data", "8"))
	f.Fuzz(func(t *testing.T, data []byte) {
		model, err := readBytes(data)
		if err != nil {
			return
		}
		for _, stored := range model.AsInPyTorch() {
			if values, err := stored.Reader(); err == nil {
				count, err := io.Copy(io.Discard, values)
				require.NoError(t, err)
				require.Equal(t, stored.Bytes(), count)
			}
		}
	})
}
