package catalogue

import (
	"fmt"
	"slices"

	"github.com/torchparity/torchparity/conformance/internal/fault"
	"github.com/torchparity/torchparity/conformance/internal/judge"
	"github.com/torchparity/torchparity/conformance/internal/ledger"
)

// describeClass adds what a class was compared with, and what only its parameters and its own measures show.
func (r *review) describeClass(account *ledger.Account) {
	c := r.moduleConfig()
	untied := c.TieWeights && r.Module.Parameters == c.Parameters()+c.VocabSize*c.DModel
	if untied && !slices.ContainsFunc(account.Findings, func(f judge.Finding) bool { return f.ID == fault.Untied.ID }) {
		f := judge.FindingOf(fault.Untied)
		f.Stage, f.Summary = "head", fmt.Sprintf("the head has %d parameters of its own", c.VocabSize*c.DModel)
		account.Findings = append(account.Findings, f)
	}
	c.Causal = c.Causal || r.Module.Causal
	account.Config, account.Design = &c, r.Module.Design

	// A finding may well be why a line fails: a dropped bias changes the count, and gets no gradient.
	found := slices.Concat(account.Findings, r.Module.Findings)
	if slices.ContainsFunc(found, func(f judge.Finding) bool { return !slices.Contains(r.Allow, f.ID) }) {
		return
	}
	for _, line := range account.Checklist {
		miscounted := line.ID == judge.CheckParameters && line.Status == judge.CheckFailed && len(found) == 0
		isNamed := line.ID == judge.CheckDropout && len(r.Module.Findings) > 0
		if m, _ := r.measured(line.ID); m.status == judge.CheckFailed && !isNamed || miscounted {
			f := judge.Unknown()
			f.Stage, f.Summary = line.ID, line.Measurement
			f.Explanation, f.Fix = "The checklist expects that "+line.Claim+".", "See that line of the checklist."
			account.Findings = append(account.Findings, f)
			return
		}
	}
}
