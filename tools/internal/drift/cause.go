package drift

import (
	"cmp"
	"fmt"
	"math"
	"regexp"
	"slices"
	"strings"
)

// effect is one case's part in a cause.
type effect struct {
	span
	older, newer *outcome // with their stages
	stage        string
}

// cause is the changes between two versions that look alike: the same symptom, starting in the same
// operation or with the same error.
type cause struct {
	good, bad int
	level     level
	effects   []effect
}

// causes groups the spans, oldest first, and then behaviour before rounding and common before rare.
func (b *bisection) causes(spans []span) []*cause {
	type place struct {
		good, bad int
		level     level
		operation string
	}
	effects := make([]effect, len(spans))
	suspects := make([][]string, len(spans))
	votes := map[place]int{}
	for i, span := range spans {
		effects[i] = effect{span: span, older: b.columns[span.from].staged[span.index], newer: b.columns[span.bad].staged[span.index]}
		suspects[i] = effects[i].suspects()
		votes[place{span.good, span.bad, span.level, operation(suspects[i][len(suspects[i])-1])}]++
	}

	var causes []*cause
	bySignature := map[string]*cause{}
	for i, effect := range effects {
		// A faint change crosses the threshold late in a few cases. Those go where most cases point.
		effect.stage = slices.MaxFunc(suspects[i], func(a, b string) int {
			return cmp.Compare(votes[place{effect.good, effect.bad, effect.level, operation(a)}],
				votes[place{effect.good, effect.bad, effect.level, operation(b)}])
		})
		signature := fmt.Sprint(effect.good, effect.bad, effect.level, effect.signature())
		if bySignature[signature] == nil {
			bySignature[signature] = &cause{good: effect.good, bad: effect.bad, level: effect.level}
			causes = append(causes, bySignature[signature])
		}
		bySignature[signature].effects = append(bySignature[signature].effects, effect)
	}
	causes = splitKnown(causes, b.subjects)
	slices.SortStableFunc(causes, func(a, b *cause) int {
		return cmp.Or(a.bad-b.bad, int(b.level-a.level), len(b.effects)-len(a.effects))
	})
	return causes
}

// splitKnown parts the known disagreements, most of which look alike: they move attention. A change that
// reaches an ordinary case too is a wider one, and stays whole.
func splitKnown(causes []*cause, subjects []subject) []*cause {
	var split []*cause
	for _, whole := range causes {
		isOrdinary := func(e effect) bool { return !slices.Contains(knownGroups, subjects[e.index].group) }
		if whole.level == rounding || slices.ContainsFunc(whole.effects, isOrdinary) {
			split = append(split, whole)
			continue
		}
		for _, group := range knownGroups {
			part := *whole
			part.effects = slices.DeleteFunc(slices.Clone(whole.effects), func(e effect) bool { return subjects[e.index].group != group })
			if len(part.effects) > 0 {
				split = append(split, &part)
			}
		}
	}
	return split
}

// suspicious is the share of its threshold that a stage must have moved to be taken for the start of a
// change of behaviour. Rounding between releases stays well below it.
const suspicious = 0.25

// suspects returns the first stage that moved as far as the result did, after any that came close.
func (e effect) suspects() []string {
	if e.symptom == startsRaising || e.symptom == stopsRaising {
		return []string{cmp.Or(e.older.raisedAt, e.newer.raisedAt)}
	}
	var suspects []string
	for _, a := range e.older.stages {
		b, found := find(e.newer.stages, a.name)
		if !found || !a.Shape.Equal(b.Shape) { // releases lay their intermediates out differently
			continue
		}
		switch change := compareValues(a, b, sharedOwnError(a, b)); {
		case change.level >= e.level:
			return append(suspects, a.name)
		case change.maxDiff > suspicious*change.threshold:
			suspects = append(suspects, a.name)
		}
	}
	return append(suspects, e.tensor)
}

var (
	numbers = regexp.MustCompile(`\d+`)
	// classPrefix is how Python, from 3.10 on, says whose method an error is about.
	classPrefix = regexp.MustCompile(`^(\w+: )\w+\.(\w+\(\))`)
)

// operation is what a stage computes, wherever it sits: norm1 and layers.2.norm3 are both "norm".
func operation(stage string) string {
	switch name := numbers.ReplaceAllString(stage[strings.LastIndex(stage, ".")+1:], ""); name {
	case "self_attn", "multihead_attn", "context":
		return "attention"
	case "q", "k", "v", "linear_gate", "router", "head":
		return "linear"
	default:
		return name
	}
}

func (e effect) signature() string {
	switch e.symptom {
	case startsRaising, stopsRaising:
		message := classPrefix.ReplaceAllString(e.older.raised+e.newer.raised, "$1$2")
		return fmt.Sprint(e.symptom, e.newer.wrong(), numbers.ReplaceAllString(message, ""))
	case becomesNaN: // what gives wrong numbers in one case gives NaN in the next
		return fmt.Sprint(moves, operation(e.stage))
	default:
		return fmt.Sprint(e.symptom, operation(e.stage))
	}
}

// headline says what changed, in words that also hold for other tensors of the same shapes.
func (e effect) headline() string {
	switch e.symptom {
	case startsRaising:
		return fmt.Sprintf("A result became an error (%s).", strings.TrimRight(e.newer.raised, ". "))
	case stopsRaising:
		return fmt.Sprintf("An error (%s) became a result.", strings.TrimRight(e.older.raised, ". "))
	case leavesNaN:
		return fmt.Sprintf("NaN in %s became numbers.", e.tensor)
	case becomesNaN:
		return fmt.Sprintf("Numbers in %s became NaN.", e.tensor)
	case reshapes:
		return fmt.Sprintf("%s was %s, and is now %s.", e.tensor, shapeOf(e.older, e.tensor), shapeOf(e.newer, e.tensor))
	default:
		return fmt.Sprintf("A change of %s in %s, which starts at %s.", e.level, e.tensor, e.stage)
	}
}

// summary says what changed in this case, by how much, and which side is right.
func (e effect) summary() string {
	text := e.headline()
	if e.symptom == moves {
		text = fmt.Sprintf("%s moved by %.2g, where rounding explains up to %.2g.", e.tensor, e.maxDiff, e.threshold)
	}
	if e.from != e.good {
		text += " It got there in several steps, each within the threshold."
	}
	switch {
	case e.level == rounding || e.symptom == startsRaising:
	case math.IsNaN(e.newer.wrongBy):
		text += " It now disagrees about NaN with the same version's plain path in float64."
	case e.newer.wrong():
		text += fmt.Sprintf(" It is silently wrong: %.2g away from the same version's plain path with every tensor in float64.", e.newer.wrongBy)
	case e.older.wrong():
		text += " It now agrees with the plain path in float64, which it did not before."
	}
	return text
}

func shapeOf(o *outcome, name string) string {
	if value, found := find(o.results, name); found {
		return "of shape " + value.Shape.String()
	}
	return "absent"
}
