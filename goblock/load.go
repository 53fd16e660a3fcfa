package goblock

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/torchparity/torchparity/goblock/tensor"
	"github.com/torchparity/torchparity/goblock/tensorfile"
)

// Open loads a model from any weights file, index or folder that package tensorfile reads.
func Open[T tensor.Float](path string, c Config) (*Model[T], error) {
	file, err := tensorfile.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	m, err := Load[T](file.Tensors, c)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return m, nil
}

// Load builds a model from a state dict. It finds the model under any prefix, such as "module." or
// "state_dict.model.", and every floating-point tensor under that prefix must belong to it.
func Load[T tensor.Float](tensors tensorfile.Tensors, c Config) (*Model[T], error) {
	prefixes, err := candidates(tensors, c)
	if err != nil {
		return nil, err
	}
	build := func(prefix string, shapesOnly bool) (*Model[T], error) {
		s := &stored[T]{tensors: tensors, prefix: prefix, shapesOnly: shapesOnly, asked: map[string]bool{}}
		if len(prefixes) > 1 { // another model inside this prefix is not this one's unread weights
			s.tensors = withoutNested(tensors, prefix, prefixes)
		}
		if c.TieWeights {
			if err := s.checkTied(); err != nil {
				return nil, err
			}
		}
		return Build(newWeights(s), c)
	}

	// Shapes come first, so that a wrong file is refused before any of it is read.
	var fitting []string
	var firstErr error
	for _, prefix := range prefixes {
		if _, err := build(prefix, true); err == nil {
			fitting = append(fitting, prefix)
		} else if firstErr == nil {
			firstErr = err
		}
	}
	switch len(fitting) {
	case 0:
		return nil, firstErr
	case 1:
		return build(fitting[0], false)
	}
	for i, prefix := range fitting {
		fitting[i] = strings.TrimSuffix(prefix, ".")
	}
	return nil, fmt.Errorf(`%d models fit, under the prefixes %q: choose one with Config.Prefix ("." for none)`, len(fitting), fitting)
}

// candidates returns the prefixes, each empty or ending in a dot, that could hold the model.
func candidates(tensors tensorfile.Tensors, c Config) ([]string, error) {
	parameters, err := Parameters(c)
	if err != nil {
		return nil, err
	}
	if c.Prefix != "" {
		return []string{strings.TrimPrefix(strings.TrimSuffix(c.Prefix, ".")+".", ".")}, nil
	}
	// Any one weight would do as the mark of a model, were it not the one that is missing.
	for _, parameter := range parameters {
		if strings.Contains(parameter.Name, "in_proj_") {
			continue
		}
		var prefixes []string
		for _, name := range tensors.Names() {
			if prefix, found := strings.CutSuffix("."+name, "."+parameter.Name); found {
				prefixes = append(prefixes, strings.TrimPrefix(prefix+".", "."))
			}
		}
		if prefixes != nil {
			return prefixes, nil
		}
	}
	return []string{""}, nil
}

func withoutNested(tensors tensorfile.Tensors, prefix string, prefixes []string) tensorfile.Tensors {
	for _, other := range prefixes {
		if other != prefix && strings.HasPrefix(other, prefix) {
			tensors = maps.Clone(tensors)
			maps.DeleteFunc(tensors, func(name string, _ *tensorfile.Tensor) bool { return strings.HasPrefix(name, other) })
		}
	}
	return tensors
}

// checkTied accepts the second name under which PyTorch saves a tied weight, if the two are equal.
func (s *stored[T]) checkTied() error {
	headName, tableName := s.prefix+headPath+".weight", s.prefix+tokensPath+".weight"
	head, table := s.tensors[headName], s.tensors[tableName]
	s.asked[headName] = true
	if head == nil || table == nil || s.shapesOnly {
		return nil
	}
	headValues, err := s.read(headName, table.Shape)
	if err != nil {
		return err
	}
	tableValues, err := s.read(tableName, table.Shape)
	if err == nil && !slices.Equal(headValues, tableValues) {
		err = fmt.Errorf("the weights are to be tied, and %s differs from %s", headName, tableName)
	}
	return err
}
