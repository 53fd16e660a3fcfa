package goblock

import (
	"cmp"
	"fmt"
	"slices"
	"sort"
	"strings"

	"github.com/torchparity/torchparity/goblock/op"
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

// Stored returns the weights of a state dict, converted to T. Besides PyTorch's fused in_proj_weight
// and in_proj_bias it takes q_proj.weight or q_proj_weight, and so on for k, v and the biases.
// Matrices in float16 or bfloat16 stay so where [op.KeepsHalves], which changes no bit of any result.
func Stored[T tensor.Float](tensors tensorfile.Tensors) Weights[T] {
	s := &stored[T]{tensors: tensors, asked: map[string]bool{}}
	return newWeights(s.params, s.leftOver)
}

// stored is a source that reads tensors, all of whose names start with prefix.
type stored[T tensor.Float] struct {
	tensors    tensorfile.Tensors
	prefix     string
	shapesOnly bool
	asked      map[string]bool
}

func (s *stored[T]) params(r request) ([]*op.Param[T], error) {
	name := s.prefix + r.Name
	if _, fused := s.tensors[name]; !fused && len(r.rows) == 3 {
		module, kind, _ := strings.Cut(name, "in_proj_")
		for _, separator := range []string{".", "_"} {
			var names []string
			for _, part := range []string{"q", "k", "v"} {
				names = append(names, module+part+"_proj"+separator+kind)
			}
			if slices.ContainsFunc(names, func(name string) bool { return s.tensors[name] != nil }) {
				return s.joined(names, r)
			}
		}
	}
	return s.read(name, r)
}

func (s *stored[T]) joined(names []string, r request) (parts []*op.Param[T], firstErr error) {
	for i, name := range names {
		one := r
		one.Shape, one.rows = append(tensor.Shape{r.rows[i]}, r.Shape[1:]...), r.rows[i:i+1]
		part, err := s.read(name, one)
		parts, firstErr = append(parts, part...), cmp.Or(firstErr, err)
	}
	return parts, firstErr
}

var halfFormats = map[tensorfile.DType]op.Half{tensorfile.Float16: op.Float16, tensorfile.BFloat16: op.BFloat16}

func (s *stored[T]) read(name string, r request) ([]*op.Param[T], error) {
	t, err := s.find(name, r.Shape)
	if err != nil || s.shapesOnly {
		return nil, err
	}
	if format, isHalf := halfFormats[t.DType]; isHalf && len(r.Shape) == 2 && op.KeepsHalves[T]() {
		parts, err := readHalves(t, format, r.rows)
		return any(parts).([]*op.Param[T]), err // only float32 keeps halves
	}
	values, err := tensorfile.Values[T](t)
	if err != nil {
		return nil, err
	}
	return cut(values.Data, r), nil
}

func readHalves(t *tensorfile.Tensor, format op.Half, rows []int) ([]*op.Param[float32], error) {
	data, err := t.Reader()
	parts := make([]*op.Param[float32], len(rows))
	for i := 0; err == nil && i < len(rows); i++ {
		parts[i], err = op.ReadHalves(data, format, rows[i], t.Shape[1])
	}
	return parts, err
}

func (s *stored[T]) find(name string, shape tensor.Shape) (*tensorfile.Tensor, error) {
	s.asked[name] = true
	switch t := s.tensors[name]; {
	case t == nil:
		return nil, fmt.Errorf("%s is missing: the model needs it with shape %v", name, shape)
	case !t.Shape.Equal(shape):
		return nil, fmt.Errorf("%s has shape %v, and the model needs %v", name, t.Shape, shape)
	case !isWeight(t):
		return nil, fmt.Errorf("%s is stored as %s: quantised weights are not supported", name, t.DType)
	default:
		return t, nil
	}
}

func (s *stored[T]) values(name string, shape tensor.Shape) ([]T, error) {
	t, err := s.find(name, shape)
	if err != nil {
		return nil, err
	}
	values, err := tensorfile.Values[T](t)
	return values.Data, err
}

// isWeight tells what could be a weight from buffers, such as masks, ids and counters.
func isWeight(t *tensorfile.Tensor) bool {
	return slices.Contains([]tensorfile.DType{tensorfile.Float16, tensorfile.BFloat16, tensorfile.Float32, tensorfile.Float64}, t.DType)
}

func (s *stored[T]) leftOver() (problems []error) {
	for _, name := range s.tensors.Names() {
		if t := s.tensors[name]; !s.asked[name] && t != nil && isWeight(t) && !t.Incidental() {
			problems = append(problems, fmt.Errorf("%q, of shape %v, was not read: the model has no such weight", name, t.Shape))
		}
	}
	return problems
}
