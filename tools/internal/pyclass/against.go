package pyclass

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/arch"
	"github.com/torchparity/torchparity/goblock/tensor"
	"github.com/torchparity/torchparity/goblock/tensorfile"
	"github.com/torchparity/torchparity/tools/internal/scratch"
	"github.com/torchparity/torchparity/tools/internal/subprocess"
)

// Reference is a class or a Hugging Face model that stands in for torch.nn's layers.
type Reference struct {
	Class
	// Hub is a model's name on the hub, or its folder. It is empty for a class.
	Hub string
	// Inputs is a safetensors file of the user's own arguments, or empty.
	Inputs string
	// OwnWeights is set when the candidate has the checkpoint's weights, so that none may be drawn at random.
	OwnWeights bool
	// Weights is a safetensors file of the candidate's, or empty. A class that loads none is given them by name.
	Weights string
	Seed    int64
}

// ParseReference reads "hf:NAME", or what ParseClass does.
func ParseReference(text string) (Reference, error) {
	if name, isModel := strings.CutPrefix(text, "hf:"); isModel && name != "" {
		return Reference{Hub: name}, nil
	}
	if !strings.Contains(text, ":") {
		return Reference{}, fmt.Errorf("%q is not FILE.py:Class, package.module:Class or hf:NAME", text)
	}
	class, err := ParseClass(text)
	return Reference{Class: class}, err
}

// String returns the class's name, or the model's.
func (r Reference) String() string { return cmp.Or(r.Hub, r.Name) }

// Comparison is a reference that Python holds, and any candidate class beside it. It is that class's
// conformance.Implementation, and the reference's conformance.Explainer.
type Comparison struct {
	session   *session
	reference Reference
	request   map[string]any
	pairing   pairing
}

// Recipe returns the JSON with which another interpreter builds the same reference.
func (c *Comparison) Recipe() (string, error) {
	text, err := json.Marshal(c.request)
	return string(text), err
}

// pairing is how Python built, called and filled the two sides.
type pairing struct {
	ReferenceBuilt string                   `json:"reference_built"`
	Built          string                   `json:"built"`
	Sources        map[string]arch.Origin   `json:"sources"`
	WeightMap      []conformance.WeightRole `json:"weight_map"`
	Missing        []unpartnered            `json:"missing"`
	Extra          []unpartnered            `json:"extra"`
	Idle           []string                 `json:"idle"`
	Told           []string                 `json:"told"`
	Masks          []string                 `json:"masks"`
	IsMadeCausal   bool                     `json:"is_made_causal"`
	GivenTables    bool                     `json:"given_tables"`
	Pieces         []pieces                 `json:"pieces"`
	Notes          []string                 `json:"notes"`
}

// unpartnered is a weight that only one side has, and its first use.
type unpartnered struct {
	Name   string      `json:"name"`
	Stage  string      `json:"stage"`
	Source arch.Origin `json:"source"`
}

// A reference may have to be downloaded, and is run many times in one request.
const patience = 30

// Compare records the reference's cases as a fixture folder in out. The candidate is nil unless it is a class.
func (p *Python) Compare(reference Reference, candidate *Class, settings suite.Settings, out string) (*Comparison, error) {
	against := reference.request()
	against["hub"], against["name"] = reference.Hub, reference.String()
	request := map[string]any{
		"against": against, "candidate": nil, "settings": settings.Values(), "out": out,
		"inputs": reference.Inputs, "own_weights": reference.OwnWeights, "weights": reference.Weights, "seed": reference.Seed,
	}
	if candidate != nil {
		request["candidate"] = candidate.request()
	}
	c := &Comparison{session: p.session, reference: reference, request: request}
	return c, p.session.askWithin(patience*p.session.timeout, "recording "+reference.String(), request, &c.pairing)
}

// Options returns the options of a review with what is known of the two sides.
func (c *Comparison) Options(options conformance.ReviewOptions) conformance.ReviewOptions {
	found := c.pairing
	options.Against.Built, options.Against.Explainer = found.ReferenceBuilt, c
	if found.Built == "" {
		return options
	}
	cached := description{Pieces: found.Pieces}
	m := &conformance.Module{
		Built: found.Built, WeightMap: found.WeightMap, Sources: found.Sources, Design: &conformance.Design{},
		Findings: cached.findings(), Notes: slices.Concat(found.Notes, cached.cacheNotes(), callNotes(found.GivenTables, found.Masks)),
	}
	for i := range m.Findings {
		m.Findings[i].Source = cmp.Or(found.Sources["attention"], found.Sources["forward"])
	}
	if len(found.Pieces) > 0 {
		m.Modes = []string{"cache"}
	}
	if len(found.Told) > 0 {
		m.Design.Adapted = append(m.Design.Adapted, "to match the reference, the class was given "+strings.Join(found.Told, ", "))
	}
	if found.IsMadeCausal {
		m.Design.Adapted = append(m.Design.Adapted, "the class hides the future, so the reference was given a causal mask")
	}
	if len(found.Idle) > 0 {
		m.Notes = append(m.Notes, "Never used in forward: "+some(found.Idle)+".")
	}
	if lacked := found.Missing; len(lacked) > 0 {
		m.Unmatched = append(m.Unmatched, conformance.Finding{
			Stage: lacked[0].Stage, ReferenceSource: lacked[0].Source, Source: found.Sources["__init__"],
			Summary: "the class has no place for the reference's " + namesOf(lacked),
		})
	}
	if extra := found.Extra; len(extra) > 0 {
		m.Unmatched = append(m.Unmatched, conformance.Finding{
			Stage: extra[0].Stage, Source: extra[0].Source, Summary: "the reference has nothing like the class's " + namesOf(extra),
		})
	}
	options.Module = m
	return options
}

func namesOf(weights []unpartnered) string {
	var names []string
	for _, weight := range weights {
		names = append(names, weight.Name)
	}
	return some(names)
}

// Run implements conformance.Implementation. Python knows each case by its name, so no tensor is sent.
func (c *Comparison) Run(_ context.Context, cases []*suite.Case) ([]conformance.Answer, error) {
	root, remove, err := scratch.New()
	if err != nil {
		return nil, err
	}
	defer remove()
	answers := make([]conformance.Answer, len(cases))
	for i, asked := range cases {
		dir := filepath.Join(root, asked.ID())
		var reply struct {
			Raised arch.Origin `json:"raised"`
		}
		request := map[string]any{"case": dir, "name": asked.Name, "dtype": asked.Config.DType}
		if err := cmp.Or(os.Mkdir(dir, 0o700), c.session.ask("answering "+asked.ID(), request, &reply)); err != nil {
			return nil, err
		}
		answers[i] = subprocess.ReadAnswer(dir, asked)
		answers[i].Raised = reply.Raised
	}
	return answers, nil
}

// Explain implements conformance.Explainer.
func (c *Comparison) Explain(_ context.Context, q conformance.Question) (*conformance.Explanation, error) {
	dir, remove, err := scratch.New()
	if err != nil {
		return nil, err
	}
	defer remove()
	answers := tensorfile.Tensors{}
	listed := func(outcomes []conformance.Outcome) (list []map[string]any) {
		for _, o := range outcomes {
			answers[o.Case.ID()] = tensorfile.From(o.Output)
			list = append(list, map[string]any{"id": o.Case.ID(), "name": o.Case.Name, "dtype": o.Case.Config.DType, "threshold": o.Threshold})
		}
		return list
	}
	in, out := filepath.Join(dir, "answers.safetensors"), filepath.Join(dir, "edited.safetensors")
	request := map[string]any{"wrong": listed(q.Wrong), "right": listed(q.Right), "suspects": q.Suspects, "answers": in, "out": out}
	if err := tensorfile.Save(in, answers); err != nil {
		return nil, err
	}
	var reply struct {
		Causes []conformance.Cause `json:"causes"`
		Layers []string            `json:"layers"`
	}
	if err := c.session.askWithin(patience*c.session.timeout, "editing "+c.reference.String(), request, &reply); err != nil {
		return nil, err
	}

	read, err := readAll(out)
	said := &conformance.Explanation{
		Causes: reply.Causes, Layers: reply.Layers, Got: read["got"], Want: read["want"], Edited: map[string]conformance.Edited{},
	}
	for _, o := range q.Wrong {
		if truth, found := read[o.Case.ID()+".truth"]; found {
			said.Edited[o.Case.ID()] = conformance.Edited{Truth: truth, Rough: read[o.Case.ID()+".rough"]}
		}
	}
	return said, err
}

// Zeroed implements conformance.Explainer.
func (c *Comparison) Zeroed(_ context.Context, asked *suite.Case, weights []string) (conformance.Edited, error) {
	dir, remove, err := scratch.New()
	if err != nil {
		return conformance.Edited{}, err
	}
	defer remove()
	out := filepath.Join(dir, "zeroed.safetensors")
	request := map[string]any{"zeroed": weights, "name": asked.Name, "out": out}
	if err := c.session.askWithin(patience*c.session.timeout, "running "+c.reference.String(), request, &struct{}{}); err != nil {
		return conformance.Edited{}, err
	}
	read, err := readAll(out)
	return conformance.Edited{Truth: read["truth"], Rough: read["rough"]}, err
}

func readAll(path string) (map[string]tensor.Tensor[float64], error) {
	file, err := tensorfile.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	read := map[string]tensor.Tensor[float64]{}
	for name, stored := range file.Tensors {
		if read[name], err = tensorfile.Values[float64](stored); err != nil {
			return nil, err
		}
	}
	return read, nil
}
