package bench

import (
	"cmp"
	"context"
	"encoding/json"
	"os"
	"path/filepath"
	"reflect"

	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/op"
	"github.com/torchparity/torchparity/goblock/pretrained/family"
	"github.com/torchparity/torchparity/tools/internal/peer"
	"github.com/torchparity/torchparity/tools/internal/pyenv"
	"github.com/torchparity/torchparity/tools/internal/recipe"
)

// exportPackages are what PyTorch needs to export any job.
var exportPackages = []string{"transformers", "onnx", "onnxscript"}

// runsONNX tells the engines that run PyTorch's export. Each is named as its package is.
func runsONNX(engine string) bool { return engine == peer.ONNXRuntime || engine == peer.OpenVINO }

// startPeers fails if PyTorch cannot start. Another engine that cannot is reported, and the rest goes on,
// unless it is the ONNX Runtime that the user named.
func (s *session) startPeers(ctx context.Context) error {
	for _, engine := range s.Peers {
		if engine == peer.ONNXRuntime && s.Kernels == "avx2" && op.Kernels()[0] != "avx2" {
			s.report.cannotRun(engine, "it has no switch that holds it to AVX2")
			continue
		}
		if engine == peer.OpenVINO && s.ONNXPython != "" && !pyenv.Has(ctx, s.ONNXPython, engine) {
			s.report.cannotRun(engine, s.ONNXPython+" does not have it")
			continue
		}
		p, err := s.startPeer(ctx, engine)
		switch {
		case err == nil:
			s.peers, s.report.Versions[engine] = append(s.peers, p), p.Version
		case (engine == peer.OpenVINO || engine == peer.ONNXRuntime && s.ONNXPython == "") && ctx.Err() == nil:
			s.report.cannotRun(engine, err.Error())
		default:
			return err
		}
	}
	return nil
}

func (s *session) startPeer(ctx context.Context, engine string) (*peer.Peer, error) {
	if runsONNX(engine) && s.exporter == nil {
		if err := s.startExporter(ctx); err != nil {
			return nil, err
		}
	}
	python, err := s.interpreter(ctx, engine)
	if err != nil {
		return nil, err
	}
	return peer.Start(ctx, peer.Options{Engine: engine, Python: python, Threads: s.Threads, AVX2: s.Kernels == "avx2"})
}

// startExporter starts a PyTorch that can export to ONNX: the one that is timed, or else one that is installed.
func (s *session) startExporter(ctx context.Context) error {
	python, err := s.interpreter(ctx, peer.PyTorch)
	if err == nil && !pyenv.Has(ctx, python, exportPackages...) {
		var env pyenv.Environment
		env, err = s.Cache.Ensure(ctx, pyenv.Spec{Torch: pyenv.Pinned, Packages: exportPackages})
		python = env.Python
	}
	if err == nil {
		s.exporter, err = peer.Start(ctx, peer.Options{Engine: peer.PyTorch, Python: python, Threads: s.Threads})
	}
	return err
}

// load has a peer read the case in dir, and returns its paths.
func (s *session) load(p *peer.Peer, dir string, export func() error) (paths []string, err error) {
	if runsONNX(p.Engine) {
		if err := export(); err != nil {
			return nil, err
		}
	}
	err = p.Call("prepare", map[string]any{"folder": dir}, &paths)
	return paths, err
}

func (s *session) interpreter(ctx context.Context, engine string) (string, error) {
	switch {
	case !runsONNX(engine):
		return s.Cache.Resolve(ctx, s.Python, "transformers>=5")
	case s.ONNXPython != "":
		return pyenv.Locate(s.ONNXPython)
	}
	// Each gets an environment of its own: installing one beside PyTorch can downgrade that.
	env, err := s.Cache.Ensure(ctx, pyenv.Spec{Packages: []string{engine, "safetensors"}})
	return env.Python, err
}

func (s *session) closePeers() {
	for _, p := range s.peers {
		p.Close()
	}
	if s.exporter != nil {
		s.exporter.Close()
	}
}

// writePublished tells the peers in dir which model of the transformers library computes c, if any does.
func writePublished(dir string, c suite.Config) error {
	want := suite.ConfigOf(c.Short())
	want.Dropout, want.TieWeights = 0, false // a recipe has neither
	settings := publishedSettings(c)
	for _, f := range family.All {
		for _, modelType := range f.Types {
			settings["model_type"] = modelType
			text, _ := json.Marshal(settings) // of validated numbers
			if r, err := recipe.Of(text); err == nil && reflect.DeepEqual(r.Whole.Config, want) {
				r.Settings = text
				text, err = json.Marshal(r)
				return cmp.Or(err, os.WriteFile(filepath.Join(dir, "published.json"), text, 0o666))
			}
		}
	}
	return nil
}

// publishedSettings is c as a Hugging Face config.json. Each family reads its own spellings, and ignores the rest.
func publishedSettings(c suite.Config) map[string]any {
	activation := cmp.Or(map[string]string{"gelu_tanh": "gelu_pytorch_tanh", "swiglu": "silu"}[c.Activation], c.Activation)
	return map[string]any{
		"hidden_size": c.DModel, "num_attention_heads": c.NHead, "num_hidden_layers": c.NumLayers,
		"num_key_value_heads": cmp.Or(c.NumKVHeads, c.NHead), "head_dim": cmp.Or(c.HeadDim, c.DModel/c.NHead),
		"n_inner": c.DimFeedforward, "intermediate_size": c.DimFeedforward, "activation_function": activation, "hidden_act": activation,
		"layer_norm_epsilon": c.LayerNormEps, "layer_norm_eps": c.LayerNormEps, "rms_norm_eps": c.LayerNormEps,
		"attention_bias": c.Bias, "mlp_bias": c.Bias, "rope_theta": c.RotaryBase(),
		"num_local_experts": c.NumExperts, "num_experts_per_tok": c.ExpertsPerToken,
		"vocab_size": c.VocabSize, "type_vocab_size": c.TypeVocabSize, "max_position_embeddings": c.Context,
		"tie_word_embeddings": c.TieWeights, "pad_token_id": nil, "sliding_window": nil,
		"attn_pdrop": c.Dropout, "attention_probs_dropout_prob": c.Dropout, "attention_dropout": c.Dropout,
		"resid_pdrop": c.Dropout, "hidden_dropout_prob": c.Dropout, "embd_pdrop": 0.0,
	}
}
