package subprocess_test

import (
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/tools/internal/subprocess"
	"github.com/torchparity/torchparity/tools/testenv"
)

var halfRuns = flag.Int("half-runs", 4, "how many correct half-precision blocks to review, each with its own way of rounding")

// habits say where the block in testdata/rounding.py rounds: after each operation, between fused kernels, or only at the end.
type habits struct {
	Linear       string `json:"linear"`
	Norm         string `json:"norm"`
	Activation   string `json:"activation"`
	Attention    string `json:"attention"`
	OnlyAtTheEnd bool   `json:"only_at_the_end"`
	FiniteFill   bool   `json:"finite_fill"`
}

// rounder has one Python answer for many blocks, since starting it takes longer than a review.
type rounder struct {
	python *subprocess.Session
	habits habits
}

func (r rounder) Run(ctx context.Context, cases []*suite.Case) ([]conformance.Answer, error) {
	root, err := os.MkdirTemp("", "rounder")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(root)
	if err := subprocess.Export(ctx, root, cases); err != nil {
		return nil, err
	}
	if err := r.python.Ask(map[string]any{"folder": root, "habits": r.habits}, &struct{}{}); err != nil {
		return nil, err
	}
	folders, err := os.ReadDir(root)
	answers := make([]conformance.Answer, len(folders))
	for i, folder := range folders {
		answers[i] = subprocess.ReadAnswer(filepath.Join(root, folder.Name()), cases[i])
	}
	return answers, err
}

func oneOf[T any](r *rand.Rand, choices ...T) T { return choices[r.IntN(len(choices))] }

// drawBlock returns a block's habits and settings. Most are small. One in 50 has the widths of a real model, and one
// in 100 is free to be sent every size and length.
func drawBlock(seed int) (habits, string) {
	r := rand.New(rand.NewPCG(uint64(seed), 9))
	dtype := []string{suite.BFloat16, suite.Float16}[seed%2]
	h := habits{
		Linear: oneOf(r, "each", "fused"), Norm: oneOf(r, "each", "upcast", "fused"), Activation: oneOf(r, "each", "fused"),
		Attention: oneOf(r, "each", "eager", "fused"), OnlyAtTheEnd: r.IntN(6) == 0, FiniteFill: r.IntN(2) == 0,
	}
	if dtype == suite.Float16 { // these two overflow there, which is a finding
		h.Norm, h.Attention = oneOf(r, "upcast", "fused"), oneOf(r, "each", "scaled early", "fused")
	}
	set := fmt.Sprintf("dtype=%s,norm_first=%t,batch_first=%t,", dtype, r.IntN(2) == 0, r.IntN(2) == 0) + oneOf(r,
		"layer=encoder,activation=gelu", "layer=encoder,activation=relu", "layer=decoder,activation=gelu",
		"layer=encoder,activation=swiglu,norm=rms,rope=halves,bias=false")
	heads, width, hidden := 1+r.IntN(4), 2*(1+r.IntN(8)), 2+r.IntN(80)
	switch {
	case seed/2%100 == 49:
		return h, set
	case seed/2%50 == 18:
		heads, width, hidden = oneOf(r, 6, 9, 12), oneOf(r, 64, 64, 128), oneOf(r, 1536, 3072)
	}
	return h, set + fmt.Sprintf(",d_model=%d,nhead=%d,dim_feedforward=%d,batch=%d,seq=%d", heads*width, heads, hidden, 1+r.IntN(3), 2+r.IntN(10))
}

func TestCorrectHalfPrecisionBlocksAreNeverAccused(t *testing.T) {
	python, err := subprocess.Process{Args: []string{testenv.Python(t), filepath.Join("testdata", "rounding.py")}}.Start(t.Context(), func() {})
	require.NoError(t, err)
	defer python.Close()
	const signFlips = 700 // in this run rounding flips the sign in a LayerNorm of two features
	for seed := range max(*halfRuns, signFlips+1) {
		if seed >= *halfRuns && seed != signFlips {
			continue
		}
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			h, set := drawBlock(seed)
			settings, err := suite.ParseSettings(set)
			require.NoError(t, err)
			report, err := conformance.Review(t.Context(), rounder{python, h}, conformance.ReviewOptions{Settings: settings})
			require.NoError(t, err)
			var nearest conformance.CaseResult
			for _, c := range report.Cases {
				if c.Status != conformance.Skipped && !(c.MaxDiff/c.Threshold <= nearest.MaxDiff/nearest.Threshold) {
					nearest = c
				}
			}
			t.Logf("%.2f of its threshold in %s: %+v %s", nearest.MaxDiff/nearest.Threshold, nearest.Name, h, set)
			require.Empty(t, report.Findings)
			require.Equal(t, conformance.VerdictPass, report.Verdict)
			for _, line := range report.Checklist {
				require.NotEqual(t, conformance.CheckFailed, line.Status, line)
			}
		})
	}
}
