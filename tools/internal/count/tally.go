package count

import "github.com/torchparity/torchparity/goblock/arch"

// tally adds up a model.
type tally struct {
	parameters, macs sums
	active, tied     float64
	// These count values for each token.
	activations, attentionWeights, cached float64
}

func partOf(p arch.Param) string {
	switch {
	case p.Role == arch.Normaliser || p.Role == arch.HeadNorm:
		return Norms
	case p.Role == arch.RelativeBias:
	case p.Part == arch.SelfAttention:
		return Attention
	case p.Part == arch.CrossAttention:
		return CrossAttention
	case p.Part == arch.FeedForward && p.Role != arch.Router:
		return MLP
	}
	return string(p.Role)
}

func (t *tally) addWeight(p arch.Param, m *arch.Model) {
	part, rows, size := partOf(p), float64(p.Shape[0]), 1.0
	for _, length := range p.Shape {
		size *= float64(length)
	}
	t.parameters[part] += size
	if p.Expert > 0 && p.Expert > p.Branch.Mixture.PerToken { // all experts are alike, so the first few stand for those chosen
		return
	}
	t.active += size

	switch p.Role {
	case arch.TokenTable:
		if t.activations += float64(m.Width * len(m.Stacks())); m.Head != nil && m.Head.Tied {
			t.tied, t.macs[Head], t.activations = size, size, t.activations+rows
		}
	case arch.Normaliser:
		if !p.Bias {
			t.activations += rows
		}
	case arch.InProjection, arch.OutProjection, arch.Gate, arch.Up, arch.Down, arch.Router, arch.Logits:
		if !p.Bias {
			t.macs[part] += size
			t.activations += rows
		}
	}
}

// addBlock counts what has no weights of its own.
func (t *tally) addBlock(b *arch.Block, width, seq float64, caches bool) {
	t.activations += width * float64(len(b.Steps)) // the residual sums
	for _, branch := range b.Branches() {
		switch a, mixture := branch.Attention, branch.Mixture; {
		case a != nil:
			t.macs[Scores] += 2 * seq * float64(a.Out.In)
			t.attentionWeights += seq * float64(a.Heads)
			t.activations += float64(a.Out.In) // the context
			if caches {
				t.cached += 2 * float64(a.Rows()[1])
			}
		case mixture != nil:
			t.activations += float64(mixture.PerToken)*float64(mixture.Expert.Down.In) + width // and their mixed answer
		default:
			t.activations += float64(branch.MLP.Down.In)
		}
	}
}
