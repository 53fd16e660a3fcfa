package drift

import (
	"cmp"
	_ "embed"
	"encoding/base64"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"text/template"

	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/tensor"
	"github.com/torchparity/torchparity/goblock/tensorfile"
)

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
