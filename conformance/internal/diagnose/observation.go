package diagnose

import (
	"encoding/binary"
	"fmt"
	"maps"
	"math"
	"slices"
	"sync"

	"gonum.org/v1/gonum/floats"

	"github.com/torchparity/torchparity/conformance/internal/fault"
	"github.com/torchparity/torchparity/conformance/internal/list"
	"github.com/torchparity/torchparity/conformance/internal/probe"
	"github.com/torchparity/torchparity/conformance/internal/spec"
	"github.com/torchparity/torchparity/conformance/internal/tolerance"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/tensor"
)

// Reply is what the block made of a case. It has no tensors if the block failed.
type Reply struct {
	Tensors map[string]tensor.Tensor[float64]
	// Others are a class's tensors for other ways of giving it the masks.
	Others  map[string]map[string]tensor.Tensor[float64]
	Skipped bool
	// Failure is the block's error message, if it stopped with one.
	Failure string
}

// Observation is a case and the block's reply.
type Observation struct {
	probe.Probe
	Reply
	// Want is the case's expected tensors, from the spec if none were recorded.
	Want []suite.Expected
	// Unjudged marks the elements of the output that a fully masked row reaches. It is nil if there is none.
	Unjudged []bool
	// Differs is set when the block failed, or its output or gradients are not PyTorch's.
	Differs bool
	// Changes, if Reproduced, make the spec match the reply.
	Changes    fault.Set
	Reproduced bool
	// MatchedTo is the largest difference that is then left, and MatchedWithin the threshold.
	MatchedTo, MatchedWithin float64
	// StrayError is set if the block ended in an error that no cause accounts for. That is a finding of its own.
	StrayError bool
	// Excuse says why a case that the block answered is skipped all the same.
	Excuse string

	counts bool    // whether it decides the verdict
	cost   float64 // an estimate of the spec's Work on the case
	// narrow is set for a float64 case that the block is known to compute partly in float32.
	narrow bool
	// productOverflows is set for a failing float16 case in which some q·k does not fit before it is scaled.
	productOverflows bool
	// spoiltBy is a fault that was named by a sign, and leaves nothing to compare in this case.
	spoiltBy *fault.Family

	expecting     sync.Mutex // guards Want while it is computed
	measuredOnce  bool       // Want is from the spec, with a single measurement of its rounding
	leastError    float64    // a floor under the output's own error
	leastShare    float64    // another, as a share of the output's size
	wrongGradient string     // the first wrong gradient, if the output is accounted for

	loader   *spec.Loader
	loaded   *spec.Case
	sites    []spec.Site         // those that the spec comes to on this case
	work     int                 // of the spec's last run
	outcomes map[string]*outcome // of each set that was tried, by its key
}

func differs(o *Observation) bool  { return o.Differs }
func answered(o *Observation) bool { return o.Tensors != nil }
func isWhole(o *Observation) bool  { return o.Role == probe.Whole }
func counts(o *Observation) bool   { return o.counts }

// Output returns the output in the reply, which is absent if there is none that fills its shape.
func (o *Observation) Output() tensor.Tensor[float64] {
	if output := o.Tensors[suite.Output]; output.Validate() == nil {
		return output
	}
	return tensor.Tensor[float64]{}
}

// want returns what is expected of a tensor, or the zero value.
func (o *Observation) want(name string) suite.Expected {
	return list.First(o.Want, func(e suite.Expected) bool { return e.Name == name })
}

func (o *Observation) wantOutput() suite.Expected { return o.want(suite.Output) }

func isOutput(e suite.Expected) bool { return e.Name == suite.Output }

// Threshold returns the largest difference in the output that rounding explains.
func (o *Observation) Threshold() float64 { return o.wantOutput().Limit() }

func newObservation(p probe.Probe, loader *spec.Loader, counts bool) *Observation {
	size := probe.SizeOf(p.Case)
	return &Observation{Probe: p, loader: loader, counts: counts, outcomes: map[string]*outcome{}, cost: size.Work()/4 + 8*size.Scores()}
}

// error returns the output's largest difference from PyTorch's.
func (o *Observation) error() float64 { return Gap(o.Judged().Data, o.wantOutput().Value.Data) }

func (o *Observation) isSlow() bool { return o.cost > 2*spec.LargeWork }

// judge sets what is expected, and whether the reply differs from it.
func (o *Observation) judge() error {
	if o.Skipped {
		return nil
	}
	err := o.expectOnce()
	if err == nil {
		o.takeWorstWay()
	}
	// One measurement of the rounding can be small by luck, which matters only to a near miss.
	if err == nil && o.measuredOnce && o.firstWrong(o.Want) != "" && o.nearlyPasses() {
		err = o.expect(false)
	}
	if err == nil && o.Config.DType == suite.Float16 && len(o.Expected) == 0 && o.firstWrong(o.Want) != "" {
		if err = o.measureRanges(); o.Excuse != "" {
			o.Skipped = true
			return nil
		}
	}
	if err != nil {
		return fmt.Errorf("%s: %w", o.ID(), err)
	}
	if !slices.ContainsFunc(o.Want, isOutput) {
		return fmt.Errorf("%s has no expected output", o.ID())
	}
	if o.Differs = o.firstWrong(o.Want) != ""; o.Differs && o.HasTag(suite.FullyMaskedRows) {
		return o.excuseMaskedRows()
	}
	if o.isSlow() && !o.Differs && o.Group == probe.ExtremeGroup { // its stages are large, and locate nothing
		maps.DeleteFunc(o.Tensors, func(name string, _ tensor.Tensor[float64]) bool { return suite.Expected{Name: name}.IsStage() })
	}
	return nil
}

// takeWorstWay makes the output the one that is furthest from PyTorch's, if the ways differ by more than rounding.
func (o *Observation) takeWorstWay() {
	distance := func(got []float64) float64 {
		if want := o.wantOutput().Value.Data; len(got) == len(want) && !floats.HasNaN(got) {
			return floats.Distance(got, want, 2)
		}
		return math.Inf(1)
	}
	for _, way := range slices.Sorted(maps.Keys(o.Others)) {
		if first, other := o.Output().Data, o.Others[way][suite.Output].Data; Gap(other, first) > o.Threshold() && distance(other) > distance(first) {
			maps.Copy(o.Tensors, o.Others[way])
		}
	}
	o.Others = nil
}

func (o *Observation) nearlyPasses() bool {
	if o.Config.IsHalf() {
		diff, threshold := o.against(o.wantOutput())
		return diff < o.nearMiss()*threshold
	}
	return !o.isSlow() && o.error() < o.nearMiss()*o.nearMiss()*o.Threshold()
}

// expectOnce sets Want, unless that is done already.
func (o *Observation) expectOnce() error {
	o.expecting.Lock()
	defer o.expecting.Unlock()
	if o.Want == nil {
		o.Want = o.Expected
	}
	if len(o.Want) > 0 {
		return nil
	}
	defer o.release()
	o.measuredOnce = !o.Config.IsHalf() || o.isSlow()
	return o.expect(o.measuredOnce)
}

// expect takes the expected values from the spec.
func (o *Observation) expect(quick bool) (err error) {
	if err := o.load(); err != nil {
		return err
	}
	o.Want, err = spec.Expect(o.model(), spec.Options{Gradients: true}, quick)
	if err == nil && !o.Config.IsHalf() {
		o.Want[0].OwnError = max(o.Want[0].OwnError, o.leastError, o.leastShare*tolerance.Largest(o.Want[0].Value.Data))
	}
	return err
}

// excuseMaskedRows leaves out whatever a fully masked row reaches, which includes every gradient.
func (o *Observation) excuseMaskedRows() error {
	if err := o.load(); err != nil {
		return err
	}
	reach, err := spec.Run(o.model(), spec.Options{EmptyRow: math.NaN()})
	if err != nil {
		return fmt.Errorf("%s: %w", o.ID(), err)
	}
	o.Unjudged = list.Map(reach.Tensors[suite.Output].Data, math.IsNaN)
	o.Want = []suite.Expected{o.wantOutput()}
	o.Skipped = o.Output().Absent() || !slices.Contains(o.Unjudged, false)
	o.Differs = !o.Skipped && o.firstWrong(o.Want) != ""
	return nil
}

// firstWrong returns the first of the output and gradients that the reply does not match, or "".
func (o *Observation) firstWrong(expected []suite.Expected) string {
	return list.First(expected, func(want suite.Expected) bool { return !want.IsStage() && !o.passes(want) }).Name
}

func (o *Observation) passes(want suite.Expected) bool {
	diff, threshold := o.against(want)
	return diff <= threshold
}

// against returns the reply's worst difference from a tensor, and its threshold. It is NaN if the shapes differ.
func (o *Observation) against(want suite.Expected) (diff, threshold float64) {
	got := o.Tensors[want.Name]
	if !got.Shape.Equal(want.Value.Shape) || len(got.Data) != len(want.Value.Data) {
		return math.NaN(), 0
	}
	if want.Name == suite.Output {
		got = o.Judged()
	}
	_, diff, threshold = want.Worst(got.Data)
	return diff, threshold
}

// Judged returns the output, with the expected values wherever it is not judged.
func (o *Observation) Judged() tensor.Tensor[float64] {
	output := o.Output()
	if o.Unjudged == nil || len(output.Data) != len(o.Unjudged) {
		return output
	}
	output, want := output.Clone(), o.wantOutput().Value.Data
	for i, unjudged := range o.Unjudged {
		if unjudged {
			output.Data[i] = want[i]
		}
	}
	return output
}

func (o *Observation) unjudged(i int) bool { return i < len(o.Unjudged) && o.Unjudged[i] }

// load reads the case for the spec. It must succeed before model is called.
func (o *Observation) load() (err error) {
	if o.loaded == nil {
		c := *o.Case
		c.Config.Gradients = c.Config.Gradients && o.counts && !probe.IsHard(o.Case)
		if o.narrow {
			c.Config.DType = suite.Float32
		}
		o.loaded, err = o.loader.Load(&c)
		o.work = max(o.work, int(o.cost)/8)
	}
	return err
}

// model returns the case as the spec takes it. A slow case is large too, so it is read again each time.
func (o *Observation) model() *spec.Case {
	if err := o.load(); err != nil {
		return &spec.Case{Config: o.Config, Model: o.Config.Model()} // its file has gone since, and the spec will say what it lacks
	}
	loaded := o.loaded
	if o.isSlow() {
		o.loaded = nil
	}
	return loaded
}

// prepare readies the observation for a search.
func (o *Observation) prepare(narrow bool) error {
	if o.narrow = narrow && o.Config.DType == suite.Float64; o.narrow {
		o.loaded = nil
	}
	if o.outcomes = map[string]*outcome{}; o.isSlow() && len(o.Expected) == 0 {
		return nil
	}
	return o.load()
}

// visit returns the sites that the case comes to under some changes, in order.
func (o *Observation) visit(set fault.Set) []spec.Site {
	sites, _, _ := o.run(set)
	return sites
}

// run runs the spec under some changes, and notes the sites that it comes to.
func (o *Observation) run(set fault.Set) ([]spec.Site, *spec.Result, error) {
	sites := make([]spec.Site, 0, max(len(o.sites), 48))
	result, err := spec.Run(o.model(), spec.Options{Change: func(site spec.Site, usual *spec.Steps) *spec.Steps {
		sites = append(sites, site)
		return set.Apply(site, usual)
	}})
	if err == nil {
		o.work = result.Work
	}
	return sites, result, err
}

// reachedBy reports whether a change can act in this case. Changes may bring in norms, but no other site.
func (o *Observation) reachedBy(c fault.Change) bool {
	if o.Silences(c.Site) {
		return false
	}
	if o.sites == nil {
		o.sites = o.visit(nil)
	}
	for i := range o.sites {
		if site := &o.sites[i]; site.Kind == c.Site.Kind && (site.Kind == spec.AtNorm || c.Reaches(*site)) {
			return true
		}
	}
	return false
}

// key is the same for two sets that act alike in this case. It is empty for a set that does not act at all.
func (o *Observation) key(set fault.Set) string {
	var key []byte
	for _, c := range set {
		if o.reachedBy(c) {
			key = binary.AppendUvarint(key, uint64(c.Form.Rank())<<32|uint64(c.Site.Traits))
			key = binary.AppendUvarint(key, math.Float64bits(c.Value))
			key = append(append(append(append(key, c.Site.Scope...), c.Site.Stage...), c.Site.Name...), 0)
		}
	}
	return string(key)
}
