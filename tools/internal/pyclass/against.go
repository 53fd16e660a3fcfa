package pyclass

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"math"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/arch"
	"github.com/torchparity/torchparity/tools/internal/scratch"
)

// Reference is a class or a Hugging Face model that stands in for torch.nn's layers.
type Reference struct {
	Class
	// Hub is a model's name on the hub, or its folder. It is empty for a class.
	Hub string
	// Fields holds new values, as text, for fields of its config or arguments of its constructor.
	Fields map[string]string
	// Inputs is a safetensors file of the user's own arguments, or empty.
	Inputs string
	// IsTrace is set if Inputs holds all that a port wrote. Its inputs are then the only case.
	IsTrace bool
	// IsGGUF is set if the candidate is a GGUF file, which is sent a few prompts.
	IsGGUF bool
	// IsKept is set if the cases are to be judged later, when the reference cannot be run.
	IsKept bool
	// OwnWeights is set when the candidate has the checkpoint's weights, so that none may be drawn at random.
	OwnWeights bool
	// Weights is a safetensors file of the candidate's, or empty. A class that loads none is given them by name.
	Weights string
	// Fixed lists the shapes that the candidate demands of its inputs, as JSON takes them, or is nil.
	Fixed any
	Seed  int64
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

// Comparison is a reference that Python holds, and any candidate class. It is that class's
// conformance.Implementation, and the reference's conformance.Explainer.
type Comparison struct {
	*Python
	// Checkpoint is the folder of a Hugging Face model, if the candidate is a GGUF file.
	Checkpoint string

	name    string
	opening request
	built   string // the call that made the reference
	pairing pairing
	checks  checks
	excused []string
	trouble error // why the checks were not finished
}

// Recipe returns the JSON with which another interpreter builds the same reference.
func (c *Comparison) Recipe() (string, error) {
	text, err := json.Marshal(c.opening)
	return string(text), err
}

// pairing is how Python built, called and filled a class, beside a copy of the reference.
type pairing struct {
	// Sizes and Loaded say at which sizes the class can be built, and in which dtype it holds the reference's
	// weights. They are all that the recording is told of it.
	Sizes  json.RawMessage `json:"sizes"`
	Loaded string          `json:"loaded"`

	Built     string                   `json:"built"`
	Sources   map[string]arch.Origin   `json:"sources"`
	WeightMap []conformance.WeightRole `json:"weight_map"`
	Missing   []unpaired               `json:"missing"`
	Extra     []unpaired               `json:"extra"`
	// Unbuilt says why the class is not tried at each of some sizes.
	Unbuilt     map[string]string `json:"unbuilt"`
	Untried     []string          `json:"untried"`
	Idle        []string          `json:"idle"`
	IsLive      bool              `json:"is_live"`
	Misloaded   []misloaded       `json:"misloaded"`
	Told        []string          `json:"told"`
	Masks       []string          `json:"masks"`
	GivenTables bool              `json:"given_tables"`
	Notes       []string          `json:"notes"`
}

// misloaded is a weight of a live module that is not what the reference's would give it.
type misloaded struct {
	Name string `json:"name"`
	// IsReordered is set if it has the right values, and IsTable if a case reads only some of its rows.
	IsReordered bool `json:"is_reordered"`
	IsTable     bool `json:"is_table"`
}

// unpaired is a weight that only one side has, and its first use.
type unpaired struct {
	Name   string      `json:"name"`
	Stage  string      `json:"stage"`
	Source arch.Origin `json:"source"`
}

// Compare records the reference's cases as a fixture folder in out. The candidate is nil unless it is a class.
func (p *Python) Compare(reference Reference, candidate *Class, settings suite.Settings, out string) (*Comparison, error) {
	against := reference.request()
	against["hub"], against["name"], against["fields"] = reference.Hub, reference.String(), reference.Fields
	c := &Comparison{Python: p, name: reference.String(), opening: request{
		"do": "open", "against": against, "candidate": nil, "settings": settings.Values(),
		"inputs": reference.Inputs, "own_weights": reference.OwnWeights, "weights": reference.Weights, "seed": reference.Seed,
		"fixed": reference.Fixed, "is_trace": reference.IsTrace, "is_gguf": reference.IsGGUF,
	}}
	long := patience * p.reference.timeout
	var beside errgroup.Group
	if candidate != nil {
		paired := maps.Clone(c.opening)
		paired["candidate"] = candidate.request()
		beside.Go(func() error { return p.class.open(long, "building "+candidate.Name, paired, &c.pairing) })
	}
	if err := cmp.Or(p.reference.open(long, "loading "+c.name, c.opening, &struct{}{}), beside.Wait()); err != nil {
		return nil, err
	}
	if candidate != nil {
		beside.Go(func() error {
			return p.class.ask(p.class.timeout, "trying the cache and train mode of "+candidate.Name, request{"do": "check"}, &c.checks)
		})
	}
	recording := request{
		"do": "record", "out": out, "sizes": c.pairing.Sizes, "loaded": c.pairing.Loaded,
		"has_steps": reference.IsKept, "has_weights": reference.IsKept || candidate == nil && !reference.OwnWeights,
	}
	err := p.reference.ask(long, "recording "+c.name, recording, &struct {
		Built      *string `json:"built"`
		Checkpoint *string `json:"checkpoint"`
	}{&c.built, &c.Checkpoint})
	if c.trouble = beside.Wait(); err == nil && c.checks.fails() {
		var its checks
		err = p.reference.ask(long, "trying the cache and train mode of "+c.name, request{"do": "check"}, &its)
		c.excused = c.checks.excusedBy(its)
	}
	return c, err
}

// Options returns the options of a review with what is known of the two sides.
func (c *Comparison) Options(options conformance.ReviewOptions) conformance.ReviewOptions {
	found := c.pairing
	options.Against.Built, options.Against.Explainer = c.built, c
	if found.Built == "" {
		return options
	}
	m := &conformance.Module{
		Built: found.Built, WeightMap: found.WeightMap, Sources: found.Sources, Design: &conformance.Design{},
		Untried: found.Untried, Excused: c.excused, Trouble: c.trouble, Notes: slices.Concat(found.Notes, callNotes(found.GivenTables, found.Masks)),
	}
	c.checks.addTo(m)
	if name := c.checks.IdleCache; name != "" {
		m.Findings = append(m.Findings, finding("cache-mismatch", "self_attn", math.NaN(),
			"forward takes %s and never looks at it, where the reference decodes through its cache", name))
	}
	found.addLoading(m)
	for _, sizes := range slices.Sorted(maps.Keys(found.Unbuilt)) {
		m.Limits, m.Notes = append(m.Limits, sizes), append(m.Notes, "The class was not tried with "+sizes+": "+found.Unbuilt[sizes]+".")
	}
	if len(found.Told) > 0 {
		m.Design.Adapted = append(m.Design.Adapted, "to match the reference, the class was given "+strings.Join(found.Told, ", "))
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

// addLoading says whether a live module was also judged with the weights that it holds, and which of those differ.
func (p pairing) addLoading(m *conformance.Module) {
	var names []string
	for _, weight := range p.Misloaded {
		names = append(names, weight.Name)
	}
	switch {
	case !p.IsLive:
	case p.Loaded == "":
		m.Notes = append(m.Notes, "The module does not hold the reference's weights, so only its code was judged, with drawn ones.")
	case names == nil:
		m.Notes = append(m.Notes, "The module holds the reference's weights. It was judged as loaded, and with drawn weights.")
	default:
		m.Notes = append(m.Notes, "The module holds the reference's weights but for "+some(names)+". It was judged as loaded, and with drawn weights.")
		first := p.Misloaded[0]
		f := finding("weight-differs", strings.TrimSuffix(first.Name, path.Ext(first.Name)), math.NaN(), "the module's %s is not the reference's", some(names))
		if first.IsReordered {
			f.Summary += ": " + first.Name + " has the right values in another order, as when it is transposed"
		}
		if m.Misloaded = &f; slices.ContainsFunc(p.Misloaded, func(weight misloaded) bool { return weight.IsTable }) {
			m.Findings = append(m.Findings, f) // some token reads the wrong row, whether or not a case has it
		}
	}
}

func namesOf(weights []unpaired) string {
	var names []string
	for _, weight := range weights {
		names = append(names, weight.Name)
	}
	return some(names)
}

// Run implements conformance.Implementation. Python knows each case by its name, so no tensor is sent.
func (c *Comparison) Run(_ context.Context, cases []*suite.Case) ([]conformance.Answer, error) {
	dir, remove, err := scratch.New()
	if err != nil {
		return nil, err
	}
	defer remove()
	dirs := make([]string, len(cases))
	for i, asked := range cases {
		dirs[i] = filepath.Join(dir, asked.ID())
	}
	return c.class.answer(cases, dirs)
}
