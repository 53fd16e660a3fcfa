//go:build purego || !(amd64 || arm64)

package kernel

func vectorSets() ([]*Set[float32], []*Set[float64]) { return nil, nil }
