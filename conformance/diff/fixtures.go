package diff

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/internal/tolerance"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/tensorfile"
)

var noNumber = conformance.Number(math.NaN())

// folder is one side of a comparison of fixtures.
type folder struct {
	*suite.Suite
	label   string
	fsys    fs.FS
	changed error // how its files differ from its own manifest
	cases   map[string]*suite.Case
	weights map[string]string // each case's prefix in the weights file
}

// folderComparison gathers the outcome.
type folderComparison struct {
	a, b   *folder
	meter  *meter
	report *conformance.Report
	diffs  []conformance.TensorDiff
	// Cases share weights, which are compared and listed once. This holds the first that differs, or "".
	weightSets map[[3]string]string
}

// Fixtures compares two fixture folders case by case. A result may move by as much as A's threshold, and is then
// reported as rounding. More than that, or any change to the cases, their settings, weights or inputs, fails.
// progress, which may be nil, is told of the bytes read from a.
func Fixtures(ctx context.Context, a, b fs.FS, progress func(bytes int64)) (*conformance.Report, error) {
	c := folderComparison{
		meter: newMeter(progress), report: &conformance.Report{Diff: &conformance.Diff{}}, weightSets: map[[3]string]string{},
	}
	var err error
	if c.a, err = loadFolder("A", a); err != nil {
		return nil, err
	}
	defer c.a.Close()
	if c.b, err = loadFolder("B", b); err != nil {
		return nil, err
	}
	defer c.b.Close()

	for _, inA := range c.a.Cases {
		if err := c.compareCase(ctx, inA, c.b.cases[inA.ID()]); err != nil {
			return nil, fmt.Errorf("case %s: %w", inA.ID(), err)
		}
	}
	for _, inB := range c.b.Cases {
		if c.a.cases[inB.ID()] == nil {
			c.report.Cases = append(c.report.Cases, oneSided(inB, c.b, c.a))
		}
	}
	if err := c.compareOtherFiles(ctx); err != nil {
		return nil, err
	}
	c.describeFolders()
	conclude(c.report, c.diffs, "case")
	return c.report, nil
}

func loadFolder(label string, fsys fs.FS) (*folder, error) {
	loaded, err := suite.Load(fsys)
	if err != nil && !errors.Is(err, suite.ErrChanged) {
		return nil, fmt.Errorf("in %s, %w", label, err)
	}
	f := &folder{Suite: loaded, label: label, fsys: fsys, changed: err, cases: map[string]*suite.Case{}, weights: map[string]string{}}
	for _, c := range f.Cases {
		f.cases[c.ID()] = c
	}
	for _, entry := range f.Manifest.Cases {
		f.weights[entry.Name] = entry.Weights
	}
	return f, nil
}

func failedCase(name, group, dtype string) conformance.CaseResult {
	return conformance.CaseResult{Name: name, Group: group, DType: dtype, Status: conformance.Failed, MaxDiff: noNumber, Threshold: noNumber}
}

func oneSided(c *suite.Case, has, lacks *folder) conformance.CaseResult {
	result := failedCase(c.Name, c.Group, c.Config.DType)
	result.Message = "only in " + has.label
	for _, skipped := range lacks.Manifest.Skipped {
		if skipped.Name == c.Name {
			result.Message += fmt.Sprintf("; %s could not record it: %s", lacks.label, skipped.Reason)
		}
	}
	return result
}

func (c *folderComparison) compareCase(ctx context.Context, a, b *suite.Case) error {
	if b == nil {
		c.report.Cases = append(c.report.Cases, oneSided(a, c.a, c.b))
		return nil
	}
	result := failedCase(a.Name, a.Group, a.Config.DType)
	given, err := c.compareGiven(ctx, a, b)
	if err != nil {
		return err
	}
	if given != "" {
		result.Message = given + ", so its results were not compared"
	} else if err := c.compareResults(ctx, &result, a, b); err != nil {
		return err
	}
	c.report.Cases = append(c.report.Cases, result)
	return nil
}

// compareGiven says how what PyTorch was given for a case differs, or returns "".
func (c *folderComparison) compareGiven(ctx context.Context, a, b *suite.Case) (string, error) {
	if settings, err := changedSettings(a.Config, b.Config); settings != "" || err != nil {
		return "the settings differ (" + settings + ")", err
	}
	set := [3]string{c.a.weights[a.Name], c.b.weights[b.Name], a.Config.DType}
	weight, compared := c.weightSets[set]
	if !compared {
		var err error
		if weight, err = c.compareExactly(ctx, a.ID()+": weight ", a.Weights, b.Weights); err != nil {
			return "", err
		}
		c.weightSets[set] = weight
	}
	input, err := c.compareExactly(ctx, a.ID()+": input ", a.Inputs, b.Inputs)
	switch {
	case weight != "":
		return "weight " + weight + " differs", err
	case input != "":
		return "input " + input + " differs", err
	}
	return "", err
}

// compareExactly lists the tensors that differ at all, and returns the name of the first.
func (c *folderComparison) compareExactly(ctx context.Context, label string, a, b tensorfile.Tensors) (first string, err error) {
	for _, name := range namesIn(a, b) {
		d, err := c.meter.compare(ctx, label+name, a[name], b[name])
		if err != nil {
			return "", err
		}
		if c.keep(d); d.Status != conformance.Passed {
			first = cmp.Or(first, name)
		}
	}
	return first, nil
}

func (c *folderComparison) keep(d conformance.TensorDiff) {
	if d.Kind != conformance.Identical {
		c.diffs = append(c.diffs, d)
	}
}

// allowance is how far a tensor may move by rounding.
type allowance struct {
	name      string
	threshold float64
}

// compareResults covers every tensor that either side recorded, in the order computed.
func (c *folderComparison) compareResults(ctx context.Context, result *conformance.CaseResult, a, b *suite.Case) error {
	inA, inB := resultTensors(a), resultTensors(b)
	onlyInB := slices.DeleteFunc(slices.Clone(b.Expected), func(e suite.Expected) bool { return inA[e.Name] != nil })
	var order []allowance
	for _, e := range slices.Concat(a.Expected, onlyInB) {
		order = append(order, allowance{e.Name, tolerance.Threshold(e.OwnError)})
	}
	return c.judge(ctx, result, a.ID(), order, inA, inB)
}

func (c *folderComparison) judge(
	ctx context.Context, result *conformance.CaseResult, label string, order []allowance, a, b tensorfile.Tensors,
) error {
	result.Status = conformance.Passed
	for _, allowed := range order {
		name, threshold := allowed.name, allowed.threshold
		d, err := c.meter.compare(ctx, label+": "+name, a[name], b[name])
		if err != nil {
			return err
		}
		if d.Kind == conformance.OtherValues && float64(maxDiff(d)) <= threshold {
			d.Status, d.Kind = conformance.Passed, conformance.Rounding
		}
		c.keep(d)
		stage := conformance.StageResult{
			Name: name, Status: d.Status, MaxDiff: maxDiff(d), Threshold: conformance.Number(threshold), Message: explain(d),
		}
		result.Stages = append(result.Stages, stage)
		if result.Status == conformance.Failed {
			continue
		}
		// A case's figures are those of its first failure, or else of the result that came closest to one.
		closer := result.MaxDiff == 0 || !(stage.MaxDiff*result.Threshold <= result.MaxDiff*stage.Threshold)
		if d.Status != conformance.Passed || closer {
			result.MaxDiff, result.Threshold = stage.MaxDiff, stage.Threshold
		}
		if d.Status != conformance.Passed {
			if err := fail(result, stage, d, a[name], b[name]); err != nil {
				return err
			}
		}
	}
	return nil
}

func fail(result *conformance.CaseResult, stage conformance.StageResult, d conformance.TensorDiff, a, b *tensorfile.Tensor) (err error) {
	result.Status = conformance.Failed
	if stage.Message != "" {
		result.Message = stage.Name + ": " + stage.Message
	}
	if d.Index != nil {
		result.Divergence = divergenceOf(d, stage.Name, float64(stage.Threshold))
	}
	if d.Index != nil && d.Kind == conformance.OtherValues && a.Shape.Len() <= maxMappedElements {
		result.Divergence.Map, err = errorMap(a, b)
	}
	return err
}

// resultTensors gives results back the dtype that they were computed in, which decides what an ulp is.
func resultTensors(c *suite.Case) tensorfile.Tensors {
	tensors := tensorfile.Tensors{}
	for _, e := range c.Expected {
		tensors[e.Name] = tensorfile.From(e.Value).As(tensorfile.DType(c.Config.DType))
	}
	return tensors
}

// describeFolders notes what made each folder, and fails one whose files are not those of its manifest.
func (c *folderComparison) describeFolders() {
	for _, f := range []*folder{c.a, c.b} {
		note := fmt.Sprintf("%s was recorded by %s, with seed %s.", f.label, f.Manifest.Environment, f.Manifest.Seed)
		c.report.Notes = append(c.report.Notes, note)
		if f.changed != nil {
			result := failedCase(suite.ManifestName, "files", "")
			result.Message = "in " + f.label + ", " + strings.ReplaceAll(f.changed.Error(), "\n", "; ")
			c.report.Cases = append(c.report.Cases, result)
		}
	}
	if c.a.Manifest.Seed != c.b.Manifest.Seed {
		c.report.Notes = append(c.report.Notes, "The seeds differ, and so do the weights and inputs: record both folders with one --seed.")
	}
}
