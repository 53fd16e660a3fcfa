package subprocess

import (
	"maps"
	"slices"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/suite"
)

// InTurns answers the cases in a few calls of run, each with at most mostBytes of weights, unless one case has more.
// Cases with the same weights stay together, and all keep their order within a call.
func InTurns(cases []*suite.Case, mostBytes int64, run func([]*suite.Case) ([]conformance.Answer, error)) ([]conformance.Answer, error) {
	turns, bytes := [][]int{nil}, int64(0)
	for _, family := range families(cases) {
		var more int64
		for _, weight := range cases[family[0]].Weights {
			more += weight.Bytes()
		}
		if bytes > 0 && bytes+more > mostBytes {
			turns, bytes = append(turns, nil), 0
		}
		turns[len(turns)-1], bytes = append(turns[len(turns)-1], family...), bytes+more
	}

	answers := make([]conformance.Answer, len(cases))
	for _, turn := range turns {
		slices.Sort(turn)
		var some []*suite.Case
		for _, i := range turn {
			some = append(some, cases[i])
		}
		given, err := run(some)
		if err != nil {
			return nil, err
		}
		for n, i := range turn {
			answers[i] = given[n]
		}
	}
	return answers, nil
}

// families groups the indices of cases with the same weights, which are most of the bytes.
func families(cases []*suite.Case) (all [][]int) {
	for i, c := range cases {
		family := slices.IndexFunc(all, func(f []int) bool { return maps.Equal(cases[f[0]].Weights, c.Weights) })
		if family < 0 {
			family, all = len(all), append(all, nil)
		}
		all[family] = append(all[family], i)
	}
	return all
}
