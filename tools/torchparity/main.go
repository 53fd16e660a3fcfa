// Command torchparity checks Transformer blocks against PyTorch.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"runtime/debug"
	"slices"
	"strings"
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

// version is set by `make dist`. Other builds take theirs from the module.
var version string

func newRootCommand(out *output) *cobra.Command {
	cobra.EnableCommandSorting = false
	var showVersion bool
	root := &cobra.Command{
		Use:   "torchparity",
		Short: "Check a Transformer block against PyTorch",
		Long: `torchparity tells you whether a Transformer block equals PyTorch's, where it first differs, and why.

Exit status: 0 conforms or done, 1 differs, 2 could not run.`,
		Example: `  torchparity review block.py:Block
  torchparity review -- ./my-adapter
  torchparity bisect --good 2.0.0 --bad 2.14.1`,
		SilenceErrors: true,
		SilenceUsage:  true,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if !showVersion {
				return cmd.Help()
			}
			name := version
			if info, ok := debug.ReadBuildInfo(); ok && name == "" {
				name = info.Main.Version
			}
			return out.sayf(map[string]string{"version": name}, "torchparity %s\n", name)
		},
	}
	root.SetOut(out.stdout)
	root.SetErr(out.stderr)
	root.Flags().BoolVar(&showVersion, "version", false, "print the version")
	root.PersistentFlags().BoolVar(&out.json, "json", false, "print one JSON object and nothing else")
	root.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return fmt.Errorf("%w (see %s --help)", err, cmd.CommandPath())
	})

	plainHelp := root.HelpFunc()
	root.SetHelpFunc(func(cmd *cobra.Command, args []string) {
		var help strings.Builder
		cmd.SetOut(&help)
		plainHelp(cmd, args)
		_ = out.sayf(map[string]string{"help": help.String()}, "%s", &help)
	})

	for _, command := range commands {
		root.AddCommand(command(out))
	}
	return root
}

// newCompletionCommand stands in for cobra's own, which knows nothing of --json.
func newCompletionCommand(out *output) *cobra.Command {
	return &cobra.Command{
		Use:   "completion bash|zsh|fish|powershell",
		Short: "Print a shell completion script",
		Example: `  source <(torchparity completion bash)
  torchparity completion zsh > "${fpath[1]}/_torchparity"
  torchparity completion fish > ~/.config/fish/completions/torchparity.fish`,
		ValidArgs: []string{"bash", "zsh", "fish", "powershell"},
		Args:      cobra.MatchAll(cobra.ExactArgs(1), cobra.OnlyValidArgs),
		RunE: func(cmd *cobra.Command, args []string) error {
			root := cmd.Root()
			generate := map[string]func(io.Writer) error{
				"bash":       func(w io.Writer) error { return root.GenBashCompletionV2(w, true) },
				"zsh":        root.GenZshCompletion,
				"fish":       func(w io.Writer) error { return root.GenFishCompletion(w, true) },
				"powershell": root.GenPowerShellCompletionWithDesc,
			}[args[0]]
			var script strings.Builder
			if err := generate(&script); err != nil {
				return err
			}
			return out.sayf(map[string]string{"script": script.String()}, "%s", &script)
		},
	}
}

// settingsFlag adds --set to a command. Repeated flags add up, as if they were joined by commas.
func settingsFlag(cmd *cobra.Command, set *string, usage string) {
	cmd.Flags().Func("set", usage, func(more string) error {
		*set = strings.Trim(*set+","+more, ",")
		return nil
	})
}
