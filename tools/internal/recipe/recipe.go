// Package recipe tells the recorder, as data, how to record one Hugging Face model. Python knows no family.
package recipe

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/arch"
	"github.com/torchparity/torchparity/goblock/pretrained/family"
)

// Recipe is a family's description, resolved for one model. Module paths start from the base model.
type Recipe struct {
	// Name and Settings, a config.json, are those of a tiny model.
	Name     string          `json:"name,omitempty"`
	Settings json.RawMessage `json:"settings,omitempty"`

	Weights []weight `json:"weights"`
	Whole   part     `json:"whole"`
	Layers  []part   `json:"layers"`
}

type weight struct {
	Path   string           `json:"path"`
	Shape  []int            `json:"shape"`
	Places [][]family.Piece `json:"places"`
}

// part is a model or a layer, as a case.
type part struct {
	Path   string       `json:"path"`
	Module string       `json:"module"`
	Config suite.Config `json:"config"`
	// Shared gives the model's path of each weight that a layer alone has as its own.
	Shared map[string]string `json:"shared,omitempty"`
	// Outputs and Inputs give the module whose output, or first argument, each stage is.
	Outputs map[string]string `json:"outputs"`
	Inputs  map[string]string `json:"inputs"`
}

// Of returns the recipe for the text of a config.json. It has a head of its own: only the weights can show a tie.
func Of(text []byte) (*Recipe, error) {
	d, err := family.Describe(text)
	if err != nil {
		return nil, err
	}
	d.TieWeights, d.NoHead, d.Context = false, false, cmp.Or(d.Context, d.Longest)
	r, modules := &Recipe{}, map[string]string{}
	for _, w := range d.Weights() {
		r.Weights = append(r.Weights, weight{w.Path, w.Shape, w.Places})
		modules[w.Path] = w.Places[0][0].Module
	}
	m, names := d.Model(), d.Family.Names
	r.Whole = part{Config: suite.ConfigOf(d.Config), Outputs: map[string]string{}, Inputs: map[string]string{}}
	for _, s := range m.Stacks() {
		r.Whole.Inputs[arch.Join(s.Path, m.Embedding.Path)] = names.Layer(&s.Blocks[0])
		if s.Norm != nil {
			path := arch.Join(s.Path, s.Norm.Path)
			r.Whole.Outputs[path] = modules[path+".weight"]
		}
		for i := range s.Blocks {
			b := &s.Blocks[i]
			layer := part{Path: b.Path, Module: names.Layer(b), Outputs: map[string]string{}, Inputs: map[string]string{}}
			layer.describeLayer(d.Config, s, b)
			layer.findStages(b, func(n arch.Node) string { return modules[b.Scope()+n.Path+".weight"] })
			r.Whole.Outputs[b.Path], r.Layers = layer.Module, append(r.Layers, layer)
		}
	}
	return r, nil
}

// describeLayer states one block of a model as a layer by itself.
func (p *part) describeLayer(c arch.Config, s *arch.Stack, b *arch.Block) {
	a := b.Branch(arch.SelfAttention).Attention
	if c.Window, c.WindowLayers, c.WindowRoPEBase = a.Window, "", 0; a.Rotary != nil {
		if c.RoPEBase = a.Rotary.Base; a.Rotary.Scaling.Kind == "" {
			c.RoPEScaling, c.RoPEFactor, c.RoPEContext, c.RoPELow, c.RoPEHigh, c.RoPEMagnitude = "", 0, 0, 0, 0, 0
		}
	}
	if a.Relative != nil {
		p.Shared = map[string]string{strings.TrimPrefix(a.Relative.Path, s.Path+".") + ".weight": a.Relative.Path + ".weight"}
		if a.Relative.Causal {
			c.ScoreBias = "relative_causal"
		}
	}
	if c.Kind = arch.EncoderLayer; b.Decodes() {
		c.Kind = arch.DecoderLayer
	}
	c.BatchFirst, c.Layers, c.DecoderLayers, c.FinalNorm, c.TokenTypes = true, 0, 0, false, 0
	p.Config = suite.ConfigOf(c).Without(suite.Keys(suite.OfModel)...)
	p.Config.Causal = s.Causal
}

// findStages finds those of a block's stages that some module takes or returns.
func (p *part) findStages(b *arch.Block, module func(arch.Node) string) {
	for step, branch := range b.Branches() {
		nodes := []arch.Node{}
		for _, n := range []*arch.Norm{branch.Before, branch.After, step.Norm} {
			if n != nil {
				nodes = append(nodes, n.Node)
			}
		}
		switch a, mlp, mixture := branch.Attention, branch.MLP, branch.Mixture; {
		case a != nil:
			p.Outputs[a.Path] = module(a.Out.Node)
		case mixture != nil: // the experts' sum is what the router's parent returns
			router := module(mixture.Router.Node)
			p.Outputs[mixture.Router.Path], p.Outputs[mixture.Path] = router, router[:strings.LastIndex(router, ".")]
		default:
			p.Inputs[mlp.Path], nodes = module(mlp.Down.Node), append(nodes, mlp.Up.Node, mlp.Down.Node)
			if mlp.Gate != nil {
				nodes = append(nodes, mlp.Gate.Node)
			}
		}
		for _, n := range nodes {
			p.Outputs[n.Path] = module(n)
		}
	}
	for i, step := range b.Steps {
		if step.Norm != nil {
			p.Inputs[step.Path] = module(step.Norm.Node)
		} else if i+1 == len(b.Steps) {
			p.Outputs[step.Path] = p.Module
		} else if next := b.Steps[i+1].Branches[0].Before; next != nil {
			p.Inputs[step.Path] = module(next.Node)
		} else if next := b.Steps[i+1].Branches[0].MLP; next != nil {
			p.Inputs[step.Path] = module(cmp.Or(next.Gate, &next.Up).Node)
		}
	}
	maps.DeleteFunc(p.Outputs, func(_, module string) bool { return module == "" })
}

// Tiny returns the recipes of every family's test models.
func Tiny() (recipes []*Recipe, err error) {
	for _, f := range family.All {
		for _, name := range slices.Sorted(maps.Keys(f.Tiny)) {
			r, err := Of([]byte(f.Tiny[name]))
			if err != nil {
				return nil, fmt.Errorf("the tiny %s: %w", name, err)
			}
			r.Name, r.Settings = name, json.RawMessage(f.Tiny[name])
			recipes = append(recipes, r)
		}
	}
	return recipes, nil
}
