package report_test

import (
	"fmt"
	"log"
	"os"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/report"
)

func ExampleText() {
	r := &conformance.Report{Cases: []conformance.CaseResult{
		{Name: "causal", Group: "encoder", DType: "float32", Status: conformance.Passed, MaxDiff: 4.8e-7, Threshold: 1.1e-5},
	}}
	r.Tally()
	if err := report.Text(os.Stdout, r); err != nil {
		log.Fatal(err)
	}
	// Output:
	// PASS  1 case passed
	//
	// group    dtype    cases  worst difference  threshold  result
	// encoder  float32      1           4.8e-07    1.1e-05  pass
}

func ExampleRecognise() {
	fmt.Println(report.Recognise([]byte("## ✅ PASS: Equals PyTorch")), report.Recognise([]byte("## Installing")))
	// Output: true false
}
