package diagnose

import (
	"math"
	"slices"
	"strconv"

	"gonum.org/v1/gonum/floats"
	"gonum.org/v1/gonum/mat"

	"github.com/torchparity/torchparity/conformance/internal/fault"
	"github.com/torchparity/torchparity/conformance/internal/list"
	"github.com/torchparity/torchparity/conformance/internal/probe"
	"github.com/torchparity/torchparity/conformance/internal/spec"
	"github.com/torchparity/torchparity/conformance/internal/tolerance"
)

// fitting finds the values of some changes in a set, such as an eps. The changes in each of free share one value.
type fitting struct {
	*search
	observations []*Observation
	base         fault.Set
	free         []fault.Set

	values    []float64
	residuals []float64
	loss      float64
}

// fit returns the set with the values that best match the observations. The value of free[0] starts from
// its form's guesses, and the others from where they are.
func (s *search) fit(observations []*Observation, set fault.Set, free ...fault.Set) fault.Set {
	f := s.fitting(observations, set, free)
	guesses := free[0][0].Form.Guesses
	first := f.offerFirst(guesses[0])
	if f.offerFirst(guesses[len(guesses)-1]) == first || f.residuals == nil {
		return f.set(f.values) // the value has no effect here
	}
	f.loss = math.Inf(1) // of fills that match equally, the lowest should win: other cases rarely rule it out
	if free[0][0].Form.Whole {
		f.count(guesses)
		return f.set(f.values)
	}
	low, high := f.scan(guesses)
	// A value that is being revised is known to matter, so it is worth a closer scan even if no guess did better.
	if f.descend(); !f.matches(1) && (f.loss < first || len(observations) > 1) {
		// Where a fill flips rows from one key to another, the loss falls in steps with no slope to follow.
		rounds, points := 1, 5
		if kind := free[0][0].Site.Kind; kind == spec.AtMask || kind == spec.AtOwnMask {
			rounds, points = 4, 14
		}
		for ; rounds > 0 && !f.matches(1); rounds-- {
			low, high = f.scan(floats.Span(make([]float64, points), low, high))
		}
		f.descend()
	}
	return f.finish()
}

// count finds a whole value for free[0]: the best guess, and then ever smaller steps to either side of it.
func (f *fitting) count(guesses []float64) {
	// Of values that act alike, such as windows longer than the case, the smallest is kept.
	takes := func(value float64) bool {
		if f.offerFirst(value) != f.loss || f.residuals == nil {
			return false
		}
		f.values[0] = min(f.values[0], max(math.Round(value), guesses[0]))
		return true
	}
	found := func() bool {
		// In half precision the neighbours of a value match too, so the best is sought where that is cheap.
		o := f.observations[0]
		return f.loss <= float64(len(f.residuals)) && (!o.Config.IsHalf() || o.isSlow())
	}
	if o := f.observations[0]; f.free[0][0].Form.Fades {
		// A window spares the rows before its length. It may spare a few more, where the keys that it hides count for little.
		spared := float64(o.lastRightRow() + 1)
		below, _ := slices.BinarySearch(guesses, spared)
		for _, value := range []float64{spared, spared - 1, spared - 2, guesses[max(below-1, 0)]} {
			if spared > 1 && takes(value) && found() {
				return
			}
		}
		if o.isSlow() {
			return
		}
	}
	for _, guess := range slices.Backward(guesses) {
		if !takes(guess) && found() {
			return
		}
	}
	for step := f.values[0] / 2; step >= 1 && !found() && !f.spent(); step /= 2 {
		if from := f.values[0]; !takes(from - step) {
			takes(from + step)
		}
	}
}

// refit is fit for values that are near already.
func (s *search) refit(o *Observation, set fault.Set, free []fault.Set) fault.Set {
	f := s.fitting([]*Observation{o}, set, free)
	if f.offer(f.values); f.residuals != nil {
		f.descend()
	}
	return f.finish()
}

func (s *search) fitting(observations []*Observation, set fault.Set, free []fault.Set) *fitting {
	values := list.Map(free, func(group fault.Set) float64 { return list.First(set, group.Holds).Value })
	return &fitting{search: s, observations: observations, base: set, free: free, values: values, loss: math.Inf(1)}
}

func (f *fitting) finish() fault.Set {
	if f.matches(1) {
		f.simplify()
	}
	return f.set(f.values)
}

func (f *fitting) set(values []float64) fault.Set {
	set := slices.Clone(f.base)
	for i, c := range set {
		if group := slices.IndexFunc(f.free, func(group fault.Set) bool { return group.Holds(c) }); group >= 0 {
			set[i].Value = values[group]
		}
	}
	return set
}

// measure returns each difference from the replies, in thresholds, or nil if there is no comparing them.
func (f *fitting) measure(values []float64) []float64 {
	var residuals []float64
	set := f.set(values)
	for _, o := range f.observations {
		p := o.predict(set)
		f.budget -= p.work
		got, threshold := o.Output(), max(o.Threshold(), 1e-300)
		if got.Absent() || !got.Shape.Equal(p.Shape) {
			return nil
		}
		want := o.wantOutput()
		for i, value := range got.Data {
			if want.Half && len(got.Data) == len(want.Shares) {
				threshold = want.Threshold(i) / tolerance.ElementMargin
			}
			residual := (p.Data[i] - value) / threshold
			if o.unjudged(i) || !finite(value) || !finite(p.reach[i]) && finite(p.Data[i]) {
				residual = 0
			}
			residuals = append(residuals, residual)
		}
	}
	return residuals
}

// offer keeps the values if they are the best so far, and returns their loss.
func (f *fitting) offer(values []float64) float64 {
	for i, value := range values {
		guesses := f.free[i][0].Form.Guesses
		if values[i] = min(max(value, guesses[0]), guesses[len(guesses)-1]); f.free[i][0].Form.Whole {
			values[i] = math.Round(values[i])
		}
	}
	residuals := f.measure(values)
	loss := floats.Dot(residuals, residuals)
	if residuals == nil || math.IsNaN(loss) {
		return math.Inf(1)
	}
	if loss < f.loss {
		f.values, f.residuals, f.loss = values, residuals, loss
	}
	return loss
}

func (f *fitting) offerFirst(value float64) float64 {
	return f.offer(append([]float64{value}, f.values[1:]...))
}

func (f *fitting) matches(share float64) bool { return f.within(f.values, share) }

// within reports whether some values match within a share of the threshold, and no worse than the best so far.
func (f *fitting) within(values []float64, share float64) bool {
	set, best := f.set(values), f.set(f.values)
	return !slices.ContainsFunc(f.observations, func(o *Observation) bool {
		t := f.try(o, set)
		return t.excess > share || t.quality(1) < f.try(o, best).quality(1)
	})
}

// descend takes Gauss-Newton steps while they cut the loss. The true cause fits exactly, so near it they cut it fast.
func (f *fitting) descend() {
	const mostSteps = 12
	for range mostSteps {
		before, slopes := f.loss, mat.NewDense(len(f.residuals), len(f.values), nil)
		steps := make([]float64, len(f.values))
		for i, value := range f.values {
			moved := slices.Clone(f.values)
			if steps[i] = max(1e-6*math.Abs(value), 1e-15); f.free[i][0].Form.Whole {
				steps[i] = 1
			}
			moved[i] += steps[i]
			residuals := f.measure(moved)
			if len(residuals) != len(f.residuals) {
				return
			}
			floats.Sub(residuals, f.residuals)
			slopes.SetCol(i, residuals)
		}
		var solution mat.VecDense
		if len(f.residuals) < len(f.values) || solution.SolveVec(slopes, mat.NewVecDense(len(f.residuals), f.residuals)) != nil {
			return
		}
		floats.Mul(steps, solution.RawVector().Data)
		start := f.values
		for _, share := range []float64{1, 0.4} {
			if f.offer(floats.AddScaledTo(make([]float64, len(start)), start, -share, steps)) < before {
				break
			}
		}
		if f.loss > 0.8*before {
			return
		}
	}
}

// scan tries rising values for free[0], and returns the two on either side of the best ones.
func (f *fitting) scan(values []float64) (low, high float64) {
	losses := list.Map(values, f.offerFirst)
	least := slices.Min(losses)
	first := slices.IndexFunc(losses, func(loss float64) bool { return loss <= least*(1+1e-6) })
	last := first
	for last+1 < len(losses) && losses[last+1] <= least*(1+1e-6) {
		last++
	}
	if first == 0 && last > 0 { // all low values act alike, so a better one can lie only where they stop doing so
		first = last + 1
	}
	return values[max(first-1, 0)], values[min(last+1, len(values)-1)]
}

// simplify replaces each value by the shortest decimal that matches about as well: people write those.
func (f *fitting) simplify() {
	share, kept := f.observations[0].tight(), f.keepsAll(f.set(f.values))
	if !f.matches(share) {
		share = 1
	}
	for i, value := range f.values {
		candidates := []float64{0, math.Copysign(math.Pow(10, math.Round(math.Log10(math.Abs(value)))), value)}
		for digits := range 12 {
			short, _ := strconv.ParseFloat(strconv.FormatFloat(value, 'e', digits, 64), 64)
			candidates = append(candidates, short)
		}
		for _, candidate := range slices.Compact(candidates) {
			values := slices.Clone(f.values)
			values[i] = candidate
			if (candidate != 0 || f.free[i][0].Form.Guesses[0] <= 0) && f.within(values, share) && f.fitsAsWell(values) && (!kept || f.keepsAll(f.set(values))) {
				f.values = values
				break
			}
		}
	}
}

// fitsAsWell reports whether some values are no further from the best ones than rounding could put them. Half precision
// needs this, since its thresholds let a far value match.
func (f *fitting) fitsAsWell(values []float64) bool {
	if !f.observations[0].Config.IsHalf() {
		return true
	}
	residuals := f.measure(values)
	return floats.Dot(residuals, residuals) <= 1.1*f.loss+1e-3*float64(len(residuals))
}

// lastRightRow returns the last position at which every example's output is PyTorch's, or -1.
func (o *Observation) lastRightRow() int {
	got, want, size := o.Output(), o.wantOutput().Value, probe.SizeOf(o.Case)
	if len(got.Shape) != 3 || !got.Shape.Equal(want.Shape) {
		return -1
	}
	threshold := func(int) float64 { return o.Threshold() }
	if expected := o.wantOutput(); expected.Half {
		threshold = func(i int) float64 { return expected.Threshold(i) / 2 }
	}
	right := slices.Repeat([]bool{true}, size.Length)
	for i, value := range got.Data {
		position := i / got.Shape[2] % size.Length
		if !o.Config.BatchFirst {
			position = i / got.Shape[2] / size.Batch
		}
		right[position] = right[position] && math.Abs(value-want.Data[i]) <= threshold(i)
	}
	for position, isRight := range slices.Backward(right) {
		if isRight {
			return position
		}
	}
	return -1
}
