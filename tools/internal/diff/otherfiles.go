package diff

import (
	"cmp"
	"context"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/tensorfile"
)

const checkpointGroup = "transformers"

// compareOtherFiles covers what a manifest lists in subfolders, outside any case: small checkpoints with their results.
// The filter sees checkpoints/FAMILY as the case that dump records it with, so that one pattern serves both commands.
func (c *folderComparison) compareOtherFiles(ctx context.Context, only suite.Filter) error {
	inA, inB := c.a.Manifest.Files, c.b.Manifest.Files
	for _, name := range namesIn(inA, inB) {
		result := failedCase(name, "files", "")
		switch folder := path.Dir(name); {
		case folder == "." || !only(&suite.Case{Name: checkpointGroup + "-" + path.Base(folder), Group: checkpointGroup}):
			continue
		case inB[name] == "":
			result.Message = string(conformance.OnlyInA)
		case inA[name] == "":
			result.Message = string(conformance.OnlyInB)
		case path.Ext(name) == ".safetensors":
			if err := c.compareFile(ctx, &result); err != nil {
				return err
			}
		default:
			if inA[name] != inB[name] { // a config.json names the release of the library that wrote it
				c.report.Notes = append(c.report.Notes, name+" has changed. It holds no tensors, so that decides nothing.")
			}
			continue
		}
		c.report.Cases = append(c.report.Cases, result)
	}
	return nil
}

func (c *folderComparison) compareFile(ctx context.Context, result *conformance.CaseResult) error {
	a, err := tensorfile.OpenFS(c.a.fsys, result.Name)
	if err != nil {
		return fmt.Errorf("in A, %w", err)
	}
	defer a.Close()
	b, err := tensorfile.OpenFS(c.b.fsys, result.Name)
	if err != nil {
		return fmt.Errorf("in B, %w", err)
	}
	defer b.Close()
	var order []suite.Expected
	for _, name := range namesIn(a.Tensors, b.Tensors) {
		ownError, err := ownErrorOf(a.Tensors, name)
		if err != nil {
			return fmt.Errorf("in A, %s: %w", result.Name, err)
		}
		order = append(order, suite.Expected{Name: name, OwnError: ownError})
	}
	return c.judge(ctx, result, result.Name, order, a.Tensors, b.Tensors)
}

// ownErrorOf measures the rounding in a result that is stored as NAME.float32 and NAME.float64. Any other tensor has none.
func ownErrorOf(tensors tensorfile.Tensors, name string) (float64, error) {
	dtype := strings.TrimPrefix(path.Ext(name), ".")
	stem := strings.TrimSuffix(name, dtype)
	single, double := tensors[stem+suite.Float32], tensors[stem+suite.Float64]
	if !slices.Contains(conformance.DTypes(), dtype) || single == nil || double == nil || !single.Shape.Equal(double.Shape) {
		return 0, nil
	}
	rounded, errSingle := tensorfile.Values[float64](single)
	exact, errDouble := tensorfile.Values[float64](double)
	if err := cmp.Or(errSingle, errDouble); err != nil {
		return 0, err
	}
	return conformance.OwnError(dtype, exact.Data, conformance.Gap(rounded.Data, exact.Data)), nil
}
