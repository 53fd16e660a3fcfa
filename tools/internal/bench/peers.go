package bench

import (
	"context"

	"github.com/torchparity/torchparity/conformance/pyenv"
	"github.com/torchparity/torchparity/goblock/op"
	"github.com/torchparity/torchparity/tools/internal/peer"
)

// onnxPackages get an environment of their own: installing ONNX Runtime beside PyTorch can downgrade it.
var onnxPackages = []string{"onnxruntime", "onnx", "safetensors"}

// startPeers fails if PyTorch cannot start. An ONNX Runtime that cannot is reported, and the rest goes on.
func (s *session) startPeers(ctx context.Context) error {
	for _, engine := range s.Peers {
		if engine == peer.ONNXRuntime && s.Kernels == "avx2" && op.Kernels()[0] != "avx2" {
			s.report.cannotRun(engine, "it has no switch that holds it to AVX2")
			continue
		}
		p, err := s.startPeer(ctx, engine)
		switch {
		case err == nil:
			s.peers, s.report.Versions[engine] = append(s.peers, p), p.Version
		case engine == peer.ONNXRuntime && s.ONNXPython == "" && ctx.Err() == nil:
			s.report.cannotRun(engine, err.Error())
		default:
			return err
		}
	}
	return nil
}

func (s *session) startPeer(ctx context.Context, engine string) (*peer.Peer, error) {
	python, err := s.interpreter(ctx, engine)
	if err != nil {
		return nil, err
	}
	return peer.Start(ctx, peer.Options{Engine: engine, Python: python, Threads: s.Threads, AVX2: s.Kernels == "avx2"})
}

func (s *session) interpreter(ctx context.Context, engine string) (string, error) {
	switch {
	case engine != peer.ONNXRuntime:
		return s.Cache.Resolve(ctx, s.Python)
	case s.ONNXPython != "":
		return pyenv.Locate(s.ONNXPython)
	}
	env, err := s.Cache.Ensure(ctx, pyenv.Spec{Packages: onnxPackages})
	return env.Python, err
}

func (s *session) closePeers() {
	for _, p := range s.peers {
		p.Close()
	}
}
