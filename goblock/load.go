package goblock

import (
	"cmp"
	"fmt"
	"slices"
	"sort"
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
	parameters, err := Parameters(c)
	if err != nil {
		return nil, err
	}
	names := tensors.Names()
	found := candidates(names, parameters)
	build := func(prefix string, shapesOnly bool) (*Model[T], error) {
		s := &stored[T]{tensors: ownedBy(prefix, found, names, tensors), prefix: prefix, shapesOnly: shapesOnly, asked: map[string]bool{}}
		if c.TieWeights {
			if err := s.checkTied(); err != nil {
				return nil, err
			}
		}
		return Build(newWeights(s.params, s.leftOver), c)
	}
	tried := found
	if c.Prefix != "" {
		tried = []string{asPrefix(c.Prefix)}
	}

	// Shapes come first, so that a wrong file is refused before any of it is read.
	var fitting []string
	var firstErr error
	for _, prefix := range tried {
		if _, err := build(prefix, true); err != nil {
			firstErr = cmp.Or(firstErr, err)
		} else {
			fitting = append(fitting, cmp.Or(strings.TrimSuffix(prefix, "."), "."))
		}
	}
	switch len(fitting) {
	case 0:
		return nil, firstErr
	case 1:
		return build(asPrefix(fitting[0]), false)
	}
	return nil, fmt.Errorf("%d models fit, under the prefixes %q: choose one with Config.Prefix", len(fitting), fitting)
}

// asPrefix returns a path as the start of the names under it: empty, or ending in a dot.
func asPrefix(path string) string { return strings.TrimPrefix(strings.TrimSuffix(path, ".")+".", ".") }

// candidates returns the prefixes that could hold a model of these parameters, sorted.
func candidates(names []string, parameters []Parameter) []string {
	// Any one weight would do as the mark of a model, were it not the one that is missing.
	for _, parameter := range parameters {
		if strings.Contains(parameter.Name, "in_proj_") {
			continue
		}
		var prefixes []string
		for _, name := range names {
			if path, found := strings.CutSuffix("."+name, "."+parameter.Name); found {
				prefixes = append(prefixes, asPrefix(path))
			}
		}
		if prefixes != nil {
			return slices.Sorted(slices.Values(prefixes))
		}
	}
	return []string{""}
}

// ownedBy returns the tensors under prefix, less those of other models inside it.
func ownedBy(prefix string, models, names []string, tensors tensorfile.Tensors) tensorfile.Tensors {
	owned := tensorfile.Tensors{}
	for _, name := range under(prefix, names) {
		owned[name] = tensors[name]
	}
	for _, inner := range under(prefix, models) {
		if inner != prefix {
			for _, name := range under(inner, names) {
				delete(owned, name)
			}
		}
	}
	return owned
}

// under returns those of the sorted names that start with prefix.
func under(prefix string, names []string) []string {
	first, _ := slices.BinarySearch(names, prefix)
	rest := names[first:]
	return rest[:sort.Search(len(rest), func(i int) bool { return !strings.HasPrefix(rest[i], prefix) })]
}

// checkTied accepts the second name under which PyTorch saves a tied weight, if the two are equal.
func (s *stored[T]) checkTied() error {
	headName, tableName := s.prefix+headPath+".weight", s.prefix+tokensPath+".weight"
	head, table := s.tensors[headName], s.tensors[tableName]
	s.asked[headName] = true
	if head == nil || table == nil || s.shapesOnly || tensorfile.SameStorage(head, table) {
		return nil
	}
	headValues, err := s.values(headName, table.Shape)
	if err != nil {
		return err
	}
	tableValues, err := s.values(tableName, table.Shape)
	if err == nil && !slices.Equal(headValues, tableValues) {
		err = fmt.Errorf("the weights are to be tied, and %s differs from %s", headName, tableName)
	}
	return err
}
