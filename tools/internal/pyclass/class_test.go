package pyclass_test

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/tools/internal/pyclass"
	"github.com/torchparity/torchparity/tools/testenv"
)

// The tests share one interpreter, since starting it takes longer than a review.
var shared struct {
	once   sync.Once
	python *pyclass.Python
}

func TestMain(m *testing.M) {
	status := m.Run()
	if shared.python != nil {
		shared.python.Close()
	}
	os.Exit(status)
}

func sharedPython(t *testing.T) *pyclass.Python {
	t.Helper()
	interpreter := testenv.Python(t)
	shared.once.Do(func() {
		shared.python = pyclass.Start(context.WithoutCancel(t.Context()), interpreter, 0, nil, nil)
	})
	return shared.python
}

// subject is a class in testdata, with the flags of its review.
type subject struct {
	class, new, call, set, stub, allow string
	// far lets the review go on to real sizes, which takes most of its time.
	far bool
	// only, if set, is the one setting that the review may vary.
	only string
}

func (s subject) String() string {
	return strings.Join(strings.Fields(fmt.Sprint(s.class, " ", s.new, " ", s.call, " ", s.set)), " ")
}

func (s subject) review(t *testing.T) (*conformance.Report, error) {
	t.Helper()
	python := sharedPython(t)
	if strings.Contains(s.class, ".py:") && !filepath.IsAbs(s.class) {
		s.class = filepath.Join("testdata", s.class)
	}
	class, err := pyclass.ParseClass(s.class)
	require.NoError(t, err)
	class.New, class.Call, class.Stubs = s.new, s.call, strings.Fields(s.stub)
	settings, err := suite.ParseSettings(s.set)
	require.NoError(t, err)
	options, err := python.Load(class, conformance.ReviewOptions{Settings: settings, Allow: strings.Fields(s.allow)})
	if err != nil {
		return nil, err
	}
	if m := options.Module; !s.far {
		m.MaxLength = min(cmp.Or(m.MaxLength, 16), 16)
		m.Varies = slices.DeleteFunc(m.Varies, func(key string) bool {
			return s.only != "" && key != s.only || slices.Contains([]string{"d_model", "nhead", "dim_feedforward"}, key)
		})
	}
	return conformance.Review(t.Context(), python, options)
}

func findingIDs(r *conformance.Report) []string {
	var ids []string
	for _, finding := range r.Findings {
		ids = append(ids, finding.ID)
	}
	return ids
}

func checklistLine(r *conformance.Report, id string) conformance.ChecklistLine {
	for _, line := range r.Checklist {
		if line.ID == id {
			return line
		}
	}
	return conformance.ChecklistLine{}
}

func TestCorrectClassesPass(t *testing.T) {
	const llama = "norm=rms,activation=swiglu,num_kv_heads=2,rope="
	for _, test := range []struct {
		subject
		found  string // settings that the class must be found to have
		checks string // checklist lines that must have been checked
	}{
		{subject{class: "encoders.py:TransformerEncoderLayer"}, "batch_first=false,norm_first=false,activation=relu", "mask padding dropout"},
		{subject{class: "encoders.py:TransformerEncoderLayer", set: "d_model=20,nhead=5,activation=gelu,norm_first=true,bias=false,gradients=true"}, "nhead=5,bias=false", "mask"},
		{subject{class: "encoders.py:Wrapped"}, "batch_first=false,activation=relu,dim_feedforward=52", "mask padding dropout"},
		{subject{class: "encoders.py:Separate", set: "gradients=true"}, "batch_first=true,layer_norm_eps=1e-12", "mask padding"},
		{subject{class: "encoders.py:Configured"}, "causal=true,bias=false,norm_first=true,activation=gelu,d_model=24", "mask dropout"},
		{subject{class: "encoders.py:PerHead"}, "causal=true,dim_feedforward=24,nhead=6", "mask"},
		{subject{class: "encoders.py:Einsum", far: true}, "norm_first=true,activation=gelu,layer_norm_eps=1e-6", "mask padding"},
		{subject{class: "encoders.py:Convolutional", far: true}, "norm_first=false,activation=gelu", "padding"},
		{subject{class: "encoders.py:Assembled"}, "norm_first=true,bias=true", "mask padding"},
		{subject{class: "encoders.py:Lazy"}, "causal=false,activation=relu", "mask"},
		{subject{class: "encoders.py:Fixed"}, "d_model=40,nhead=5,dim_feedforward=40,causal=true", "mask"},
		{subject{class: "encoders.py:Online"}, "dim_feedforward=48", ""},
		{subject{class: "encoders.py:Looping"}, "layer=encoder,batch_first=true", "mask"},
		{subject{
			class: "encoders.py:Obscure", new: "Obscure([d_model, nhead, dim_feedforward])",
			call: "block({'tokens': x, 'absent': src_key_padding_mask})",
		}, "batch_first=false", "padding"},
		{subject{class: "encoders.py:Wrapped", call: "lambda net, h, mask: net(h, mask)"}, "causal=false", "mask"},
		{subject{class: "decoders.py:TransformerDecoderLayer"}, "layer=decoder,batch_first=false", "mask padding cross-attention"},
		{subject{class: "decoders.py:Textbook", set: "d_model=18,nhead=3,gradients=true"}, "layer=decoder,batch_first=true", "mask padding cross-attention"},
		{subject{class: "decoders.py:Unnamed"}, "layer=decoder", "mask padding cross-attention"},
		{subject{class: "decoders.py:SelfMasking"}, "layer=decoder,causal=true,norm_first=true", "mask padding cross-attention"},
		{subject{class: "models.py:Stack"}, "layer=encoder_stack,num_layers=2,final_norm=true", "mask padding final-norm"},
		{subject{class: "models.py:Stack", new: "Stack(d_model, nhead, 1, norm_first=False)"}, "num_layers=1,final_norm=true", "mask"},
		{subject{class: "models.py:DecoderStack"}, "layer=decoder_stack,final_norm=false", "mask cross-attention"},
		{subject{class: "models.py:GPT", set: "gradients=true"}, "layer=gpt,tie_weights=true", "mask final-norm"},
		{subject{class: "models.py:Untied"}, "layer=gpt,tie_weights=false", "mask"},
		{subject{class: "models.py:Sinusoidal"}, "layer=gpt,positions=sinusoidal,scale_embeddings=true", "mask"},
		{subject{class: "models.py:Llama", set: llama + "halves"}, "causal=true,bias=false", "mask"},
		{subject{class: "models.py:Llama", new: "Llama(d_model, nhead, 40, pairing='neighbours')", set: llama + "neighbours"}, "causal=true", ""},
		{subject{class: "models.py:Scaled", set: "layer_scale=channel,activation=swiglu"}, "dim_feedforward=48", ""},
		{subject{class: "planted.py:Decoder"}, "layer=decoder", "mask padding"},
		{subject{class: "scripts/train.py:Block", stub: "experiment_tracker"}, "d_model=32,nhead=4", "mask"},
		{subject{class: "repository/lib/layers/types.py:Block"}, "nhead=3", "mask"},
	} {
		t.Run(test.String(), func(t *testing.T) {
			report, err := test.review(t)
			require.NoError(t, err)
			assert.Empty(t, report.Findings)
			require.Equal(t, conformance.VerdictPass, report.Verdict, report.Checklist)
			found, err := suite.ParseSettings(test.found)
			require.NoError(t, err)
			assert.True(t, found.Match(*report.Config), "found %+v", *report.Config)
			for _, id := range strings.Fields(test.checks + " copied-weights parameter-count gradient-flow overfit") {
				assert.Equal(t, conformance.CheckPassed, checklistLine(report, id).Status, id)
			}
		})
	}
}

func TestAClassForInferenceFailsOnlyWhenGradientsAreAsked(t *testing.T) {
	report, err := subject{class: "decoders.py:MemoryFirst"}.review(t)
	require.NoError(t, err)
	assert.Equal(t, conformance.VerdictPass, report.Verdict)
	assert.Equal(t, conformance.NotChecked, checklistLine(report, conformance.CheckGradientFlow).Status)
	assert.Positive(t, report.Skipped, "it takes no mask")

	report, err = subject{class: "decoders.py:MemoryFirst", set: "gradients=true"}.review(t)
	require.NoError(t, err)
	assert.Equal(t, conformance.VerdictFail, report.Verdict)
}

func TestWeightMapFollowsTheDataAndNotTheNames(t *testing.T) {
	report, err := subject{class: "encoders.py:Separate"}.review(t)
	require.NoError(t, err)
	assert.Subset(t, report.WeightMap, []conformance.WeightRole{
		{Name: "self_attn.in_proj_weight", Source: "q: w_k.weight, k: w_v.weight, v: w_q.weight"},
		{Name: "norm1.weight", Source: "ln_b.weight"},
	})
	assert.Equal(t, `nn.TransformerEncoderLayer(d_model=24, nhead=6, dim_feedforward=52, activation="relu", `+
		`layer_norm_eps=1e-12, batch_first=True, norm_first=False, bias=True)`, report.Constructor)
}

func TestWhatCannotBeInferredIsAnError(t *testing.T) {
	for _, test := range []struct {
		subject
		want string
	}{
		{subject{class: "encoders.py:Obscure"}, "--new 'Obscure(plan=...)'"},
		{subject{class: "encoders.py:Obscure", new: "Obscure([d_model, nhead, 40])"}, "--call 'block(x, ...)'"},
		{subject{class: "options.py:Huge"}, "cannot call Huge"},
		{subject{class: "options.py:Rotary"}, "neither attention nor a feed-forward network"},
		{subject{class: "encoders.py:Obscure", new: "Obscure(oops)"}, "--new failed: NameError"},
		{subject{class: "encoders.py:Wrapped", call: "block(x, 1, 2, 3)"}, "--call failed"},
		{subject{class: "encoders.py:Wrapped", call: "block(x"}, "--call is not a Python expression"},
		{subject{class: "encoders.py:Blok"}, "no class Blok"},
		{subject{class: "encoders.py:Fixed", set: "d_model=60"}, "d_model 40, and --set asks for 60"},
		{subject{class: "encoders.py:Wrapped", set: "layer=decoder"}, `layer "encoder"`},
		{subject{class: "scripts/imports.py:Block"}, "--stub no_such_plots,no_such_tables"},
	} {
		t.Run(test.String(), func(t *testing.T) {
			_, err := test.review(t)
			require.ErrorContains(t, err, test.want)
		})
	}
}
