// Package drift finds the PyTorch versions that changed a result, and the stage where they did.
//
// Every version replays the same stored tensors behind the candidate protocol, or runs the user's script.
// The search halves each interval whose ends differ, so it installs only the versions that it needs, and
// reports each change that it meets once, however many cases it moved.
package drift

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/dustin/go-humanize/english"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/suite"
)

// Path is the way through PyTorch's layers.
type Path string

// The paths.
const (
	// Plain is what runs while gradients are on, and is the reference.
	Plain Path = "plain"
	// Fused is what runs under eval() and no_grad(), wherever PyTorch has a kernel for the whole layer.
	Fused Path = "fused"
	// Both compares Plain with Fused inside a single version.
	Both Path = "both"
)

// The defaults of Options.
const (
	DefaultTrials  = 2
	DefaultTimeout = 10 * time.Minute
)

// Options say what to compare. Only Versions, and one of Cases and Script, are needed.
type Options struct {
	// Versions are oldest first.
	Versions []Version
	// Cases need no expected values. BuiltinCases returns the usual ones.
	Cases []*suite.Case
	// Module is the JSON with which Python builds the reference module that Cases were recorded from, if they were.
	Module string
	// Script is a Python file that saves tensors to the path in sys.argv[1].
	Script string

	Path   Path   // Plain by default
	Device string // "cpu" by default, or "cuda"
	// Bitwise looks for changes of rounding as well as of behaviour.
	Bitwise bool
	// All runs every version, and so also finds a change that was undone before the last one.
	All bool
	// Trials is how often a new outcome is computed before it is believed. Each side of a
	// boundary is run once more than that.
	Trials int
	// Timeout is how long a script may run, or a version may go without answering a case.
	Timeout time.Duration
	// Reproducers is the folder for the scripts that reproduce each change. If it is empty, they are only
	// in the Report.
	Reproducers string
	// Log is told of each trial.
	Log io.Writer
}

// workload is what each version runs.
type workload func(ctx context.Context, s *side, cases []int, why purpose) ([]*outcome, error)

// subject is a case as the report knows it.
type subject struct {
	name, group string
	stored      *suite.Case // nil for a script
}

// bisection is one call of Bisect. It visits as few versions as it can. Each visit runs every case, so one install
// narrows all the changes at once, and a change that is undone later is followed up as soon as any visit falls inside it.
type bisection struct {
	Options
	sides    []*side
	subjects []subject
	workload workload

	sought   level     // the smallest difference that counts
	columns  []*column // by version; nil until visited
	compared map[[3]int]change
}

// Bisect compares the versions. The verdict is a failure if a result changed, and an error if too little
// was steady to tell. A returned error means that one of the ends could not be run.
func Bisect(ctx context.Context, options Options) (*conformance.Report, error) {
	options.Path, options.Device = cmp.Or(options.Path, Plain), cmp.Or(options.Device, "cpu")
	options.Trials, options.Timeout = cmp.Or(options.Trials, DefaultTrials), cmp.Or(options.Timeout, DefaultTimeout)
	if err := options.validate(); err != nil {
		return nil, err
	}
	b := &bisection{Options: options, workload: options.replay}
	for _, version := range options.Versions {
		b.sides = append(b.sides, &side{Version: version, fused: options.Path == Fused})
	}
	if options.Path == Both {
		b.sides[0].suffix = " plain"
		b.sides = append(b.sides, &side{Version: options.Versions[0], fused: true, suffix: " fused"})
	}
	if options.Script != "" {
		b.subjects = []subject{{name: options.Script, group: "script"}}
		b.workload = script{file: options.Script, timeout: options.Timeout}.run
	}
	for _, c := range options.Cases {
		b.subjects = append(b.subjects, subject{name: c.ID(), group: cmp.Or(c.Group, c.Name), stored: c})
	}
	return b.bisect(ctx)
}

func (o Options) validate() error {
	switch {
	case o.Path != Plain && o.Path != Fused && o.Path != Both:
		return fmt.Errorf("--path is plain, fused or both, not %q", o.Path)
	case o.Device != "cpu" && o.Device != "cuda":
		return fmt.Errorf("--device is cpu or cuda, not %q", o.Device)
	case o.Path == Both && len(o.Versions) != 1:
		return errors.New("--path both compares the two paths inside one version: give one --python, or one release in --versions")
	case o.Path != Both && len(o.Versions) < 2:
		return errors.New("there must be at least two versions to compare; --path both compares the two paths of a single one")
	case o.Trials < 2:
		return errors.New("--trials is at least 2, since one trial cannot tell a change from noise")
	case o.Script != "" && (len(o.Cases) > 0 || o.Path != Plain):
		return errors.New("a script makes its own tensors and chooses its own path, so it takes neither cases nor --path")
	case o.Module != "" && o.Device != "cpu":
		return errors.New("a reference module is run on the CPU only")
	case o.Script != "":
		return checkScript(o.Script)
	}
	return checkCases(o.Cases)
}

func (b *bisection) bisect(ctx context.Context) (*conformance.Report, error) {
	b.sought, b.columns, b.compared = behaviour, make([]*column, len(b.sides)), map[[3]int]change{}
	if b.Bitwise {
		b.sought = rounding
	}
	spans, err := b.find(ctx)
	if err != nil {
		return nil, err
	}
	return b.report(ctx, spans)
}

// run makes one trial in a process of its own, and returns an outcome for each of the cases.
// An error means that the version is of no use.
func (b *bisection) run(ctx context.Context, version int, cases []int, why purpose) ([]*outcome, error) {
	side := b.sides[version]
	started := time.Now()
	outcomes, err := b.workload(ctx, side, cases, why)
	what := count(len(cases), "case")
	if b.Script != "" {
		what = "the script"
	}
	switch {
	case ctx.Err() != nil:
	case err != nil:
		b.logf("Cannot use %s", side.name())
	default:
		did := map[purpose]string{measuring: "Ran", repeating: "Repeated", tracing: "Traced"}[why]
		b.logf("%s %s under %s in %.1fs", did, what, side.name(), time.Since(started).Seconds())
	}
	return outcomes, err
}

func (b *bisection) logf(format string, args ...any) {
	if b.Log != nil {
		fmt.Fprintf(b.Log, format+"\n", args...)
	}
}

func count(n int, noun string) string { return fmt.Sprint(n, " ", english.PluralWord(n, noun, "")) }
