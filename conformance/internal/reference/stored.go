package reference

import (
	"fmt"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/conformance/internal/fault"
	"github.com/torchparity/torchparity/conformance/internal/judge"
	"github.com/torchparity/torchparity/conformance/internal/list"
	"github.com/torchparity/torchparity/conformance/internal/steps"
	"github.com/torchparity/torchparity/conformance/internal/tolerance"
)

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
