package suite

import (
	"strconv"
	"strings"
)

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
