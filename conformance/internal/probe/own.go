package probe

import (
	"slices"
	"strings"

	"github.com/torchparity/torchparity/conformance/internal/list"
	"github.com/torchparity/torchparity/conformance/suite"
)

// Keeping returns a maker for a block that has the weights of a recorded case, and takes no others.
// Its cases differ from that one only in their inputs.
func (m *Maker) Keeping(recorded *suite.Case) *Maker {
	return &Maker{Settings: m.Settings, Fixed: true, Causal: m.Causal, own: recorded}
}

// makeOwn is make for a block with its own weights. Layers of one size differ only in those, so the name tells them apart.
func (m *Maker) makeOwn(size Size, group string, recipes []recipe) []Probe {
	plain := Maker{Settings: m.Settings, Fixed: true, Causal: m.Causal, Weights: m.cast(m.own.Weights, size.Config.DType)}
	probes := plain.make(size, group, list.Drop(recipes, func(r recipe) bool { return len(r.weights) > 0 })...)
	for _, p := range probes {
		p.WeightsPrefix = m.own.WeightsPrefix
		p.Name = group + "-" + strings.ReplaceAll(p.WeightsPrefix, ".", "-") + strings.TrimPrefix(p.Name, group)
	}
	return probes
}

// Roles among [Maker.Smallest].
const (
	OneToken  = "one-token" // how attention weighs its keys does not matter
	FewTokens = "few-tokens"
)

// Smallest returns cases of a few tokens, on which a search is cheap at any width. They stand in for the
// ladder, which needs weights of its own.
func (m *Maker) Smallest(size Size) []Probe {
	size.Batch, size.Length, size.Memory = m.Settings.Batch(1), m.Settings.Seq(min(size.Length, 3)), min(size.Memory, 3)
	recipes := []recipe{{role: FewTokens}}
	if !size.Config.IsModel() {
		small, _ := nearEps(size.Config)
		recipes = append(recipes, recipe{role: "tiny-variance", inputs: small})
	}
	single := size
	single.Length, single.Memory = m.Settings.Seq(1), 1
	return slices.Concat(m.make(single, ProbeGroup, recipe{role: OneToken}), m.make(size, ProbeGroup, recipes...))
}
