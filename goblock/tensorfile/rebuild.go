package tensorfile

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/nlpodyssey/gopickle/types"
)

// typedStorage is a storage as a pickle refers to it.
type typedStorage struct {
	*storage
	dtype  DType
	offset int64 // in bytes: PyTorch 0.3 saved views of storages
}

// pickledTensor lets a pickle set attributes on a tensor, without Tensor having the method.
type pickledTensor struct{ *Tensor }

func (pickledTensor) PySetState(any) error { return nil }

var errBadArguments = errors.New("its arguments are of the wrong types")

// rebuild does the work of the functions that a pickle calls to make a tensor (those in torch._utils) or a plain container.
func rebuild(function *object, args []any) (value any, known bool, err error) {
	a := &arguments{rest: args}
	var t *Tensor
	switch function.class {
	case "torch._utils._rebuild_tensor", "torch._utils._rebuild_tensor_v2":
		t, err = rebuildStrided(a, false)
	case "torch._utils._rebuild_tensor_v3":
		t, err = rebuildStrided(a, true)
	case "torch._utils._rebuild_qtensor":
		t, err = rebuildQuantized(a)
	case "torch._utils._rebuild_sparse_tensor", "torch._utils._rebuild_sparse_csr_tensor":
		t, err = rebuildSparse(a)
	case "torch._utils._rebuild_meta_tensor_no_storage":
		t, err = withoutValues(a, ErrNoValues)
	case "torch._utils._rebuild_wrapper_subclass":
		class := nameOf(a.optional())
		t, err = withoutValues(a, fmt.Errorf("it is a %s, whose values only Python can compute", class))
	case "torch._utils._rebuild_device_tensor_from_cpu_tensor":
		t = next[pickledTensor](a).Tensor
		if dtype := DType(nameOf(a.optional())); !a.bad {
			t = t.uncast().As(dtype)
		}
	case "torch._utils._rebuild_parameter", "torch.jit._pickle.restore_type_tag":
		return a.optional(), true, nil
	case "torch._utils._rebuild_parameter_with_state":
		data, _, _, attributes := a.optional(), a.optional(), a.optional(), a.optional()
		return withAttributes(data, attributes), true, nil
	case "torch._tensor._rebuild_from_type", "torch._tensor._rebuild_from_type_v2", "torch.tensor._rebuild_from_type":
		return rebuildSubclass(a)
	case "collections.OrderedDict":
		return rebuildOrderedDict(function, a), true, nil
	default:
		if !holdsTensorData(function, args) {
			return nil, false, nil
		}
		t = &Tensor{DType: "other", unreadable: fmt.Errorf("it is made by %s, which only Python can run", function.class)}
	}
	if a.bad {
		err = errBadArguments
	}
	if err != nil {
		return nil, true, fmt.Errorf("%s: %w", function.class, err)
	}
	return pickledTensor{t}, true, nil
}

// holdsTensorData recognises an unknown way to make a tensor, which must not pass for a file without that tensor.
func holdsTensorData(function *object, args []any) bool {
	return strings.HasPrefix(function.class, "torch") && strings.HasPrefix(nameOf(function), "_rebuild") ||
		slices.ContainsFunc(args[:min(len(args), 8)], func(arg any) bool {
			_, isStorage := arg.(*typedStorage)
			return isStorage
		})
}

// rebuildView reads the four arguments that every stored tensor starts with.
func rebuildView(a *arguments) func(DType) (*Tensor, error) {
	s, offset, shape, strides := next[*typedStorage](a), next[int](a), a.ints(), a.ints()
	return func(dtype DType) (*Tensor, error) {
		if a.bad || offset < 0 || offset > maxElements {
			return nil, errBadArguments
		}
		if dtype == "" {
			dtype = s.dtype
		}
		if dtype.size() == 0 {
			return &Tensor{DType: dtype, Shape: shape, unreadable: fmt.Errorf("its dtype %q is unknown", dtype)}, checkShape(shape)
		}
		return newView(s.storage, dtype, s.offset+int64(offset)*int64(dtype.size()), shape, strides)
	}
}

func rebuildStrided(a *arguments, namesDType bool) (*Tensor, error) {
	view := rebuildView(a)
	a.optional() // requires_grad
	a.optional() // backward_hooks
	var dtype DType
	if namesDType {
		dtype = DType(nameOf(next[*object](a)))
	}
	t, err := view(dtype)
	if flags := itemsOf(a.optional()); err == nil && len(flags) > 0 {
		t.unreadable = errors.New("it is a conjugated or negated view; call resolve_conj() and resolve_neg() before saving")
	}
	return t, err
}

func withoutValues(a *arguments, why error) (*Tensor, error) {
	t := &Tensor{DType: DType(nameOf(a.optional())), Shape: a.ints(), unreadable: why}
	return t, checkShape(t.Shape)
}

// rebuildSubclass makes the plain tensor behind a subclass, or behind a tensor that has attributes.
func rebuildSubclass(a *arguments) (value any, known bool, err error) {
	function, _, args := next[*object](a), a.optional(), next[*types.Tuple](a)
	if a.bad || strings.HasPrefix(nameOf(function), "_rebuild_from_type") {
		return nil, true, errBadArguments
	}
	value, err = function.Call(*args...)
	return withAttributes(value, a.optional()), true, err
}

func withAttributes(t, attributes any) any {
	if len(itemsOf(attributes))+len(sequenceOf(attributes)) == 0 {
		return t
	}
	return &object{args: []any{t}, attributes: attributes}
}

// rebuildOrderedDict also takes Python 2's form, whose argument is a list of pairs.
func rebuildOrderedDict(function *object, a *arguments) *object {
	dict := &object{class: function.class}
	if pairs, ok := a.optional().(*types.List); ok {
		for _, pair := range *pairs {
			if pair := sequenceOf(pair); len(pair) == 2 {
				dict.Set(pair[0], pair[1])
			}
		}
		*pairs = nil // a real list is used once; a crafted one would be copied without end
	}
	return dict
}
