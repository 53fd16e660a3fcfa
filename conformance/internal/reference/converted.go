package reference

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"gonum.org/v1/gonum/floats"

	"github.com/torchparity/torchparity/conformance/internal/fault"
	"github.com/torchparity/torchparity/conformance/internal/judge"
	"github.com/torchparity/torchparity/conformance/internal/ledger"
	"github.com/torchparity/torchparity/conformance/internal/list"
	"github.com/torchparity/torchparity/conformance/internal/steps"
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

// keyParts gives, for a fault, what GGUF's keys for that setting have in their names in every architecture.
var keyParts = map[string]string{
	"rope-base": "rope.freq_base", "rope-scaling": "rope.scaling", "norm-eps-value": "epsilon",
	"sliding-window": "sliding_window", "soft-cap": "softcapping", "attention-scale": "attention.scale",
}

// fieldNames gives a config's usual name for the end of a key, where the two differ.
var fieldNames = map[string]string{
	"expert_used_count": "num_experts_per_tok", "expert_weights_scale": "routed_scaling_factor", "layer_norm_rms_epsilon": "rms_norm_eps",
}

// actsUnseen matches the keys that no tensor's shape bears out. An architecture may borrow any other for a size of its own.
var actsUnseen = regexp.MustCompile(`window|chunk|scale|cap|eps|clamp|clip|alpha|beta`)

// reportMetadata adds to each finding the keys that set its step. It also compares numbers with the config's
// directly, since no case may be long enough to show a wrong window, and rounding can hide one expert too many.
func (a *against) reportMetadata(metadata map[string]string) {
	const fitted, stored = 0.02, 1e-6 // how near a number comes by a fit, and in float32
	architecture := metadata["general.architecture"] + "."
	keys := list.Keep(slices.Sorted(maps.Keys(metadata)), func(key string) bool { return strings.HasPrefix(key, architecture) })
	var named []string
	for i, f := range a.account.Findings {
		part := keyParts[f.ID]
		if part == "" {
			continue
		}
		own := list.Keep(keys, func(key string) bool { return strings.Contains(key, part) })
		if f.Value != nil && slices.ContainsFunc(own, func(key string) bool { return isNear(metadata[key], *f.Value, fitted) }) {
			// A key counts in every layer, though rounding may hide it in some.
			f.Summary, f.Layer = strings.TrimSuffix(f.Summary, ", in "+f.Layer+" only"), ""
		}
		entries := strings.Join(list.Map(own, func(key string) string { return key + " = " + metadata[key] }), ", ")
		f.Summary += "; the file has " + cmp.Or(entries, "no "+architecture+part+" key")
		a.account.Findings[i], named = f, append(named, own...)
	}
	var config map[string]any
	a.Trouble = cmp.Or(a.Trouble, json.Unmarshal(a.planned[0].Config.Reference, &config))
	for _, key := range keys {
		field := strings.TrimPrefix(path.Ext(key), ".")
		if fieldNames[field] == "" && !actsUnseen.MatchString(field) {
			continue
		}
		field = cmp.Or(fieldNames[field], field)
		got, err := strconv.ParseFloat(metadata[key], 64)
		want, isNumber := config[field].(float64)
		if err == nil && isNumber && !isNear(metadata[key], want, stored) && !slices.Contains(named, key) {
			a.report(judge.Finding{
				ID: judge.MetadataDiffers, Kind: judge.KindBug, Stage: suite.Output, Size: judge.NoNumber, Value: &got,
				Summary:     fmt.Sprintf("the file has %s = %s, and the config has %s = %v", key, metadata[key], field, want),
				Explanation: "The runtime builds the model from the file's metadata.", Fix: "Convert the checkpoint again, or set that key.",
			})
		}
	}
}

func isNear(text string, want, share float64) bool {
	got, err := strconv.ParseFloat(text, 64)
	return err == nil && math.Abs(got-want) <= share*math.Abs(want)
}

// StoredTensor is a tensor of a Converted file. Each error is that of a block, as a share of the block's largest value.
type StoredTensor struct {
	Name   string `json:"name"`
	Format string `json:"format"`
	// Own is the error that the format usually has.
	Own float64 `json:"own"`
	// Expected is nil unless the checkpoint has a tensor of that name and size. If that one is far off, Nearest is the nearest of all.
	Expected *Likeness `json:"expected"`
	Nearest  *Likeness `json:"nearest"`
}

// Likeness compares a StoredTensor with one of the checkpoint's, in the Form that fits best.
type Likeness struct {
	Original string  `json:"original"`
	Form     string  `json:"form"`
	Usual    float64 `json:"usual"`
	Worst    float64 `json:"worst"`
	Row      int     `json:"row"` // that of the worst block
}

func (t StoredTensor) isLike(l *Likeness) bool {
	return l != nil && l.Usual <= tolerance.UsualBlockMargin*t.Own
}

func (t StoredTensor) module() string {
	return strings.TrimSuffix(t.Expected.Original, path.Ext(t.Expected.Original))
}

func (t StoredTensor) isHeld() bool {
	return t.isLike(t.Expected) && t.Expected.Worst <= tolerance.WorstBlockMargin*t.Own
}

var numbers = regexp.MustCompile(`\d+`)

// kind is the same for a tensor in every layer.
func (t StoredTensor) kind() string { return numbers.ReplaceAllString(t.Name, "") }

// isAccused reports whether a tensor that is not held is wrong. A converter may instead have rewritten all of its
// kind in a way that is not known here, and their steps are then right.
func (f *following) isAccused(t StoredTensor, heldKinds map[string]bool) bool {
	isWrongThere := func(step Followed) bool {
		return isFaulty(step) && (step.Stage == t.module() || t.isLike(t.Nearest) && step.Layer == steps.LayerOf(t.module()))
	}
	isRewritten := t.Expected.Worst > tolerance.UnrelatedBlock && (t.kind() != t.Name || !t.isLike(t.Expected))
	return !isRewritten || heldKinds[t.kind()] || f.has(isWrongThere)
}

// reportTensors names the tensors that are not the original's.
func (f *following) reportTensors(tensors []StoredTensor) {
	const mostNamed = 4
	heldKinds := map[string]bool{}
	for _, t := range list.Keep(tensors, StoredTensor.isHeld) {
		heldKinds[t.kind()] = true
	}
	var findings []judge.Finding
	var unheld []string
	for _, t := range list.Drop(tensors, StoredTensor.isHeld) {
		if t.Expected != nil && f.isAccused(t, heldKinds) {
			findings = append(findings, t.finding())
		} else {
			unheld = append(unheld, t.Name)
		}
	}
	// The tensor is the cause of what is unexplained in its layer.
	f.account.Findings = list.Drop(f.account.Findings, func(other judge.Finding) bool {
		return other.ID == judge.Unexplained && slices.ContainsFunc(findings, func(named judge.Finding) bool {
			return named.Stage == other.Stage || named.Layer != "" && named.Layer == steps.LayerOf(other.Stage)
		})
	})
	if len(findings) > mostNamed {
		findings[mostNamed-1].Summary += fmt.Sprintf("; %d more tensors differ", len(findings)-mostNamed)
	}
	f.account.Findings = slices.Concat(findings[:min(len(findings), mostNamed)], f.account.Findings)
	f.account.Unproved = append(f.account.Unproved, fault.WeightDiffers.ID)
	if unheld != nil {
		f.account.Untried = append(f.account.Untried, fmt.Sprintf("the values of %s, such as %s (the checkpoint's safetensors have nothing like it)", judge.Plural(len(unheld), "tensor"), unheld[0]))
	}
	if held := len(tensors) - len(unheld); held > 0 && findings == nil {
		f.note(fmt.Sprintf("Each of %s is the checkpoint's, within its format's error.", judge.Plural(held, "tensor")))
	}
}

func (t StoredTensor) finding() judge.Finding {
	f := judge.FindingOf(fault.WeightDiffers)
	f.Stage, f.Layer, f.Source.Node = t.module(), steps.LayerOf(t.module()), t.Name
	f.Explanation = fmt.Sprintf("Rounding to %s moves a block of weights by about %s of its largest.", t.Format, percent(t.Own))
	f.Fix = "Convert the checkpoint again, and check that it is the one that the file was made from."
	switch {
	case t.isLike(t.Expected):
		f.Summary = fmt.Sprintf("%s is damaged: a block in row %d is further off than its format explains", t.Name, t.Expected.Row)
	case t.isLike(t.Nearest):
		f.Summary = fmt.Sprintf("%s holds %s, and not %s", t.Name, t.Nearest.Original, t.Expected.Original)
	default:
		f.Summary = fmt.Sprintf("%s is not %s: its blocks are off by %s", t.Name, t.Expected.Original, percent(t.Expected.Usual))
	}
	return f
}

// placePairing names the queries' tensor where RoPE pairs the wrong features, since a converter decides that by the order of its rows.
func (a *against) placePairing(tensors []StoredTensor) {
	queries := list.First(tensors, func(t StoredTensor) bool {
		return t.isLike(t.Expected) && strings.Contains(t.Name, ".attn_q") && !strings.Contains(t.Name, "norm")
	})
	for i, f := range a.account.Findings {
		if f.ID == "rope-pairing" && queries.Name != "" {
			f.Summary += fmt.Sprintf("; %s holds %s %s", queries.Name, queries.Expected.Original, queries.Expected.Form)
			f.Fix = "Permute the rows of attn_q and attn_k as the runtime's RoPE expects for this architecture."
			a.account.Findings[i], a.account.Unproved = f, append(a.account.Unproved, f.ID)
		}
	}
}
