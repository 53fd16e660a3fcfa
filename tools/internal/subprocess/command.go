package subprocess

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/suite"
)

// DefaultTimeout is how long a program may go without answering a further case.
const DefaultTimeout = time.Minute

const (
	// A program that crashes is started again on the cases that are left, for at most restartBudget.
	restartBudget = 10 * time.Second
	// One that has crashed this often without a single answer is taken not to start at all.
	maxBlankCrashes = 4
	// It is started again for each further mostWeightBytes, so that a review does not fill the disk.
	mostWeightBytes = 3 << 30
)

var errHung = errors.New("hung")

// Command is a program under test. It is run with a folder of cases as its last argument.
type Command struct {
	Args []string
	Env  []string // KEY=value entries, added to the caller's environment
	// Timeout is how long the program may go without answering a further case. Zero means DefaultTimeout.
	Timeout time.Duration
	Log     io.Writer // if set, gets a copy of all that the program prints

	works atomic.Bool // it has answered before, so silence is about the cases and not about the program
}

// Run implements conformance.Implementation. A crash fails the case that caused it, and the program is started
// again for the others. A hang is an error, and so is a program that answers nothing or fails after its last answer.
func (c *Command) Run(ctx context.Context, cases []*suite.Case) ([]conformance.Answer, error) {
	if len(c.Args) == 0 {
		return nil, errors.New("no command to run")
	}
	return InTurns(ctx, cases, mostWeightBytes, func(turn *Turn) ([]conformance.Answer, error) {
		r := &run{command: c, Turn: turn, answers: make([]conformance.Answer, len(turn.Cases))}
		err := r.answerAll(ctx)
		return r.answers, err
	})
}

// run is the answering of one turn. It refers to a case by its index, and keeps Dirs at where each lies now.
type run struct {
	*Turn
	command *Command
	answers []conformance.Answer
}

// outcome is how one start of the program went.
type outcome struct {
	left  []int // the cases that it did not answer
	crash error // why it ended, if not by exiting with status 0
	tail  string
}

func (r *run) answerAll(ctx context.Context) error {
	all := make([]int, len(r.Cases))
	for i := range all {
		all[i] = i
	}
	first, err := r.start(ctx, r.Folder, all)
	if err != nil {
		return err
	}
	if first.crash != nil && len(first.left) > 0 {
		if err := r.restart(ctx, first); err != nil {
			return err
		}
	}

	someFailed := slices.ContainsFunc(r.answers, func(a conformance.Answer) bool { return a.Err != nil })
	switch {
	case len(first.left) > 0 && !r.command.works.Load():
		clear(r.answers)
		return r.failure(first, fmt.Errorf("answered none of %d cases, of which the first is %s (%w)",
			len(all), r.Cases[0].ID(), cmp.Or(first.crash, errors.New("exit status 0; it is given their folder as its last argument"))))
	case first.crash == nil || someFailed || len(first.left) > 0 && r.onlyExtreme(first.left):
		return nil
	case len(first.left) == 0:
		return r.failure(first, fmt.Errorf("answered every case, and then failed (%w)", first.crash))
	}
	// Every case went well on a second try, which must not hide the crash.
	r.answers[first.left[0]] = conformance.Answer{Log: first.tail,
		Err: fmt.Errorf("the program crashed (%w) before it answered this case, though not when started again", first.crash)}
	return nil
}

// restart runs what a crash left unanswered. Programs take cases in any order, so a case is blamed only for
// a crash in which it ran alone.
func (r *run) restart(ctx context.Context, last outcome) error {
	deadline := time.Now().Add(restartBudget)
	for crashes := 1; last.crash != nil && len(last.left) > 0; crashes++ {
		// An extreme case that is left unanswered would pass for a limit, and could hide a wrong answer.
		if time.Now().After(deadline) && !r.onlyExtreme(last.left) || crashes > maxBlankCrashes && !r.command.works.Load() {
			return nil
		}
		suspect, others := last.left[0], last.left[1:]
		alone, err := r.startAgain(ctx, []int{suspect})
		if err != nil {
			return err
		}
		if alone.crash != nil && len(alone.left) > 0 {
			r.answers[suspect].Err = fmt.Errorf("the program crashed on this case (%w)", alone.crash)
		}
		if len(others) == 0 {
			return nil
		}
		if last, err = r.startAgain(ctx, others); err != nil {
			return err
		}
	}
	return nil
}

// startAgain moves some cases into a folder of their own, and starts the program on that.
func (r *run) startAgain(ctx context.Context, some []int) (outcome, error) {
	folder, err := os.MkdirTemp(r.Root, "again-")
	if err != nil {
		return outcome{}, err
	}
	for _, i := range some {
		moved := filepath.Join(folder, filepath.Base(r.Dirs[i]))
		if err := os.Rename(r.Dirs[i], moved); err != nil {
			return outcome{}, err
		}
		r.Dirs[i] = moved
	}
	return r.start(ctx, folder, some)
}

// start runs the program once on a folder that holds the given cases, and reads their answers.
func (r *run) start(ctx context.Context, folder string, given []int) (o outcome, err error) {
	c, timeout := r.command, cmp.Or(r.command.Timeout, DefaultTimeout)
	running, stop := context.WithCancelCause(ctx)
	var watching sync.WaitGroup
	watching.Go(func() { r.watch(running, given, timeout, stop) })
	o.tail, err = Process{Args: append(slices.Clip(c.Args), folder), Env: c.Env, Log: c.Log}.Run(running)
	stop(nil)
	watching.Wait()

	o.left = r.unanswered(given)
	var hang error
	failure, started := errors.AsType[*Failure](err)
	switch {
	case ctx.Err() != nil:
		return o, context.Cause(ctx)
	case errors.Is(err, errHung):
		waiting := "without exiting"
		if len(o.left) > 0 {
			waiting = "with " + r.Cases[o.left[0]].ID() + " the first still to answer"
		}
		hang = r.failure(o, fmt.Errorf("timed out: it answered %d of %d cases, then went %v %s (--timeout allows longer)",
			len(given)-len(o.left), len(given), timeout, waiting))
	case started:
		o.crash = failure.Reason
	case err != nil:
		return o, err
	}
	if len(o.left) < len(given) {
		c.works.Store(true)
	}
	err = forEach(ctx, len(given), func(n int) error {
		i := given[n]
		r.answers[i] = ReadAnswer(r.Dirs[i], r.Cases[i])
		switch r.answers[i].Log = o.tail; {
		case !errors.Is(r.answers[i].Err, errNoAnswer):
		case hang != nil:
			r.answers[i] = conformance.Answer{}
		case o.crash != nil:
			r.answers[i].Err = fmt.Errorf("no answer: the program crashed first (%w)", o.crash)
		}
		return nil
	})
	return o, cmp.Or(hang, err)
}

// watch stops the program once it has gone for the timeout without a further answer.
func (r *run) watch(ctx context.Context, left []int, timeout time.Duration, stop context.CancelCauseFunc) {
	ticker := time.NewTicker(max(timeout/10, time.Millisecond))
	defer ticker.Stop()
	for progressed := time.Now(); ; {
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
		}
		if still := r.unanswered(left); len(still) < len(left) {
			left, progressed = still, time.Now()
		} else if time.Since(progressed) >= timeout {
			stop(errHung)
			return
		}
	}
}

func (r *run) onlyExtreme(some []int) bool {
	return !slices.ContainsFunc(some, func(i int) bool { return !r.Cases[i].HasTag(suite.Extreme) })
}

func (r *run) unanswered(given []int) []int {
	return slices.DeleteFunc(slices.Clone(given), func(i int) bool { return hasAnswer(r.Dirs[i]) })
}

func (r *run) failure(o outcome, reason error) error {
	return &Failure{Program: r.command.Args[0], Reason: reason, Tail: o.tail}
}
