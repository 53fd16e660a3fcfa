//go:build unix

package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/tools/internal/drift"
	"github.com/torchparity/torchparity/tools/internal/subprocess"
	"github.com/torchparity/torchparity/tools/testenv"
)

func TestBisectReadsCaseFoldersAndPrintsJSON(t *testing.T) {
	dir := t.TempDir()
	t.Setenv("TORCHPARITY_CACHE", dir)
	cases, err := drift.BuiltinCases(nil, "fusable-pre-nomask-float32")
	require.NoError(t, err)
	require.NoError(t, subprocess.WriteCase(filepath.Join(dir, "cases", "mine"), cases[0]))

	const patch = "import torch\ntorch.__version__ = type(torch.__version__)('9.1.0')\ntorch.nn.LayerNorm.forward = lambda self, x: 1 / 0\n"
	require.NoError(t, os.WriteFile(filepath.Join(dir, "sitecustomize.py"), []byte(patch), 0o644))
	wrapper := fmt.Sprintf("#!/bin/sh\nPYTHONPATH='%s' exec '%s' \"$@\"\n", dir, testenv.Python(t))
	require.NoError(t, os.WriteFile(filepath.Join(dir, "python"), []byte(wrapper), 0o755))

	var stdout, stderr bytes.Buffer
	status := execute(t.Context(), []string{
		"bisect", "--json", "--cases", filepath.Join(dir, "cases"), "--python", testenv.Python(t), "--python", filepath.Join(dir, "python"),
	}, &stdout, &stderr)
	require.Equal(t, exitDiffers, status, stderr.String())
	var printed map[string]any
	require.NoError(t, json.Unmarshal(stdout.Bytes(), &printed))
	want := map[string]any{"first_bad": "9.1.0", "kind": "behaviour", "stage": "norm1"}
	assert.Subset(t, printed, want)
	assert.Regexp(t, `^\d+\.\d+\.\d+`, printed["last_good"])
	require.Len(t, printed["boundaries"], 1)
	assert.Subset(t, printed["boundaries"].([]any)[0], want)
}

func TestBisectAndEnvRefuseBadArgumentsBeforeInstalling(t *testing.T) {
	cache := t.TempDir()
	t.Setenv("TORCHPARITY_CACHE", cache)
	for want, args := range map[string][]string{
		"name the versions":       {"bisect"},
		"not a PyTorch release":   {"bisect", "--good", "2.0.0; true", "--bad", "2.1.0"},
		"at least two versions":   {"bisect", "--good", "2.0.0", "--bad", "2.0.0"},
		"plain, fused or both":    {"bisect", "--versions", "2.0.0,2.1.0", "--path", "fast"},
		"no case or group":        {"bisect", "--versions", "2.0.0,2.1.0", "--case", "nothing"},
		"holds no case":           {"bisect", "--versions", "2.0.0,2.1.0", "--cases", t.TempDir()},
		"missing.py":              {"bisect", "--versions", "2.0.0,2.1.0", "--script", "missing.py"},
		"no Python interpreter":   {"bisect", "--python", "/missing/a", "--python", "/missing/b"},
		"unknown installer":       {"env", "install", "--installer", "apt"},
		"no cached environment":   {"env", "clear", "2.4.1"},
		`"--upgrade" is not a pa`: {"env", "install", "--with=--upgrade"},
	} {
		var stdout, stderr bytes.Buffer
		assert.Equal(t, exitCouldNotRun, execute(t.Context(), args, &stdout, &stderr), args)
		assert.Contains(t, stderr.String(), want)
	}
	assert.NoDirExists(t, filepath.Join(cache, "environments"))
}

func TestBisectRunsAModuleWithItsSubmodulesAsStages(t *testing.T) {
	python, dir := testenv.Python(t), t.TempDir()
	class, newer := filepath.Join(dir, "block.py"), filepath.Join(dir, "newer")
	require.NoError(t, os.WriteFile(class, []byte(`import os
from torch import nn
class Block(nn.Module):
    def __init__(self, d_model):
        super().__init__()
        self.up, self.bend = nn.Linear(d_model, d_model), nn.GELU(os.environ.get("FORM", "none"))
    def forward(self, x):
        return x + self.bend(self.up(x))
`), 0o600))
	require.NoError(t, os.WriteFile(newer, []byte("#!/bin/sh\nFORM=tanh exec "+python+` "$@"`), 0o700))
	e := commandLine(t, "bisect", "--json", "--python", python, "--python", newer, "--against", class+":Block", "--case", "plain")
	require.Equal(t, exitDiffers, e.status, e.stdout)
	assert.Equal(t, "bend", e.object(t)["stage"])
}
