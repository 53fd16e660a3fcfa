package subprocess

import (
	"context"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/tools/internal/scratch"
)

// A Turn is some cases, written out for a program to answer.
type Turn struct {
	Cases []*suite.Case
	// Dirs has each case's folder. They are all that Folder holds, and Root is for anything else.
	Dirs         []string
	Folder, Root string

	indices []int // among all the cases
	remove  func()
	err     error
}

// InTurns writes the cases out and has them answered, at most mostBytes of weights at a time, unless one case has more.
// Each turn is written while the one before it is answered. An error comes with the answers so far.
func InTurns(ctx context.Context, cases []*suite.Case, mostBytes int64, answer func(*Turn) ([]conformance.Answer, error)) ([]conformance.Answer, error) {
	ctx, stop := context.WithCancel(ctx)
	written := make(chan *Turn)
	go func() {
		defer close(written)
		for _, indices := range inTurns(cases, mostBytes) {
			written <- writeTurn(ctx, cases, indices)
		}
	}()
	defer func() {
		stop()
		for unanswered := range written {
			unanswered.remove()
		}
	}()

	answers := make([]conformance.Answer, len(cases))
	for turn := range written {
		var given []conformance.Answer
		if turn.err == nil {
			given, turn.err = answer(turn)
		}
		for n, answer := range given {
			answers[turn.indices[n]] = answer
		}
		if turn.remove(); turn.err != nil {
			return answers, turn.err
		}
	}
	return answers, nil
}

// inTurns divides the cases' indices. Cases with the same weights stay together, and each turn keeps their order.
func inTurns(cases []*suite.Case, mostBytes int64) [][]int {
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
	for _, turn := range turns {
		slices.Sort(turn)
	}
	return turns
}

func writeTurn(ctx context.Context, cases []*suite.Case, indices []int) *Turn {
	root, remove, err := scratch.New()
	if err != nil {
		return &Turn{remove: func() {}, err: err}
	}
	t := &Turn{Root: root, Folder: filepath.Join(root, "cases"), indices: indices}
	t.remove = func() { removeAtOnce(t.Dirs); remove() }
	for _, i := range indices {
		t.Cases = append(t.Cases, cases[i])
	}
	var names []string
	names, t.err = writeCases(ctx, t.Folder, t.Cases)
	for _, name := range names {
		t.Dirs = append(t.Dirs, filepath.Join(t.Folder, name))
	}
	return t
}

// removeAtOnce deletes many folders side by side, since some disks make each deletion wait.
func removeAtOnce(dirs []string) {
	const atOnce = 32
	var group errgroup.Group
	group.SetLimit(atOnce)
	for _, dir := range dirs {
		group.Go(func() error { return os.RemoveAll(dir) })
	}
	_ = group.Wait() // what is left is tried again with the root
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
