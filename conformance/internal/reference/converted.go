package reference

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"

	"gonum.org/v1/gonum/floats"

	"github.com/torchparity/torchparity/conformance/internal/judge"
	"github.com/torchparity/torchparity/conformance/internal/ledger"
	"github.com/torchparity/torchparity/conformance/internal/list"
	"github.com/torchparity/torchparity/conformance/internal/tolerance"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/tensor"
)

// Converted is a language model's checkpoint in another runtime's format, as a GGUF file is. Each answer holds the
// steps of a second, watched run, and the logits of that run as "watched output".
type Converted interface {
	judge.Implementation
	StatesPrecision()
	Contents(ctx context.Context) (Contents, error)
}

const watchedOutput = "watched output"

// Contents is what a Converted file holds.
type Contents struct {
	// Runtime says which build runs it.
	Runtime  string
	Metadata map[string]string
	Tensors  []StoredTensor
}

// explainConverted judges every case by its steps, and every tensor and number of the file by the original's.
func (a *against) explainConverted(ctx context.Context, file Converted) error {
	a.Progress("comparing the tensors")
	contents, err := file.Contents(ctx)
	if err != nil {
		return err
	}
	a.note("The file was run by " + contents.Runtime + ", with its default settings.")
	a.account.Untried = append(a.account.Untried, "the tokenizer and the chat template (both sides were given the same token ids)")
	answered := a.chosen(func(t *trial) bool { return t.Ending == judge.Judged })
	if len(answered) == 0 {
		return nil
	} else if a.Against.Explainer == nil {
		return errors.New("a converted file is judged by its steps, which needs a reference that can be run")
	}
	a.account.Predictions = predictionsOf(answered)
	f, err := a.follow(ctx, list.Map(answered, watched))
	if err != nil {
		return err
	}
	f.holdTo(contents.Tensors)
	if !f.has(func(step Followed) bool { return step.Layer != "" }) {
		a.Trouble = errTooCoarse
	}
	f.acceptRounding(list.Drop(answered, isRight))
	if _, rest, _ := strings.Cut(a.account.Precision, ", "); rest != "" {
		a.account.Precision = "weights in " + formatsOf(contents.Tensors) + ", " + rest
	}
	a.reportUnwatched(answered)
	a.reportMetadata(contents.Metadata)
	f.reportTensors(contents.Tensors)
	a.placePairing(contents.Tensors)
	return nil
}

// formatsOf lists the formats of a file's tensors, the coarsest first.
func formatsOf(tensors []StoredTensor) string {
	tensors = slices.SortedFunc(slices.Values(tensors), func(a, b StoredTensor) int { return cmp.Or(cmp.Compare(b.Own, a.Own), cmp.Compare(a.Format, b.Format)) })
	return strings.Join(slices.Compact(list.Map(tensors, func(t StoredTensor) string { return t.Format })), "/")
}

func watched(t *trial) Shown {
	tensors := maps.Clone(t.Answer.Tensors)
	tensors[suite.Output] = tensors[watchedOutput]
	delete(tensors, watchedOutput)
	return shownOf(t.Case, tensors)
}

// holdTo allows each step only the rounding that the file states: its formats' in products, and half precision's in the rest.
func (f *following) holdTo(tensors []StoredTensor) {
	worst := 0.0
	for _, t := range tensors {
		worst = max(worst, t.Own)
	}
	ofProducts, coarser := tolerance.FormatPrecision(worst)
	for _, steps := range f.steps {
		for i, step := range steps {
			coarsest := tolerance.BFloat16
			if step.Own[tolerance.FourBits] *= coarser; step.Part == "products" {
				coarsest = ofProducts
			}
			// Unlike other ports, a file may well quantise a few layers only.
			if steps[i].Precision = tolerance.StepPrecision(step.Left, step.Own); level(steps[i]) > slices.Index(tolerance.StepPrecisions, coarsest) {
				steps[i].Precision = tolerance.Wrong
			}
		}
	}
}

// reportUnwatched fails a file whose steps say nothing of the run that users get, since that one is further off.
func (a *against) reportUnwatched(trials []*trial) {
	for _, t := range trials {
		seen := &trial{Entry: &ledger.Entry{Case: t.Case, Answer: judge.Answer{Tensors: map[string]tensor.Tensor[float64]{suite.Output: t.Answer.Tensors[watchedOutput]}}}}
		if t.relativeError() > noisier*seen.relativeError() {
			f := judge.Unknown()
			f.ID, f.Stage, f.Case = judge.RuntimeOptimiser, suite.Output, t.ID()
			f.Summary = fmt.Sprintf("the output is off by %s, and by only %s when every step is watched", percent(t.relativeError()), percent(seen.relativeError()))
			f.Explanation, f.Fix = "The runtime fuses steps that nobody watches.", "Report it to the runtime's makers."
			a.report(f)
			return
		}
	}
}

// predictionsOf compares the two sides' distributions of the next token, at every position of some trials.
func predictionsOf(trials []*trial) *ledger.Predictions {
	var divergence, same, tokens float64
	for _, t := range trials {
		want, got := t.Expected[0].Value, t.Answer.Tensors[suite.Output].Data
		width := want.Shape[len(want.Shape)-1]
		for start := 0; start < len(got); start += width {
			ours, theirs := want.Data[start:][:width], got[start:][:width]
			ourSum, theirSum := floats.LogSumExp(ours), floats.LogSumExp(theirs)
			for i, logit := range ours {
				divergence += math.Exp(logit-ourSum) * (logit - ourSum - theirs[i] + theirSum)
			}
			if tokens++; floats.MaxIdx(ours) == floats.MaxIdx(theirs) {
				same++
			}
		}
	}
	return &ledger.Predictions{Tokens: int(tokens), KLDivergence: judge.Number(divergence / tokens), SameTopToken: same / tokens}
}
