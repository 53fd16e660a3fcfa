// Command torchparity checks Transformer blocks against PyTorch.
package main

import (
	"context"
	"errors"
	"io"
	"os"
	"os/signal"
	"slices"
	"syscall"
	"time"

	"github.com/spf13/cobra"
)

// Exit statuses.
const (
	exitConforms    = 0
	exitDiffers     = 1
	exitCouldNotRun = 2
)

// errDiffers ends a command that ran to its end and has already reported a difference.
var errDiffers = errors.New("differs")

// commands are listed in the order that --help shows them.
var commands = []func(*output) *cobra.Command{
	newRunCommand,
	newReviewCommand,
	newInitCommand,
	newDiffCommand,
	newDumpCommand,
	newShrinkCommand,
	newInspectCommand,
	newConvertCommand,
	newBisectCommand,
	newCountCommand,
	newBenchCommand,
	newLabCommand,
	newEnvCommand,
	newCompletionCommand,
}

func main() {
	signals := []os.Signal{os.Interrupt, syscall.SIGTERM}
	// Children run in sessions of their own, so a closed terminal reaches them only through the context.
	if !signal.Ignored(syscall.SIGHUP) { // as it is under nohup
		signals = append(signals, syscall.SIGHUP)
	}
	ctx, stop := signal.NotifyContext(context.Background(), signals...)
	// Once the children have had time to end, a further Ctrl-C stops even a step that does not watch the context.
	context.AfterFunc(ctx, func() { time.AfterFunc(3*time.Second, stop) })
	status := execute(ctx, os.Args[1:], os.Stdout, os.Stderr)
	stop()
	os.Exit(status)
}

// execute runs one command line and returns its exit status.
func execute(ctx context.Context, args []string, stdout, stderr io.Writer) int {
	out := &output{stdout: stdout, stderr: stderr, started: time.Now()}
	root := newRootCommand(out)
	root.SetArgs(args)

	cmd, err := root.ExecuteContextC(ctx)
	switch {
	case err == nil:
		return exitConforms
	case errors.Is(err, errDiffers):
		return exitDiffers
	case ctx.Err() != nil:
		err = errors.New("interrupted")
	}
	out.json = out.json || asksForJSON(args)
	out.couldNotRun(ctx, cmd, err)
	return exitCouldNotRun
}

// asksForJSON finds --json on a command line that could not be parsed as far as that flag.
func asksForJSON(args []string) bool {
	if dash := slices.Index(args, "--"); dash >= 0 {
		args = args[:dash]
	}
	return slices.Contains(args, "--json") || slices.Contains(args, "--json=true")
}
