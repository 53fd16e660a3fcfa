package drift

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/goblock/tensorfile"
	"github.com/torchparity/torchparity/tools/internal/scratch"
	"github.com/torchparity/torchparity/tools/internal/subprocess"
)

// script is the workload of a Python file that saves tensors. It is a single case.
type script struct {
	file    string
	timeout time.Duration
}

func checkScript(file string) error {
	info, err := os.Stat(file)
	if err == nil && info.IsDir() {
		return fmt.Errorf("the script %s is a folder", file)
	}
	return err
}

func (s script) run(ctx context.Context, side *side, _ []int, why purpose) ([]*outcome, error) {
	result, _, err := s.once(ctx, side)
	if err != nil {
		return nil, err
	}
	// Nothing is known of what the script computes, so its rounding error is measured: it runs again with
	// each sum and each elementary function off by an ulp.
	if result.raised == "" && why == measuring {
		jittered, _, err := s.once(ctx, side, "--jitter")
		if err != nil {
			return nil, err
		}
		for i, v := range result.results {
			if other, found := find(jittered.results, v.name); found && v.ulp > 0 && v.Shape.Equal(other.Shape) {
				limit := jitterLimit * conformance.OwnError(string(tensorfile.Float32), v.Data, 0)
				result.results[i].ownError = max(v.ulp, min(conformance.Gap(v.Data, other.Data), limit))
			}
		}
	}
	return []*outcome{result}, nil
}

// jitterLimit bounds a measured error, in float32 ulps. Past it the jitter has flipped a comparison
// somewhere, and a threshold from that would let anything pass.
const jitterLimit = 256

// once runs the script with run_script.py's flags, and also returns the last line that it printed.
func (s script) once(ctx context.Context, side *side, flags ...string) (result *outcome, printed string, err error) {
	dir, remove, err := scratch.New()
	if err != nil {
		return nil, "", err
	}
	defer remove()
	failure, err := side.launch(ctx, "run_script.py", func(args []string) (err error) {
		args = slices.Concat(args, flags, []string{"--", s.file, dir})
		printed, err = subprocess.Process{Args: args, Timeout: s.timeout}.Run(ctx)
		return err
	})
	if err != nil {
		return nil, "", err
	}
	if raised, err := os.ReadFile(filepath.Join(dir, "error.txt")); err == nil {
		result = raisedOutcome(string(raised))
		return result, result.raised, nil
	}
	if process, failed := errors.AsType[*subprocess.Failure](failure); failed {
		return &outcome{raised: process.Reason.Error(), raisedAt: "script"}, process.Reason.Error(), nil
	}
	result, err = readSaved(dir)
	return result, printed[strings.LastIndex(printed, "\n")+1:], err
}

// readSaved reads what the script saved, in the order that it gave the names.
func readSaved(dir string) (*outcome, error) {
	// NumPy adds an extension to the path that it is given.
	entries, err := os.ReadDir(filepath.Join(dir, "saved"))
	if err != nil {
		return nil, err
	}
	if len(entries) != 1 {
		return nil, errors.New("the script must save its tensors to the path in sys.argv[1], as in torch.save({\"logits\": logits}, sys.argv[1])")
	}
	file, err := tensorfile.Open(filepath.Join(dir, "saved", entries[0].Name()))
	if err != nil {
		return nil, fmt.Errorf("reading what the script saved: %w", err)
	}
	defer file.Close()
	var order []string
	if text, err := os.ReadFile(filepath.Join(dir, "order.json")); err == nil {
		if err := json.Unmarshal(text, &order); err != nil {
			return nil, err
		}
	}

	result := &outcome{}
	for _, name := range append(order, file.Tensors.Names()...) {
		stored := file.Tensors[name]
		if stored == nil {
			continue
		}
		delete(file.Tensors, name) // so that it is read once
		values, err := tensorfile.Values[float64](stored)
		if err != nil {
			return nil, fmt.Errorf("reading %s from what the script saved: %w", name, err)
		}
		ulp := ulpOf(stored.DType, values.Data)
		result.results = append(result.results, value{name: name, Tensor: values, ownError: ulp, ulp: ulp})
	}
	if len(result.results) == 0 {
		return nil, errors.New("the script saved no tensor")
	}
	return result, nil
}

// ulpOf is the spacing of a dtype at the largest of the values. It is 0 for integers, which must be equal.
func ulpOf(dtype tensorfile.DType, values []float64) float64 {
	bits, _ := dtype.Precision()
	if bits == 0 {
		return 0
	}
	return math.Ldexp(conformance.OwnError(string(tensorfile.Float32), values, 0), 24-bits)
}
