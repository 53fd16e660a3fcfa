package main

import (
	"strings"

	"github.com/spf13/cobra"
)

// settingsFlag adds --set to a command. Repeated flags add up, as if they were joined by commas.
func settingsFlag(cmd *cobra.Command, set *string, usage string) {
	cmd.Flags().Func("set", usage, func(more string) error {
		*set = strings.Trim(*set+","+more, ",")
		return nil
	})
}
