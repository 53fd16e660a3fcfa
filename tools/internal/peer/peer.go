// Package peer keeps a Python engine alive beside goblock, so that the two can be timed in turn.
package peer

import (
	"context"
	"fmt"
	"strconv"

	"github.com/torchparity/torchparity/tools/internal/subprocess"
)

// The engines.
const (
	PyTorch     = "pytorch"
	Compiled    = "torch.compile"
	ONNXRuntime = "onnxruntime"
	OpenVINO    = "openvino"
)

// Options say which engine to start, and how.
type Options struct {
	Engine, Python string
	Threads        int
	// AVX2 keeps PyTorch's three libraries of kernels, and OpenVINO, from using anything later.
	AVX2 bool
}

// Peer is a running engine.
type Peer struct {
	Engine  string
	Version string // with whatever else decides its speed

	session *subprocess.Session
}

// Refusal is the error of an engine that cannot do what was asked, and is still running.
type Refusal string

func (r Refusal) Error() string { return string(r) }

// Start returns once the engine is loaded and idle.
func Start(ctx context.Context, o Options) (*Peer, error) {
	args, remove, err := subprocess.Python(o.Python, "peer.py")
	if err != nil {
		return nil, err
	}
	process := subprocess.Process{Args: append(args, o.Engine, strconv.Itoa(o.Threads)), Env: o.environment()}
	session, err := process.Start(ctx, remove)
	if err != nil {
		return nil, err
	}
	p := &Peer{Engine: o.Engine, session: session}
	if err := p.Call("version", struct{}{}, &p.Version); err != nil {
		p.Close()
		return nil, err
	}
	return p, nil
}

// environment is the peer's best, where its defaults would slow it or whoever is timed next.
func (o Options) environment() []string {
	threads := strconv.Itoa(o.Threads)
	env := []string{
		"OMP_NUM_THREADS=" + threads, "MKL_NUM_THREADS=" + threads,
		// OpenMP's workers spin through any gap within a call, and for no more than this after a turn.
		"KMP_BLOCKTIME=30",
		// By default glibc gives each large tensor back to the system, and PyTorch pays for its pages again
		// on every call. This keeps them, as jemalloc and tcmalloc do, and in huge pages, as goblock does.
		"GLIBC_TUNABLES=glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=0x1000000000:glibc.malloc.hugetlb=1",
		"ORT_DISABLE_TELEMETRY=1",
	}
	if o.AVX2 {
		env = append(env, "ATEN_CPU_CAPABILITY=avx2", "MKL_ENABLE_INSTRUCTIONS=AVX2", "ONEDNN_MAX_CPU_ISA=AVX2")
	}
	return env
}

// Call runs a method of the engine and decodes its result. When it returns, the engine's threads are at rest.
func (p *Peer) Call(method string, arguments, result any) error {
	reply := struct {
		Result  any
		Refusal Refusal
	}{Result: result}
	if err := p.session.Ask(map[string]any{"method": method, "arguments": arguments}, &reply); err != nil {
		return fmt.Errorf("%s: %w", p.Engine, err)
	}
	if reply.Refusal != "" {
		return reply.Refusal
	}
	return nil
}

// Close ends the engine's process.
func (p *Peer) Close() { p.session.Close() }
