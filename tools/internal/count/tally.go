package count

import (
	"strconv"
	"strings"

	"github.com/torchparity/torchparity/goblock"
)

// tally adds up a state dict, tensor by tensor.
type tally struct {
	config goblock.Config
	seq    float64

	parameters, macs sums
	active, tied     float64
	// These count values for each token.
	activations, attentionWeights, cached float64
}

// partOf tells a tensor's part by the last module on its path that stands here.
var partOf = map[string]string{
	"embed_tokens": TokenEmbeddings, "embed_positions": PositionEmbeddings, "embed_types": TypeEmbeddings,
	"self_attn": Attention, "multihead_attn": CrossAttention,
	"router": Router, "linear_gate": MLP, "linear1": MLP, "linear2": MLP,
	"norm": Norms, "norm1": Norms, "norm2": Norms, "norm3": Norms, "embed_norm": Norms,
	"scale1": LayerScales, "scale2": LayerScales, "scale3": LayerScales,
	"head": Head,
}

func (t *tally) add(p goblock.Parameter) {
	part, expert := "", -1
	path := strings.Split(p.Name, ".")
	for i, module := range path {
		if module == "experts" {
			expert, _ = strconv.Atoi(path[i+1])
		} else if found, ok := partOf[module]; ok {
			part = found
		}
	}
	rows, cols := float64(p.Shape[0]), 1.0
	if len(p.Shape) == 2 {
		cols = float64(p.Shape[1])
	}
	t.parameters[part] += rows * cols
	if expert >= t.config.ExpertsPerToken { // all experts are alike, so the first few stand for those chosen
		return
	}
	t.active += rows * cols

	switch {
	case strings.HasSuffix(p.Name, "bias"), part == PositionEmbeddings, part == TypeEmbeddings, part == LayerScales:
	case part == Norms:
		t.activations += rows
	case part == TokenEmbeddings:
		t.activations += cols
		if t.config.TieWeights {
			t.tied = rows * cols
			t.addProduct(Head, rows, cols)
		}
	default:
		t.addProduct(part, rows, cols)
		t.addSurroundings(p.Name, rows, cols, expert)
	}
}

func (t *tally) addProduct(part string, outputs, inputs float64) {
	t.macs[part] += outputs * inputs
	t.activations += outputs
}

// addSurroundings counts what has no weights of its own, at the matrix that it comes with.
func (t *tally) addSurroundings(name string, rows, cols float64, expert int) {
	cached := t.config.Kind != goblock.BERT && !strings.HasPrefix(name, "encoder.")
	switch {
	case strings.HasSuffix(name, "in_proj_weight") && cached:
		t.cached += rows // q, k and v; out_proj takes q off again
	case strings.HasSuffix(name, "out_proj.weight"):
		t.macs[Scores] += 2 * t.seq * cols
		t.attentionWeights += t.seq * float64(t.config.Heads)
		t.activations += cols + rows // the context, and the residual sum
		if cached {
			t.cached -= cols
		}
	case strings.HasSuffix(name, "linear2.weight"):
		t.activations += cols // the activation
		if expert < 0 {
			t.activations += rows // the residual sum
		}
	case strings.HasSuffix(name, "router.weight"):
		t.activations += 2 * cols // the experts' mixed answer, and the residual sum
	}
}
