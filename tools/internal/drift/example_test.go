package drift_test

import (
	"context"
	"fmt"
	"log"

	"github.com/torchparity/torchparity/tools/internal/drift"
	"github.com/torchparity/torchparity/tools/internal/pyenv"
)

// This installs several releases of PyTorch, so it is compiled and not run.
func ExampleBisect() {
	ctx := context.Background()
	versions, err := drift.Releases(ctx, pyenv.Cache{}, drift.Range{Good: "2.1.2", Bad: "2.14.1"})
	if err != nil {
		log.Fatal(err)
	}
	report, err := drift.Bisect(ctx, drift.Options{Versions: versions, Script: "my_model.py"})
	if err != nil {
		log.Fatal(err)
	}
	for _, boundary := range report.Boundaries {
		fmt.Println(boundary.LastGood, boundary.FirstBad, boundary.Stage, boundary.Summary)
	}
}

func ExampleBuiltinCases() {
	cases, err := drift.BuiltinCases(nil, "causal-hint-*-float32")
	if err != nil {
		log.Fatal(err)
	}
	for _, c := range cases {
		fmt.Println(c.Name, c.Inputs.Names())
	}
	// Output:
	// causal-hint-no-mask [is_causal src]
	// causal-hint-other-mask [is_causal src src_mask]
}
