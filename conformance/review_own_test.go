package conformance_test

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/internal/spec"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/fixtures"
	"github.com/torchparity/torchparity/goblock/tensor"
)

// port has the weights of a tiny model in the fixtures, and reads none that it is sent.
type port struct {
	recorded []*suite.Case
	// change is the fault, and scope the layer that has it.
	change func(spec.Site, *spec.Steps)
	scope  string
	// layers is set if it answers single layers, and hidden if it gives each layer's output, in its own way.
	layers, hidden bool
	sent           []*suite.Case
}

func newPort(t *testing.T, model string) *port {
	stored, err := suite.Load(fixtures.FS, func(c *suite.Case) bool {
		return c.ModelPrefix() == model && c.Config.DType == suite.Float32 && !c.Config.Gradients
	})
	require.NoError(t, err)
	return &port{recorded: stored.Cases}
}

func (p *port) Run(ctx context.Context, cases []*suite.Case) ([]conformance.Answer, error) {
	p.sent = append(p.sent, cases...)
	answers := make([]conformance.Answer, len(cases))
	for i, c := range cases {
		index := slices.IndexFunc(p.recorded, func(own *suite.Case) bool {
			told := c.Weights == nil
			return own.Config.Layer == c.Config.Layer && (!told || own.WeightsPrefix == c.WeightsPrefix)
		})
		own := *p.recorded[index]
		if own.Config.IsLayer() && !p.layers {
			answers[i].Skip = "it is a whole model"
			continue
		}
		if src := c.Inputs["src"]; src != nil && src.Shape[2] != own.Config.DModel {
			answers[i].Err = errors.New("the input has another width")
			continue
		}
		own.Inputs, own.Config.Causal, own.Config.Chunks, own.Config.Generate = c.Inputs, c.Config.Causal, c.Config.Chunks, c.Config.Generate
		block := imitator{stages: p.hidden, change: func(site spec.Site, steps *spec.Steps) {
			if p.change != nil && strings.HasPrefix(strings.TrimPrefix(own.LayerPath()+"."+site.Scope, "."), p.scope) {
				p.change(site, steps)
			}
		}}
		answer, err := block.Run(ctx, []*suite.Case{&own})
		if err != nil {
			return nil, err
		}
		answers[i] = answer[0]
		answers[i].Tensors = disguised(answer[0].Tensors)
	}
	return answers, nil
}

// disguised keeps the hidden states, as matrices with names that say nothing.
func disguised(stages map[string]tensor.Tensor[float64]) map[string]tensor.Tensor[float64] {
	if stages == nil {
		return nil
	}
	given := map[string]tensor.Tensor[float64]{suite.Output: stages[suite.Output]}
	for i, name := range slices.Sorted(maps.Keys(stages)) {
		if t := stages[name]; strings.HasSuffix(name, "embed") || strings.ContainsAny(name[len(name)-1:], "01") && name[len(name)-2] == '.' || name == "encoder.norm" {
			given[fmt.Sprint("t", 1000-i)] = tensor.Of(t.Data, t.Shape[0]*t.Shape[1], t.Shape[2])
		}
	}
	return given
}

// options pins the sizes, since long cases take most of a review's time.
func (p *port) options(t *testing.T, asked bool, allow ...string) conformance.ReviewOptions {
	o := options(t, "batch=2,seq=5", allow...)
	o.Cases, o.OwnWeights = p.recorded, asked
	return o
}

func (p *port) review(t *testing.T, asked bool) *conformance.Report {
	t.Helper()
	report, err := conformance.Review(t.Context(), p, p.options(t, asked))
	require.NoError(t, err)
	return report
}

func TestABlockWithItsOwnWeightsPassesAndIsSentNone(t *testing.T) {
	for _, model := range []string{"gpt2", "bert", "t5"} {
		p := newPort(t, model)
		p.layers = true
		report := p.review(t, true)
		assert.Equal(t, conformance.VerdictPass, report.Verdict, model)
		assert.Greater(t, report.Passed, 3*len(p.recorded), model)
		for _, c := range p.sent {
			require.Nil(t, c.Weights, c.Name)
			require.Equal(t, model, c.ModelPrefix(), c.Name)
		}
	}
}

func TestAFaultIsPutInItsLayerWithOwnWeights(t *testing.T) {
	for _, test := range []struct {
		name, model, scope string
		layers, hidden     bool
		change             func(spec.Site, *spec.Steps)
		id, stage          string
	}{
		{"named from layer cases", "gemma2", "layers.1.", true, false, with("activation-swapped"), "activation-swapped", "layers.1.activation"},
		{"from the output alone", "gpt2", "layers.1.", false, false, with("activation-swapped"), "activation-swapped", "layers.1.activation"},
		{"unknown, from layer cases", "gemma2", "layers.1.", true, false, cubed, "unexplained", "layers.1"},
		{"unknown, from hidden states", "gemma2", "layers.1.", false, true, cubed, "unexplained", "layers.1"},
		{"in a layer with no case", "bert", "layers.1.", false, true, cubed, "unexplained", "layers.1"},
		{"in a decoder", "t5", "decoder.layers.0.", false, true, cubed, "unexplained", "decoder.layers.0"},
	} {
		t.Run(test.name, func(t *testing.T) {
			p := newPort(t, test.model)
			p.scope, p.layers, p.hidden, p.change = test.scope, test.layers, test.hidden, test.change
			report := p.review(t, true)
			require.Equal(t, []string{test.id}, ids(report))
			assert.Equal(t, test.stage, report.Findings[0].Stage)
			for _, site := range report.Findings[0].Sites {
				assert.Contains(t, site, test.scope)
			}
		})
	}
}

// cubed is an activation that no fault in the catalogue comes near.
func cubed(_ spec.Site, steps *spec.Steps) {
	steps.Activation = spec.Gated(spec.Gated(spec.Gated(spec.Sigmoid(0.7))))
}

func TestAFaultInEveryLayerIsSaidOnceAndCanBeAllowed(t *testing.T) {
	p := newPort(t, "gemma2")
	p.layers, p.change = true, with("activation-swapped")
	report, err := conformance.Review(t.Context(), p, p.options(t, true, "activation-swapped"))
	require.NoError(t, err)
	assert.Equal(t, conformance.VerdictPass, report.Verdict)
	require.Len(t, report.Findings, 1)
	assert.Len(t, report.Findings[0].Sites, 1)
}

func TestOwnWeightsAreNoticedUnasked(t *testing.T) {
	p := newPort(t, "gemma2")
	p.layers = true // it takes each to be layer 0
	report := p.review(t, false)
	assert.Equal(t, conformance.VerdictPass, report.Verdict)
	assert.Contains(t, strings.Join(report.Notes, " "), "Two sets of weights got one answer")
	for _, c := range p.sent {
		require.NotNil(t, c.Weights, c.Name)
	}

	p.hidden, p.scope, p.change = true, "layers.1.", cubed
	report = p.review(t, false)
	require.Equal(t, []string{"unexplained"}, ids(report))
	assert.Equal(t, "layers.1", report.Findings[0].Stage)
}

func TestNoStageIsBlamedFromProbesThatWereIgnored(t *testing.T) {
	p := newPort(t, "gpt2")
	p.layers = true
	c := p.recorded[0].Config
	report := review(t, p, fmt.Sprintf("layer=encoder,norm_first=true,batch_first=true,dtype=float32,dropout=0,d_model=%d,nhead=%d", c.DModel, c.NHead))
	require.Equal(t, []string{"unexplained"}, ids(report))
	assert.Equal(t, suite.Output, report.Findings[0].Stage)
	assert.Contains(t, report.Findings[0].Summary, "ignores the weights")

	_, err := conformance.Review(t.Context(), p, conformance.ReviewOptions{OwnWeights: true})
	assert.ErrorContains(t, err, "needs a reference that has them too")
}
