package main

import (
	"fmt"
	"io"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/spf13/cobra"

	"github.com/torchparity/torchparity/tools/internal/pyenv"
)

// cache is the user's cache of environments, which shows its progress.
func (o *output) cache() pyenv.Cache {
	return pyenv.Cache{Log: o.stderr, Busy: func() func() { return o.progress("installing", -1).Close }}
}

func newEnvCommand(out *output) *cobra.Command {
	list := func(*cobra.Command, []string) error { return listEnvironments(out) }
	cmd := &cobra.Command{
		Use:   "env",
		Short: "Show, fill or clear the cache of PyTorch environments",
		Long: "Commands that need PyTorch install it into a cache, one environment for each release.\n" +
			"TORCHPARITY_CACHE moves the cache, and TORCHPARITY_INSTALLER chooses the installer.",
		Example: "  torchparity env\n  torchparity env install 2.4.1\n  torchparity env clear",
		Args:    cobra.NoArgs,
		RunE:    list,
	}
	cmd.AddCommand(
		&cobra.Command{
			Use: "list", Short: "Show the cached environments", Example: "  torchparity env list",
			Args: cobra.NoArgs, RunE: list,
		},
		newEnvReleasesCommand(out),
		newEnvInstallCommand(out),
		newEnvClearCommand(out),
	)
	return cmd
}

func listEnvironments(out *output) error {
	var cache pyenv.Cache
	root, err := cache.Root()
	if err != nil {
		return err
	}
	environments, err := cache.List()
	if err != nil {
		return err
	}
	return out.show(map[string]any{"folder": root, "environments": environments}, func(w io.Writer) {
		if len(environments) == 0 {
			fmt.Fprintf(w, "No environment is cached in %s.\n", root)
			return
		}
		table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
		fmt.Fprintf(table, "%s\n\nname\tPyTorch\tinstaller\tfurther packages\n", root)
		for _, env := range environments {
			if !env.Complete {
				env.Torch = "(unfinished)"
			}
			fmt.Fprintf(table, "%s\t%s\t%s\t%s\n", env.Name, env.Torch, env.Installer, strings.Join(env.Packages, ", "))
		}
		table.Flush()
	})
}

func newEnvReleasesCommand(out *output) *cobra.Command {
	cache := out.cache()
	cmd := &cobra.Command{
		Use:     "releases",
		Short:   "List the PyTorch releases that can be installed, oldest first",
		Example: "  torchparity env releases --installer uv",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			releases, err := cache.Releases(cmd.Context(), false)
			if err != nil {
				return err
			}
			var names []string
			for _, release := range releases {
				names = append(names, release.String())
			}
			return out.sayf(map[string]any{"releases": names}, "%s\n", strings.Join(names, "\n"))
		},
	}
	installerFlag(cmd, &cache.Installer)
	return cmd
}

func newEnvInstallCommand(out *output) *cobra.Command {
	cache := out.cache()
	spec := pyenv.Spec{Torch: pyenv.Pinned}
	cmd := &cobra.Command{
		Use:     "install [VERSION]",
		Short:   "Install a PyTorch release (default " + pyenv.Pinned.String() + ") and print the path of its Python",
		Example: `  torchparity dump --out old --python "$(torchparity env install 2.4.1)"`,
		Args:    cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			if len(args) == 1 {
				if spec.Torch, err = pyenv.ParseVersion(args[0]); err != nil {
					return err
				}
			}
			env, err := cache.Ensure(cmd.Context(), spec)
			if err != nil {
				return err
			}
			return out.sayf(env, "%s\n", env.Python)
		},
	}
	installFlags(cmd, &cache.Installer, &spec.Packages)
	return cmd
}

func installerFlag(cmd *cobra.Command, installer *string) {
	cmd.Flags().StringVar(installer, "installer", "",
		"the `TOOL` that installs PyTorch: "+strings.Join(pyenv.Installers, ", ")+" (default: the first one found)")
}

// installFlags adds the flags that say how environments are made.
func installFlags(cmd *cobra.Command, installer *string, packages *[]string) {
	installerFlag(cmd, installer)
	cmd.Flags().StringSliceVar(packages, "with", nil, "also install `PACKAGE,...`, each NAME or NAME==VERSION")
}

func newEnvClearCommand(out *output) *cobra.Command {
	return &cobra.Command{
		Use:     "clear [NAME or VERSION]...",
		Short:   "Remove the named environments, or all of them",
		Example: "  torchparity env clear 2.4.1\n  torchparity env clear",
		RunE: func(cmd *cobra.Command, names []string) error {
			cache := out.cache()
			environments, err := cache.List()
			if err != nil {
				return err
			}
			for _, name := range names {
				if !slices.ContainsFunc(environments, func(env pyenv.Environment) bool { return isAmong(env, name) }) {
					return fmt.Errorf("no cached environment is called %q: `torchparity env` lists them", name)
				}
			}
			removed := []string{}
			for _, env := range environments {
				if len(names) > 0 && !isAmong(env, names...) {
					continue
				}
				if err := cache.Remove(cmd.Context(), env); err != nil {
					return err
				}
				removed = append(removed, env.Name)
			}
			return out.sayf(map[string]any{"removed": removed}, "Environments removed: %d.\n", len(removed))
		},
	}
}

// isAmong reports whether an environment's name or release is one of the names.
func isAmong(env pyenv.Environment, names ...string) bool {
	return slices.Contains(names, env.Name) || env.Torch != "" && slices.Contains(names, pyenv.Release(env.Torch))
}
