package conformance_test

import (
	"context"
	"fmt"
	"log"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/builtin"
	"github.com/torchparity/torchparity/conformance/suite"
)

// fixedEps is goblock with a bug: it ignores the eps that it is given.
type fixedEps struct{}

func (fixedEps) Run(ctx context.Context, cases []*suite.Case) ([]conformance.Answer, error) {
	changed := make([]*suite.Case, len(cases))
	for i, c := range cases {
		changed[i] = new(*c)
		changed[i].Config.LayerNormEps = 1e-6
	}
	return builtin.New().Run(ctx, changed)
}

func ExampleReview() {
	settings, err := suite.ParseSettings("layer=encoder")
	if err != nil {
		log.Fatal(err)
	}
	report, err := conformance.Review(context.Background(), fixedEps{}, conformance.ReviewOptions{Settings: settings})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(report.Verdict)
	for _, finding := range report.Findings {
		fmt.Printf("%s at %s: %s\n", finding.ID, finding.Stage, finding.Summary)
	}
	// Output:
	// fail
	// norm-eps-value at norm1: eps is 1e-06 (norm1, norm2)
}
