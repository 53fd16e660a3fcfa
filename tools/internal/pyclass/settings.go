package pyclass

import (
	"reflect"
	"slices"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/suite"
)

// forOneBuild makes the architecture of the first recorded case a demand, and keeps the cases that share it.
func forOneBuild(options conformance.ReviewOptions) conformance.ReviewOptions {
	if len(options.Cases) == 0 {
		return options
	}
	first, keys := options.Cases[0].Config, suite.Keys(suite.Design, suite.Size)
	for _, key := range keys {
		isWritten := !reflect.ValueOf(first.Value(key)).IsZero() || key == "final_norm" && !first.IsLayer()
		if isWritten || slices.Contains([]string{"norm_first", "batch_first", "bias"}, key) {
			options.Settings = options.Settings.With(key, first.Value(key))
		}
	}
	options.Cases = slices.DeleteFunc(slices.Clone(options.Cases), func(c *suite.Case) bool {
		return slices.ContainsFunc(c.Config.Differences(first), func(key string) bool { return slices.Contains(keys, key) })
	})
	return options
}
