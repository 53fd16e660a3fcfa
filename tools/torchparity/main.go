// Command torchparity checks Transformer blocks against PyTorch.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"syscall"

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
	newEnvCommand,
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	status := execute(ctx, os.Args[1:], os.Stdout, os.Stderr)
	stop()
	os.Exit(status)
}

// execute runs one command line and returns its exit status.
func execute(ctx context.Context, args []string, stdout, stderr io.Writer) int {
	out := &output{stdout: stdout, stderr: stderr}
	root := &cobra.Command{
		Use:           "torchparity",
		Short:         "Check a Transformer block against PyTorch",
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	root.PersistentFlags().BoolVar(&out.json, "json", false, "print one JSON object and nothing else")
	for _, command := range commands {
		root.AddCommand(command(out))
	}
	root.SetArgs(args)
	root.SetOut(stdout)
	root.SetErr(stderr)

	switch err := root.ExecuteContext(ctx); {
	case err == nil:
		return exitConforms
	case errors.Is(err, errDiffers):
		return exitDiffers
	default:
		fmt.Fprintln(stderr, "torchparity:", err)
		return exitCouldNotRun
	}
}
