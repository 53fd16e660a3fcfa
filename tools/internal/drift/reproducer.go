package drift

import (
	"cmp"
	"context"
	"crypto/sha256"
	_ "embed"
	"encoding/base64"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"text/template"

	"golang.org/x/sync/errgroup"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/tensor"
	"github.com/torchparity/torchparity/goblock/tensorfile"
	"github.com/torchparity/torchparity/tools/internal/scratch"
)

// maxReproducerBytes is the most tensor data that goes into a script.
const maxReproducerBytes = 1 << 20

func canReproduce(config suite.Config) bool {
	return config.Layer != suite.Reference && isTorchNN(config) && (config.IsLayer() || !config.DropsOut())
}

// awkwardness ranks the cases of a cause: the least is the one to show.
func awkwardness(c *suite.Case, e effect) []int64 {
	flag := func(set bool) int64 {
		if set {
			return 1
		}
		return 0
	}
	if c == nil {
		return nil
	}
	var size int64
	for _, tensors := range []tensorfile.Tensors{c.Weights, c.Inputs} {
		for _, t := range tensors {
			size += t.Bytes()
		}
	}
	// A size says more than a NaN does, and a layer of width 1 convinces nobody.
	return []int64{flag(!canReproduce(c.Config)), flag(e.symptom == becomesNaN), flag(c.Config.DropsOut() || c.Config.DModel == 1), size}
}

// reproduce returns a script that was seen to show the same change on the two sides, or nil. It first
// tries the short one that draws its own numbers, and then the one that holds the case's.
func (b *bisection) reproduce(ctx context.Context, c *suite.Case, e effect) (*conformance.Reproducer, error) {
	b.logf("Reproducing the change at %s under %s and %s", e.stage, b.sides[e.from].name(), b.sides[e.bad].name())
	for _, exact := range []bool{false, true} {
		text, err := b.writeScript(c, e, exact)
		if err != nil || text == "" {
			return nil, err
		}
		reproducer, err := b.try(ctx, text, e)
		if err != nil {
			return nil, err
		}
		if reproducer != nil {
			if reproducer.File, err = b.keep(text, e); err != nil { // no reason to lose the answer
				b.logf("The script is only in the report: %v", err)
			}
			return reproducer, nil
		}
	}
	return nil, nil
}

func (b *bisection) try(ctx context.Context, text string, e effect) (*conformance.Reproducer, error) {
	dir, remove, err := scratch.New()
	if err != nil {
		return nil, err
	}
	defer remove()
	program := script{file: filepath.Join(dir, "reproducer.py"), timeout: b.Timeout}
	if err := os.WriteFile(program.file, []byte(text), 0o644); err != nil {
		return nil, err
	}

	var outcomes [2]*outcome
	var printed [2]string
	var both errgroup.Group
	for i, side := range []*side{b.sides[e.from], b.sides[e.bad]} {
		both.Go(func() (err error) {
			flags := []string{"--variable", suite.Output}
			if b.Path == Both && side.fused {
				flags = append(flags, "--argument=--fused")
			}
			outcomes[i], printed[i], err = program.once(ctx, side, flags...)
			return err
		})
	}
	if both.Wait() != nil { // the boundary stands without a script
		return nil, ctx.Err()
	}
	shown := compare(outcomes[0], outcomes[1])
	sameErrors := outcomes[0].raised == e.older.raised && outcomes[1].raised == e.newer.raised
	if shown.level != e.level || shown.symptom != e.symptom || !sameErrors || printed[0] == printed[1] {
		return nil, nil
	}
	return &conformance.Reproducer{Script: text, GoodPrints: printed[0], BadPrints: printed[1]}, nil
}

// keep writes the script to a file that is named after its content, and so replaces no other.
func (b *bisection) keep(text string, e effect) (file string, err error) {
	if b.Reproducers == "" {
		return "", nil
	}
	sum := sha256.Sum256([]byte(text))
	file = filepath.Join(b.Reproducers, fmt.Sprintf("%s_%s_%x.py", e.level, operation(e.stage), sum[:4]))
	if err := cmp.Or(os.MkdirAll(b.Reproducers, 0o755), os.WriteFile(file, []byte(text), 0o644)); err != nil {
		return "", err
	}
	return file, nil
}

//go:embed reproducer.py.tmpl
var reproducerSource string

// maxLiteralValues is the size up to which a mask is spelled out, so that it can be read.
const maxLiteralValues = 300

// reproducerScript is what the template takes. Each string is Python, or else is safe in a comment.
type reproducerScript struct {
	Summary, Good, Bad         string
	Constructor, Device, DType string
	GradEnabled                string
	Training, BothPaths        bool
	Draws, Packs               bool // it needs uniform, or unpack
	Weights, Inputs, KeepMasks []string

	packed int64
	err    error
}

// writeScript returns Python that runs the case, on its own tensors if exact and otherwise on drawn ones
// of the same shapes. It returns "" for a script that would be too large.
func (b *bisection) writeScript(c *suite.Case, e effect, exact bool) (string, error) {
	s := &reproducerScript{
		Summary: comment(e.headline()), Good: comment(b.sides[e.from].name()), Bad: comment(b.sides[e.bad].name()),
		Constructor: constructor(c), Device: b.Device, DType: c.Config.DType, Training: c.Config.Training,
		GradEnabled: map[Path]string{Plain: "True", Fused: "False", Both: `"--fused" not in sys.argv`}[b.Path],
		BothPaths:   b.Path == Both, Draws: !exact,
	}
	if exact {
		for _, name := range c.Weights.Names() {
			s.Weights = append(s.Weights, strconv.Quote(name)+": "+s.pack(c.Weights[name]))
		}
	}
	for _, name := range c.Inputs.Names() {
		s.addInput(c, name)
	}
	if c.Config.DropsOut() {
		sites := []string{"self_attn", "dropout1", "dropout", "dropout2"} // in the order drawn
		if c.Config.HasCrossAttention() {
			sites = []string{"self_attn", "dropout1", "multihead_attn", "dropout2", "dropout", "dropout3"}
		}
		for _, site := range sites {
			if mask := c.Inputs[keepPrefix+site]; mask != nil {
				s.KeepMasks = append(s.KeepMasks, s.pack(mask))
			}
		}
	}
	if s.err != nil || s.packed > maxReproducerBytes {
		return "", s.err
	}
	var text strings.Builder
	err := template.Must(template.New("").Parse(reproducerSource)).Execute(&text, s)
	return text.String(), err
}

// comment keeps text that came from elsewhere on its line.
func comment(text string) string {
	quoted := strconv.Quote(text)
	return strings.ReplaceAll(quoted[1:len(quoted)-1], `\"`, `"`)
}

func (s *reproducerScript) addInput(c *suite.Case, name string) {
	stored, isMask := c.Inputs[name], strings.HasSuffix(name, "_mask")
	var code string
	switch {
	case name == activationModuleInput || strings.HasPrefix(name, keepPrefix):
		return
	case name == isCausalInput:
		s.Inputs = append(s.Inputs, `"is_causal": True`)
		return
	case isMask && stored.Shape.Len() <= maxLiteralValues:
		code = s.spell(stored)
	case !isMask && s.Draws && string(stored.DType) == s.DType:
		code = "uniform(" + strings.Trim(stored.Shape.String(), "[]") + ")"
	default:
		code = s.pack(stored)
	}
	if name == "src_mask" && c.Config.Layer == suite.EncoderStack {
		name = "mask"
	}
	if s.Device != "cpu" {
		code += "." + s.Device + "()"
	}
	s.Inputs = append(s.Inputs, strconv.Quote(name)+": "+code)
}

func (s *reproducerScript) pack(stored *tensorfile.Tensor) string {
	if s.Packs, s.packed = true, s.packed+stored.Bytes(); s.packed > maxReproducerBytes {
		return ""
	}
	var raw []byte
	reader, err := stored.Reader()
	if err == nil {
		raw, err = io.ReadAll(reader)
	}
	s.err = cmp.Or(s.err, err)
	return fmt.Sprintf("unpack(torch.%s, %s, %q)", stored.DType, stored.Shape, base64.StdEncoding.EncodeToString(raw))
}

func (s *reproducerScript) spell(stored *tensorfile.Tensor) string {
	values, err := tensorfile.Values[float64](stored)
	if s.err = cmp.Or(s.err, err); err != nil {
		return ""
	}
	return fmt.Sprintf("torch.tensor(%s, dtype=torch.%s)", nestedLists(values), stored.DType)
}

func nestedLists(t tensor.Tensor[float64]) string {
	if len(t.Shape) == 0 {
		return notFinite.Replace(fmt.Sprint(t.Data[0]))
	}
	var parts []string
	for row := range slices.Chunk(t.Data, max(t.Shape[1:].Len(), 1)) {
		parts = append(parts, nestedLists(tensor.Of(row, t.Shape[1:]...)))
	}
	if len(t.Shape) > 1 && len(t.Data) > 20 {
		return "[\n        " + strings.Join(parts, ",\n        ") + ",\n    ]"
	}
	return "[" + strings.Join(parts, ", ") + "]"
}

var notFinite = strings.NewReplacer("+Inf", "math.inf", "-Inf", "-math.inf", "NaN", "math.nan")

// constructor returns the statements that bind model, with only the arguments that are not defaults.
func constructor(c *suite.Case) string {
	config := c.Config
	activation := strconv.Quote(config.Activation)
	switch isTanh := config.Activation == "gelu_tanh"; {
	case c.Inputs[activationModuleInput] != nil && isTanh:
		activation = `nn.GELU("tanh")`
	case c.Inputs[activationModuleInput] != nil:
		activation = "nn.GELU()"
	case isTanh:
		activation = `lambda x: nn.functional.gelu(x, approximate="tanh")`
	}
	when := func(condition bool, text string) string {
		if condition {
			return text
		}
		return ""
	}
	normArguments := when(!config.Bias, ", bias=False")
	arguments := fmt.Sprintf("%d, %d, %d, dropout=%v, activation=%s", config.DModel, config.NHead, config.DimFeedforward, config.Dropout, activation) +
		when(config.LayerNormEps != suite.Default().LayerNormEps, fmt.Sprint(", layer_norm_eps=", config.LayerNormEps)) +
		when(config.BatchFirst, ", batch_first=True") + when(config.NormFirst, ", norm_first=True") + normArguments
	layer := func(kind string) string { return fmt.Sprintf("nn.Transformer%sLayer(%s)", kind, arguments) }
	stack := func(kind string, depth int) string {
		norm := when(config.FinalNorm, fmt.Sprintf(", nn.LayerNorm(%d, %v%s)", config.DModel, config.LayerNormEps, normArguments))
		return fmt.Sprintf("nn.Transformer%s(%s, %d%s)", kind, layer(kind), depth, norm)
	}
	switch config.Layer {
	case suite.Encoder:
		return "model = " + layer("Encoder")
	case suite.Decoder:
		return "model = " + layer("Decoder")
	case suite.EncoderStack:
		return "model = " + stack("Encoder", config.NumLayers)
	case suite.DecoderStack:
		return "model = " + stack("Decoder", config.DecoderLayers())
	}
	return fmt.Sprintf("encoder = %s\ndecoder = %s\nmodel = nn.Transformer(%d, %d, custom_encoder=encoder, custom_decoder=decoder%s)",
		stack("Encoder", config.NumLayers), stack("Decoder", config.DecoderLayers()), config.DModel, config.NHead,
		when(config.BatchFirst, ", batch_first=True"))
}
