package suite_test

import (
	"fmt"
	"log"

	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/fixtures"
)

func ExampleLoad() {
	textbook, err := suite.Glob("textbook-*-causal-float32")
	if err != nil {
		log.Fatal(err)
	}
	loaded, err := suite.Load(fixtures.FS, textbook) // or os.DirFS of a folder that dump wrote
	if err != nil {
		log.Fatal(err)
	}
	defer loaded.Close()
	for _, c := range loaded.Cases {
		fmt.Println(c.ID(), c.Inputs.Names())
	}
	// Output:
	// textbook-encoder-causal-float32 [src src_mask]
	// textbook-decoder-causal-float32 [memory tgt tgt_mask]
}

func ExampleSettings_Apply() {
	settings, err := suite.ParseSettings("layer=decoder,num_layers=6,nhead=4")
	if err != nil {
		log.Fatal(err)
	}
	config := settings.Apply(suite.Default())
	fmt.Println(config.Layer, config.HeadWidth(), config.Validate())
	// Output: decoder_stack 128 <nil>
}
