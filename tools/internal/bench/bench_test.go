package bench

import (
	"flag"
	"math"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/op"
	"github.com/torchparity/torchparity/goblock/tensor"
	"github.com/torchparity/torchparity/goblock/tensorfile"
	"github.com/torchparity/torchparity/tools/internal/peer"
	"github.com/torchparity/torchparity/tools/testenv"
)

var withONNX = flag.Bool("onnx", false, "test ONNX Runtime and OpenVINO as peers too, and install them if need be")

const small = "batch=3,seq=9,d_model=24,nhead=4,dim_feedforward=40,"

func plan(t *testing.T, set string, padded bool) []Job {
	t.Helper()
	settings, err := suite.ParseSettings(set)
	require.NoError(t, err)
	jobs, err := Plan(settings, Standard(), padded)
	require.NoError(t, err)
	return jobs
}

func quick() Options { return Options{Rounds: 2, Progress: func(int64) {}} }

// Each path of each peer must give goblock's answer, or timeJob fails.
func TestPeersComputeWhatGoblockDoes(t *testing.T) {
	o := quick()
	o.Python, o.Peers, o.Threads = testenv.Python(t), []string{peer.PyTorch}, 1
	if *withONNX {
		o.Peers = append(o.Peers, peer.ONNXRuntime, peer.OpenVINO)
	}
	s := &session{Options: o, report: newReport(Job{}, o)}
	defer s.closePeers()
	require.NoError(t, s.startPeers(t.Context()))

	const llama = "layer=gpt,rope=halves,positions=none,norm=rms,activation=swiglu,"
	for set, paths := range map[string]string{
		"":                                "plain fused",
		"causal=true,norm_first=false":    "plain fused",
		"dtype=float64,batch_first=false": "plain fused",
		"layer=decoder,causal=true":       "plain fused",
		"training=true":                   "plain",
		"num_layers=2,norm_first=false,activation=relu":                                     "plain fused",
		"layer=transformer,num_layers=2,num_decoder_layers=1,causal=true,batch_first=false": "plain fused",
		"layer=decoder,num_layers=2,gradients=true,causal=true":                             "plain",
		"layer=bert,num_layers=2,norm_first=false,final_norm=false":                         "transformers plain fused",
		"layer=gpt,activation=gelu_tanh,positions=sinusoidal,scale_embeddings=true":         "plain fused",
		"layer=gpt,tie_weights=true,gradients=true,training=true":                           "transformers plain",
		"layer=gpt,num_layers=2,generate=7":                                                 "transformers",
		llama + "generate=7,num_kv_heads=2":                                                 "transformers",
		llama + "num_experts=5,bias=false":                                                  "transformers",
		llama + "gradients=true,dtype=float64":                                              "transformers",
		"layer=decoder,rope=neighbours,head_dim=10,num_kv_heads=1,bias=false":               "recorder",
		"layer=decoder,activation=swiglu,norm=rms,layer_scale=channel,head_dim=10":          "recorder",
		"num_experts=5,gradients=true,layer_scale=scalar,dtype=float64":                     "recorder",
	} {
		for _, padded := range []bool{false, true} {
			if padded && strings.Contains(set, "generate") {
				continue
			}
			job, run := plan(t, small+set, padded)[0], timeJob[float32]
			if job.Config.DType == suite.Float64 {
				run = timeJob[float64]
			}
			s.report = newReport(job, o)
			require.NoError(t, run(t.Context(), s, job), "%s, padded %t", set, padded)
			theirs := s.report.Results[1]
			assert.Len(t, theirs.Paths, len(strings.Fields(paths)), set)
			for _, path := range strings.Fields(paths) {
				assert.GreaterOrEqual(t, theirs.Paths[path], theirs.MedianMS, "%s: the fastest path counts", set)
			}
			assert.Len(t, s.report.Results, 1+len(o.Peers)-len(s.report.Unavailable), set)
			t.Log(set, padded, s.report.Results[len(s.report.Results)-1].Paths, s.report.Unavailable)
		}
	}
}

func TestPyTorchIsHeldToAVX2(t *testing.T) {
	if _, err := op.NewPass[float32](op.Options{Kernels: "avx2"}); err != nil {
		t.Skip(err)
	}
	o := quick()
	o.Python, o.Peers, o.Kernels = testenv.Python(t), []string{peer.PyTorch}, "avx2"
	report, err := Run(t.Context(), plan(t, small, false), o)
	require.NoError(t, err)
	assert.Contains(t, report.Versions[peer.PyTorch], "(AVX2)")
}

func TestAWrongAnswerIsNotTimed(t *testing.T) {
	job := plan(t, small, false)[0]
	planted := job.Config
	planted.Activation = "gelu_tanh" // the faintest of the usual faults
	model, err := randomModel[float32](planted)
	require.NoError(t, err)
	w, err := newWorkload(job, model, op.Options{})
	require.NoError(t, err)
	require.NoError(t, w.call())
	_, err = w.verify(op.Options{})
	var mismatch *Mismatch
	require.ErrorAs(t, err, &mismatch)
	assert.Contains(t, mismatch.Problem, "output is off by")
}

func TestCompareLetsNoNaNOrMissingTensorPass(t *testing.T) {
	job := plan(t, small, false)[0]
	answer := func(values ...float64) tensorfile.Tensors {
		return tensorfile.Tensors{"output": tensorfile.From(tensor.Of(values, len(values)))}
	}
	require.NoError(t, job.compare(answer(1, 2), answer(1, 2), "a", "b"))
	for _, got := range []tensorfile.Tensors{answer(math.NaN(), 2), answer(1, math.Inf(1)), answer(1), {}} {
		assert.Error(t, job.compare(got, answer(1, 2), "a", "b"))
	}
	assert.Error(t, job.compare(answer(math.NaN(), 2), answer(math.NaN(), 2), "a", "b"))
}

func TestPlan(t *testing.T) {
	jobs := plan(t, "layer=decoder,dtype=float64", false)
	require.Len(t, jobs, 8)
	for i, job := range jobs {
		assert.Equal(t, Standard()[i], job.shape())
		assert.Equal(t, suite.Decoder, job.Config.Layer)
	}
	jobs = plan(t, "seq=7", false)
	require.Len(t, jobs, 1)
	assert.Equal(t, Shape{1, 7, 512, 8, 2048}, jobs[0].shape())

	for set, problem := range map[string]string{
		"d_model=30":                    "not divisible",
		"layer=gpt,seq=20,context=10":   "do not fit the context",
		"layer=gpt,causal=false":        "always causal",
		"causal=true,chunks=3":          "takes no chunks",
		"batch=100000,seq=100000":       "the limit is",
		"d_model=1000000,head_dim=9000": "the limit is",
	} {
		settings, err := suite.ParseSettings(set)
		require.NoError(t, err)
		_, err = Plan(settings, Standard(), false)
		assert.ErrorContains(t, err, problem, set)
	}
}

func TestAwkwardShapesAreOddAndRepeatable(t *testing.T) {
	assert.Equal(t, Awkward(1), Awkward(1))
	assert.NotEqual(t, Awkward(1), Awkward(2))
	for seed := range uint64(50) {
		for _, s := range Awkward(seed) {
			require.Zero(t, s.DModel%s.NHead)
			assert.Equal(t, 1, s.Batch&s.Seq&(s.DModel/s.NHead)&s.DimFeedforward&1, s)
		}
	}
}

func TestFlops(t *testing.T) {
	const batch, seq, d, ff = 3, 9, 24, 40
	const products = 2 * batch * seq * (4*d*d + 2*d*ff)
	assert.EqualValues(t, products+2*batch*2*d*seq*seq, plan(t, small, false)[0].flops())
	assert.EqualValues(t, products+2*batch*2*d*(seq*(seq+1)/2), plan(t, small+"causal=true", false)[0].flops())
	assert.EqualValues(t, products+2*2*d*seq*(9+7+6), plan(t, small, true)[0].flops())
	assert.Equal(t, 3*plan(t, small, false)[0].flops(), plan(t, small+"gradients=true", false)[0].flops())
}

func TestALargeJobIsCheckedAtASmallerSize(t *testing.T) {
	for _, job := range plan(t, "", false) {
		assert.Equal(t, job, job.affordable(), "the standard shapes are checked whole")
	}
	assert.Equal(t, "batch=1,seq=2048", plan(t, "batch=2,seq=16384", false)[0].affordable().size())
}

func TestReport(t *testing.T) {
	jobs := plan(t, "", false)
	report := newReport(jobs[0], Options{Rounds: 3})
	report.add(jobs[0], Result{Engine: Goblock, Shape: jobs[0].shape()}, []*contender{
		{engine: Goblock, path: "avx2", medians: []float64{0.001, 0.009, 0.002}},
		{engine: peer.PyTorch, path: "plain", medians: []float64{0.020}},
		{engine: peer.PyTorch, path: "fused", medians: []float64{0.016}},
	})
	report.add(jobs[1], Result{Engine: Goblock, Shape: jobs[1].shape()}, []*contender{
		{engine: Goblock, path: "avx2", medians: []float64{0.008}},
		{engine: peer.PyTorch, path: "plain", medians: []float64{0.016}},
	})
	report.cannotRun(peer.ONNXRuntime, "it does not train")
	report.summarise()

	var text strings.Builder
	report.Print(&text)
	assert.Regexp(t, `1, 16, 64, 4, 256 +2.00 .* 16.0 +fused +8.00×`, text.String())
	assert.Regexp(t, `geometric mean +4.00 .* 16.0 +4.00×\nlowest +2.00×`, text.String())
	assert.Contains(t, text.String(), "unsteady")
	assert.Contains(t, text.String(), "onnxruntime cannot run this: it does not train")
}
