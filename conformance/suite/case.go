// Package suite holds cases: a configuration, weights, inputs and what PyTorch computed from them.
// Load reads them from a folder that pyref/dump.py wrote, or from any other fs.FS.
package suite

import (
	"slices"
	"strconv"
	"strings"

	"github.com/torchparity/torchparity/goblock/tensorfile"
)

// Output is the name of the tensor that every answer must hold.
const Output = "output"

// FullyMaskedRows tags a case in which some query may attend to no key. PyTorch's plain path gives
// such a row zero attention weights, while its fused path and its older versions give NaN.
const FullyMaskedRows = "fully-masked-rows"

// Extreme tags a case that a correct block may be unable to take. An error or a time-out there is a limit of the
// block, and only a wrong answer fails.
const Extreme = "extreme"

// Case is one check: a recorded case in one dtype.
type Case struct {
	Name   string // shared by the case's two dtypes, and fit to be a file name
	Group  string
	Config Config
	Tags   []string

	// Weights and Inputs go by PyTorch's names. Floats are in Config.DType. Cases share tensors and
	// may share these maps, so clone a map before changing it.
	Weights, Inputs tensorfile.Tensors
	// WeightsPrefix is where a fixture folder's weights file has the case's weights, such as "model.layers.6".
	WeightsPrefix string

	// Expected is in the order computed: stages, the output, then any loss, gradients or trained
	// weights. It is empty for a probe.
	Expected []Expected

	// Module is set when the reference is a module of the user's choice, and Config.Layer is Reference.
	Module *OfModule

	// Changed is set when a file behind the case is not what was recorded. Such a case never passes.
	Changed error
}

// ID tells a case apart from the same case in the other dtype. It is fit to be a file name.
func (c *Case) ID() string { return c.Name + "-" + c.Config.DType }

// HasTag reports whether the case carries a tag.
func (c *Case) HasTag(tag string) bool { return slices.Contains(c.Tags, tag) }

// Expect returns the expected tensor of that name.
func (c *Case) Expect(name string) (Expected, bool) {
	index := slices.IndexFunc(c.Expected, func(e Expected) bool { return e.Name == name })
	if index < 0 {
		return Expected{}, false
	}
	return c.Expected[index], true
}

// ModelPrefix returns the WeightsPrefix of the whole model that the case is, or is a layer of.
func (c *Case) ModelPrefix() string {
	model, _, _ := strings.Cut(c.WeightsPrefix, ".")
	return model
}

// LayerPath returns the path that a recorded layer has in its model, such as "layers.6" or "decoder.layers.0".
// It is empty for any other case.
func (c *Case) LayerPath() string {
	if _, path, _ := strings.Cut(c.WeightsPrefix, "."); c.LayerIndex() >= 0 {
		return path
	}
	return ""
}

// LayerIndex returns the place of a recorded layer in its stack, from 0. It is -1 for any other case.
func (c *Case) LayerIndex() int {
	_, number, _ := strings.Cut(c.WeightsPrefix, ".layers.")
	if index, err := strconv.Atoi(number); err == nil {
		return index
	}
	return -1
}
