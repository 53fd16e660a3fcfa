package subprocess_test

import (
	"context"
	"log"
	"os"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/report"
	"github.com/torchparity/torchparity/tools/internal/subprocess"
)

func ExampleCommand() {
	program := &subprocess.Command{Args: []string{"cargo", "run", "--release", "--"}}
	r, err := conformance.Review(context.Background(), program, conformance.ReviewOptions{})
	if err == nil {
		err = report.Text(os.Stdout, r)
	}
	if err != nil {
		log.Fatal(err)
	}
}
