package conformancetest_test

import (
	"context"
	"fmt"
	"log"
	"slices"
	"testing"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/conformancetest"
	"github.com/torchparity/torchparity/conformance/suite"
)

// settings are what Block is written for.
const settings = "layer=encoder,norm_first=true,batch_first=true,activation=gelu"

func load(c *conformancetest.Case[float32]) *Block {
	b := &Block{Width: c.DModel, Heads: c.NHead, Eps: c.LayerNormEps}
	for name, layer := range map[string]*Layer{
		"self_attn.q_proj": &b.Q, "self_attn.k_proj": &b.K, "self_attn.v_proj": &b.V, "self_attn.out_proj": &b.Out,
		"linear1": &b.Up, "linear2": &b.Down, "norm1": &b.Norm1, "norm2": &b.Norm2,
	} {
		*layer = Layer{c.Transposed(name + ".weight"), c.Weight(name + ".bias")}
	}
	return b
}

func forward(c *conformancetest.Case[float32]) (output []float32) {
	c.AcceptOnly("src")
	block := load(c)
	for sequence := range slices.Chunk(c.Input("src"), c.Len*c.DModel) {
		output = append(output, block.Forward(sequence, nil)...)
	}
	return output
}

func ExampleRun() {
	_ = func(t *testing.T) { // func TestBlock(t *testing.T)
		conformancetest.Run(t, forward, conformancetest.Set(settings))
	}
}

func ExampleFunc() {
	only, err := suite.ParseSettings(settings)
	if err != nil {
		log.Fatal(err)
	}
	r, err := conformance.Review(context.Background(), conformancetest.Func[float32](forward), conformance.ReviewOptions{Settings: only})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(r.Verdict)
	// Output: pass
}
