package pretrained_test

import (
	"fmt"
	"log"

	"github.com/torchparity/torchparity/goblock/pretrained"
	"github.com/torchparity/torchparity/goblock/tensor"
)

func ExampleOpen() {
	model, err := pretrained.Open[float32]("../../fixtures/checkpoints/gpt2")
	if err != nil {
		log.Fatal(err)
	}
	tokens, err := model.Generate(tensor.Of([]int64{3, 1, 4}, 3), 5)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(model.Config().Layers, "layers gave", len(tokens.Data), "tokens")
	// Output: 2 layers gave 5 tokens
}

func ExampleRead() {
	checkpoint, err := pretrained.Read("../../fixtures/checkpoints/bert")
	if err != nil {
		log.Fatal(err)
	}
	defer checkpoint.Close()
	fmt.Println(checkpoint.Config.Kind, checkpoint.Unused.Names())
	// Output: bert [pooler.dense.bias pooler.dense.weight]
}

func ExampleParseConfig() {
	_, err := pretrained.ParseConfig([]byte(`{"model_type": "llama", "rope_scaling": {"rope_type": "dynamic"}}`))
	fmt.Println(err)
	// Output: config.json: "rope_scaling.rope_type" is "dynamic": goblock implements "default", "linear", "llama3" and "yarn"
}

func ExampleCheckpoint_stop() {
	checkpoint, err := pretrained.Read("../../fixtures/checkpoints/gpt2")
	if err != nil {
		log.Fatal(err)
	}
	model, err := pretrained.Load[float32](checkpoint)
	checkpoint.Close()
	if err != nil {
		log.Fatal(err)
	}
	tokens, err := model.GenerateUntil(tensor.Of([]int64{3, 1, 4}, 3), 5, checkpoint.Stop)
	fmt.Println(checkpoint.Stop.Tokens, len(tokens.Data) <= 5, err)
	// Output: [2] true <nil>
}

func ExampleDescribe() {
	checkpoint, err := pretrained.Describe("../../fixtures/checkpoints/llama")
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(checkpoint.Config.Heads, "heads share", checkpoint.Config.KVHeads)
	// Output: 6 heads share 2
}
