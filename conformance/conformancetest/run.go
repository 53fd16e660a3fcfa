// Package conformancetest checks a Go Transformer block against PyTorch from the block's own go test.
// It needs no Python, and the block needs nothing of this module's: weights and inputs are plain slices.
//
//	func TestBlock(t *testing.T) {
//		conformancetest.Run(t, func(c *conformancetest.Case[float32]) []float32 {
//			c.AcceptOnly("src") // skip the cases with masks
//			block := NewBlock(c.DModel, c.NHead, c.DimFeedforward, c.LayerNormEps)
//			block.Norm1.Load(c.Weight("norm1.weight"), c.Weight("norm1.bias"))
//			block.Q.Load(c.Transposed("self_attn.q_proj.weight"), c.Weight("self_attn.q_proj.bias"))
//			// ... and the other weights
//			return block.Forward(c.Input("src"), c.Batch, c.Len)
//		}, conformancetest.Set("layer=encoder,norm_first=true,batch_first=true,activation=gelu"))
//	}
//
// A failing test names the causes, as `torchparity review` does.
package conformancetest

import (
	"context"
	"fmt"
	"io/fs"
	"path"
	"reflect"
	"runtime"
	"strings"
	"testing"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/report"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/tensor"
)

// Option narrows or widens what Run sends and accepts.
type Option func(*options)

type options struct {
	settings []string
	allow    []string
	fixtures fs.FS
	own      bool
}

// Set sends only cases with these settings, written as for `review --set`. It also fixes sizes
// ("d_model=768,nhead=12,dim_feedforward=3072") and asks for stacks and variants ("norm=rms,rope=halves").
func Set(settings string) Option {
	return func(o *options) { o.settings = append(o.settings, settings) }
}

// Gradients sends cases that also want [Case.Gradient] for every weight and input.
func Gradients() Option { return Set("gradients=true") }

// Allow accepts findings that are there by design, such as "gelu-tanh". One that is not needed gets a note.
func Allow(ids ...string) Option {
	return func(o *options) { o.allow = append(o.allow, ids...) }
}

// Fixtures replaces the embedded cases with a folder that `torchparity dump` wrote, such as os.DirFS("testdata/gpt2").
func Fixtures(folder fs.FS) Option {
	return func(o *options) { o.fixtures = folder }
}

// OwnWeights is for a block that loads the checkpoint of its [Fixtures] by itself. Only inputs vary, a case has no
// weights to read, and [Case.LayerIndex] says which layer to run.
func OwnWeights() Option { return func(o *options) { o.own = true } }

// Run reviews a block, and fails the test with the report if it differs from PyTorch or if every case was skipped.
//
// block is called for one case at a time, and returns the output in the layout of its input. A panic fails
// that case alone. A float32 block is not sent the float64 cases.
func Run[T tensor.Float](t testing.TB, block func(*Case[T]) []T, with ...Option) {
	t.Helper()
	var o options
	for _, option := range with {
		option(&o)
	}
	r, err := review(t, Func[T](block), o)
	if err != nil {
		t.Fatalf("torchparity could not run: %s", report.Printable(err.Error()))
		return
	}
	var text strings.Builder
	_ = report.Text(&text, r) // a Builder takes every write
	if r.Verdict == conformance.VerdictPass {
		t.Log("\n" + text.String())
	} else {
		t.Error("\n" + text.String())
	}
}

func review(t testing.TB, impl conformance.Implementation, o options) (*conformance.Report, error) {
	settings, err := suite.ParseSettings(strings.Join(o.settings, ","))
	if err != nil {
		return nil, err
	}
	reviewing := conformance.ReviewOptions{Settings: settings, Allow: o.allow, OwnWeights: o.own}
	if o.fixtures != nil {
		stored, err := suite.Load(o.fixtures, func(c *suite.Case) bool { return settings.Match(c.Config) })
		if err != nil {
			return nil, err
		}
		defer stored.Close()
		reviewing.Against = conformance.AgainstOf(stored.Manifest)
		if reviewing.Cases = stored.Cases; len(stored.Cases) == 0 {
			return nil, fmt.Errorf("no case in the fixtures has the settings %s", settings)
		}
	}
	return conformance.Review(t.Context(), impl, reviewing)
}

// Func is a block as a conformance.Implementation, for a caller that wants the Report and has no test to fail.
type Func[T tensor.Float] func(*Case[T]) []T

// stop is the panic with which a Case's methods end a call early.
type stop conformance.Answer

// Run implements conformance.Implementation. It calls the block for each case in turn.
func (f Func[T]) Run(ctx context.Context, cases []*suite.Case) ([]conformance.Answer, error) {
	answers := make([]conformance.Answer, len(cases))
	for i, c := range cases {
		if err := ctx.Err(); err != nil {
			return nil, err
		}
		answers[i] = f.answer(c)
	}
	return answers, nil
}

func (f Func[T]) answer(given *suite.Case) (answer conformance.Answer) {
	if _, single := any(T(0)).(float32); single && given.Config.DType == suite.Float64 {
		return conformance.Answer{Skip: "the block is float32"}
	}
	defer func() {
		switch cause := recover().(type) {
		case nil:
		case stop:
			answer = conformance.Answer(cause)
		default:
			answer = conformance.Answer{Err: fmt.Errorf("panic: %v%s", cause, blockStack())}
		}
	}()
	c := newCase[T](given)
	output := f(c)
	c.answers[suite.Output] = widen(output, c.outputShape(len(output)))
	return conformance.Answer{Tensors: c.answers, DType: given.Config.DType, Unread: c.unread()}
}

// blockStack lists the block's own frames of a panic that is being recovered.
func blockStack() string {
	counters := make([]uintptr, 16)
	frames := runtime.CallersFrames(counters[:runtime.Callers(3, counters)])
	ours := reflect.TypeFor[stop]().PkgPath() + ".Func["
	var stack strings.Builder
	for more := true; more; {
		var frame runtime.Frame
		if frame, more = frames.Next(); strings.HasPrefix(frame.Function, ours) {
			break
		}
		if !strings.HasPrefix(frame.Function, "runtime.") {
			fmt.Fprintf(&stack, "\n  in %s (%s:%d)", path.Base(frame.Function), frame.File, frame.Line)
		}
	}
	return stack.String()
}

func widen[T tensor.Float](data []T, shape tensor.Shape) tensor.Tensor[float64] {
	if shape.Len() != len(data) {
		shape = tensor.Shape{len(data)} // the comparison reports both shapes
	}
	return tensor.Convert[float64](tensor.Of(data, shape...))
}
