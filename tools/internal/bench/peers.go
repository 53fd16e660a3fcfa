package bench

import (
	"context"

	"github.com/torchparity/torchparity/goblock/op"
	"github.com/torchparity/torchparity/tools/internal/peer"
	"github.com/torchparity/torchparity/tools/internal/pyenv"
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
