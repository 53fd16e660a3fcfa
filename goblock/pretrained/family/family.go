// Package family states each family of Hugging Face models once: what its config.json means, and where it keeps
// each weight. The loader, inspect, count and the recorder all read it from here. A family is one file.
package family

import (
	"fmt"
	"maps"
	"regexp"
	"slices"

	"github.com/torchparity/torchparity/goblock/arch"
)

// Family is one design, with one way of naming its settings and weights.
type Family struct {
	Name string
	// Types are the values of model_type. A family that has none is known by its weights alone.
	Types []string
	// Design is what no config.json can change.
	Design arch.Config
	Names  Names
	// Tiny holds the config.json of each tiny test model, by the model's name.
	Tiny map[string]string

	// adopted is set where published folders still name their own code, which the transformers library has taken in.
	adopted bool
	// read completes the design. The defaults of absent keys are the transformers library's.
	read func(settings, *Description)
}

// All lists the families. One that borrows from another comes after it.
var All []*Family

func register(f Family) *Family {
	All = append(All, &f)
	return &f
}

// but returns the family's design with a change.
func (f *Family) but(change func(*arch.Config)) arch.Config {
	design := f.Design
	change(&design)
	return design
}

// Description is what a config.json says.
type Description struct {
	arch.Config
	Family *Family
	// Longest is the longest sequence that the model is meant for. Only a Context is a limit.
	Longest int
	// Classes are what architectures names.
	Classes []string
	Stop    Stop
	// HeadIsOptional is set where an untied model that stores no head uses its table of tokens.
	HeadIsOptional bool

	readLayerTypes bool
}

// Stop is where decoding ends.
type Stop struct {
	Tokens []int64
	Pad    int64
	Start  int64
}

// maxParts bounds the experts, and the heads, of all layers together, and with them the pieces to be listed.
const maxParts = 1 << 16

var hasHead = regexp.MustCompile(`ForCausalLM|LMHead|DoubleHeads|ForConditionalGeneration`)

// Describe translates the text of a config.json. A setting that changes the computation, and that the description
// cannot hold, is an error.
func Describe(text []byte) (*Description, error) {
	s, err := parseSettings(text)
	if err != nil {
		return nil, err
	}
	byType := map[string]*Family{}
	for _, f := range All {
		for _, name := range f.Types {
			byType[name] = f
		}
	}
	f := byType[get(s, "", "model_type")]
	if f == nil {
		s.refuse("model_type", fmt.Sprintf("it must be one of %q", slices.Sorted(maps.Keys(byType))))
		return nil, *s.problem
	}
	s.without("quantization_config", "quantised weights")
	if !f.adopted {
		s.without("auto_map", "a model's own Python code")
	}
	s.without("pruned_heads", "pruned heads")
	s.without("add_cross_attention", "cross-attention in this kind of model")
	only(s, "is_encoder_decoder", f.Design.Kind == arch.Seq2Seq)
	d := &Description{Config: f.Design, Family: f, Classes: get[[]string](s, nil, "architectures")}
	f.read(s, d)
	d.NoHead = d.Kind != arch.BERT && !d.TieWeights && len(d.Classes) > 0 && !slices.ContainsFunc(d.Classes, hasHead.MatchString)
	if only(s, "is_causal", d.Kind == arch.GPT); d.Kind == arch.Seq2Seq && s.has("is_causal") {
		s.refuse("is_causal", "the encoder and the decoder each have their own")
	}
	if !d.readLayerTypes && slices.ContainsFunc(get[[]string](s, nil, "layer_types"), func(kind string) bool { return kind != fullAttention }) {
		s.refuse("layer_types", "this family's layers are all alike")
	}
	if float64(d.Experts)*float64(d.Layers) > maxParts {
		s.refuse("num_local_experts", fmt.Sprintf("the limit is %d experts in all layers together", maxParts))
	}
	if *s.problem != nil {
		return nil, *s.problem
	}
	if _, err := d.Resolve(); err != nil {
		return nil, fmt.Errorf("config.json: %w", err)
	}
	if d.Heads*max(d.Layers, d.DecoderLayers) > maxParts {
		return nil, fmt.Errorf("config.json: the limit is %d heads in all layers together", maxParts)
	}
	return d, nil
}

// ParseStop reads the text of a generation_config.json.
func ParseStop(text []byte) (Stop, error) {
	s, err := parseSettings(text)
	return s.stop(), err
}

// Weights lists the model's weights, each with its places.
func (d *Description) Weights() []Weight { return d.Family.Names.Weights(d.Model()) }
