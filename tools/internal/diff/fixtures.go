package diff

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"path"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/conformance"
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
}

// folderComparison gathers the outcome.
type folderComparison struct {
	a, b   *folder
	meter  *meter
	report *conformance.Report
	diffs  []conformance.TensorDiff
	// Cases share weights, which are compared and listed once. This holds the message about each set, or "".
	weightSets map[[3]string]string
}

// Fixtures compares two fixture folders case by case. A result may move by as much as A's threshold, and is then
// reported as rounding. More than that, or any change to the cases, their settings, weights or inputs, fails.
// A case is skipped if the folders come from different environments, and those drew different dropout masks for it.
//
// only chooses the cases, on both sides; it must keep no state, as a shard does. progress is told of the bytes read from a.
func Fixtures(ctx context.Context, a, b fs.FS, only suite.Filter, progress func(bytes int64)) (*conformance.Report, error) {
	c := folderComparison{meter: newMeter(progress), report: &conformance.Report{}, weightSets: map[[3]string]string{}}
	var err error
	if c.a, err = loadFolder("A", a, only); err != nil {
		return nil, err
	}
	defer c.a.Close()
	if c.b, err = loadFolder("B", b, only); err != nil {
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
	if err := c.compareOtherFiles(ctx, only); err != nil {
		return nil, err
	}
	c.describeFolders()
	c.report.Tally()
	summarise(c.report, c.diffs, "case")
	return c.report, nil
}

func loadFolder(label string, fsys fs.FS, only suite.Filter) (*folder, error) {
	loaded, err := suite.Load(fsys, only)
	if err != nil && !errors.Is(err, suite.ErrChanged) {
		return nil, fmt.Errorf("in %s, %w", label, err)
	}
	f := &folder{Suite: loaded, label: label, fsys: fsys, changed: err, cases: map[string]*suite.Case{}}
	for _, c := range f.Cases {
		f.cases[c.ID()] = c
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
	err := c.compareGiven(ctx, &result, a, b)
	if err == nil && result.Message == "" {
		err = c.compareResults(ctx, &result, a, b)
	} else {
		result.Message += ", so its results were not compared"
	}
	c.report.Cases = append(c.report.Cases, result)
	return err
}

// compareGiven sets the result's message if PyTorch was not given the same case twice.
func (c *folderComparison) compareGiven(ctx context.Context, result *conformance.CaseResult, a, b *suite.Case) error {
	if settings, err := changedSettings(a.Config, b.Config); settings != "" || err != nil {
		result.Message = "the settings differ (" + settings + ")"
		return err
	}
	set := [3]string{a.WeightsPrefix, b.WeightsPrefix, a.Config.DType}
	if _, compared := c.weightSets[set]; !compared {
		weights, err := c.failures(ctx, a.Weights, b.Weights)
		if err != nil {
			return err
		}
		c.weightSets[set] = c.listFailures(a.ID(), "weight", weights)
	}
	inputs, err := c.failures(ctx, a.Inputs, b.Inputs)
	redrawn := len(inputs) > 0 && c.a.Manifest.Environment != c.b.Manifest.Environment &&
		!slices.ContainsFunc(inputs, func(d conformance.TensorDiff) bool {
			return !strings.HasPrefix(d.Name, "keep.") || d.A == nil || d.B == nil || !d.A.Shape.Equal(d.B.Shape)
		})
	if redrawn && c.weightSets[set] == "" {
		result.Status, result.Message = conformance.Skipped, "the two environments drew different dropout masks"
	} else {
		result.Message = cmp.Or(c.weightSets[set], c.listFailures(a.ID(), "input", inputs))
	}
	return err
}

// failures returns the tensors that differ at all.
func (c *folderComparison) failures(ctx context.Context, a, b tensorfile.Tensors) (failed []conformance.TensorDiff, err error) {
	for _, name := range namesIn(a, b) {
		d, err := c.meter.compare(ctx, name, a[name], b[name])
		if err != nil {
			return nil, err
		}
		if d.Status != conformance.Passed {
			failed = append(failed, d)
		}
	}
	return failed, nil
}

// listFailures adds a case's weights or inputs to the report, and returns a message about the first, or "".
func (c *folderComparison) listFailures(id, role string, failed []conformance.TensorDiff) (message string) {
	for _, d := range failed {
		message = cmp.Or(message, role+" "+d.Name+" differs")
		d.Name = id + ": " + role + " " + d.Name
		c.diffs = append(c.diffs, d)
	}
	return message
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

// changedSettings lists the keys of config.json at which two cases differ, or returns "".
func changedSettings(a, b suite.Config) (string, error) {
	inA, errA := settingsOf(a)
	inB, errB := settingsOf(b)
	var changes []string
	for _, key := range namesIn(inA, inB) {
		if was, is := cmp.Or(string(inA[key]), "unset"), cmp.Or(string(inB[key]), "unset"); was != is {
			changes = append(changes, fmt.Sprintf("%s %s against %s", key, was, is))
		}
	}
	return strings.Join(changes, ", "), cmp.Or(errA, errB)
}

func settingsOf(config suite.Config) (settings map[string]json.RawMessage, err error) {
	text, err := json.Marshal(config)
	if err == nil {
		err = json.Unmarshal(text, &settings)
	}
	return settings, err
}

// compareResults covers every tensor that either side recorded, in the order computed.
func (c *folderComparison) compareResults(ctx context.Context, result *conformance.CaseResult, a, b *suite.Case) error {
	inA, inB := resultTensors(a), resultTensors(b)
	onlyInB := slices.DeleteFunc(slices.Clone(b.Expected), func(e suite.Expected) bool { return inA[e.Name] != nil })
	return c.judge(ctx, result, a.ID(), slices.Concat(a.Expected, onlyInB), inA, inB)
}

// judge lets each of the tensors in order move by as much as its own error explains.
func (c *folderComparison) judge(
	ctx context.Context, result *conformance.CaseResult, label string, order []suite.Expected, a, b tensorfile.Tensors,
) error {
	result.Status = conformance.Passed
	for _, e := range order {
		name, threshold := e.Name, conformance.Threshold(e.OwnError)
		d, err := c.meter.compare(ctx, label+": "+name, a[name], b[name])
		if err != nil {
			return err
		}
		if d.Kind == conformance.OtherValues && float64(maxDiff(d)) <= threshold {
			d.Status, d.Kind = conformance.Passed, conformance.Rounding
		}
		if d.Kind != conformance.Identical {
			c.diffs = append(c.diffs, d)
		}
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
