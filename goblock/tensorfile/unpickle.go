package tensorfile

import (
	"bytes"
	"errors"
	"fmt"
	"strings"

	"github.com/nlpodyssey/gopickle/pickle"
	"github.com/nlpodyssey/gopickle/types"
)

// maxClassName is far longer than the name of any class that makes tensors.
const maxClassName = 120

func undisguised(text string) string { return strings.TrimPrefix(text, standIn) }

// unpickle builds the scanner's next pickle out of gopickle's containers, inert objects, and tensors.
func unpickle(scanner *pickleScanner, persistentLoad func(any) (any, error)) (value any, err error) {
	checked, err := scanner.next()
	if err != nil {
		return nil, err
	}
	defer func() {
		if recover() != nil { // gopickle indexes past the end of a dict with an odd number of items
			err = errors.New("its opcodes do not fit together")
		}
	}()
	unpickler := pickle.NewUnpickler(bytes.NewReader(checked))
	unpickler.PersistentLoad = func(id any) (any, error) {
		if index, ok := id.(int); ok && index >= 0 && index < len(scanner.payloads) {
			return scanner.payloads[index], nil
		}
		return persistentLoad(id)
	}
	unpickler.FindClass = func(module, name string) (any, error) {
		if len(module)+len(name) > maxClassName {
			return &object{}, nil
		}
		return &object{class: undisguised(module) + "." + undisguised(name)}, nil
	}
	unpickler.GetExtension = func(int) (any, error) { return &object{}, nil }
	value, err = unpickler.Load()
	if err != nil && len(err.Error()) > 4*maxClassName { // gopickle quotes whole objects
		err = fmt.Errorf("%.100s", err.Error())
	}
	return value, err
}

// object stands in for any Python class, function or instance. It records what the pickle does to it, and runs nothing.
type object struct {
	class    string // module.name of the class or function itself, or of the one that was called
	args     []any
	items    types.Dict // as for a dict's subclass
	elements types.List // as for a list's
	state    any
	// attributes are those of a tensor, which is then the one argument.
	attributes any
}

func (o *object) Call(args ...any) (any, error) {
	if value, known, err := rebuild(o, args); known {
		return value, err
	}
	return o.PyNew(args...)
}

func (o *object) PyNew(args ...any) (any, error) {
	return &object{class: o.class, args: args}, nil
}

func (o *object) Set(key, value any) { o.items.Set(key, value) }
func (o *object) Append(value any)   { o.elements.Append(value) }
func (o *object) Add(value any)      { o.elements.Append(value) }

func (o *object) PySetState(state any) error {
	o.state = state
	return nil
}

// The functions below read a pickled value as one type. Each gives the zero value for any other.

func sequenceOf(value any) []any {
	switch value := value.(type) {
	case *types.Tuple:
		return *value
	case *types.List:
		return *value
	case *object: // torch.Size((2, 3)), or set([...])
		if len(value.args) == 1 {
			if _, nested := value.args[0].(*object); !nested {
				return sequenceOf(value.args[0])
			}
		}
	}
	return nil
}

func itemsOf(value any) types.Dict {
	switch value := value.(type) {
	case *types.Dict:
		return *value
	case *object:
		return value.items
	}
	return nil
}

func lookUp(items types.Dict, key string) (value any, found bool) {
	for _, item := range items {
		if item.Key == key {
			return item.Value, true
		}
	}
	return nil, false
}

// nameOf returns the name of a class or a constant, without its module.
func nameOf(value any) string {
	if o, ok := value.(*object); ok {
		return o.class[strings.LastIndexByte(o.class, '.')+1:]
	}
	return ""
}

// arguments reads a call's arguments in order, and remembers whether each was of the type asked for.
type arguments struct {
	rest []any
	bad  bool
}

func next[T any](a *arguments) (value T) {
	if len(a.rest) == 0 {
		a.bad = true
		return value
	}
	value, ok := a.rest[0].(T)
	a.rest, a.bad = a.rest[1:], a.bad || !ok
	return value
}

// optional returns the next argument, whatever it is, or nil if there is none.
func (a *arguments) optional() (value any) {
	if len(a.rest) > 0 {
		value, a.rest = a.rest[0], a.rest[1:]
	}
	return value
}

func (a *arguments) ints() []int {
	list := arguments{rest: sequenceOf(next[any](a))}
	values := make([]int, min(len(list.rest), maxAxes+1))
	for i := range values {
		values[i] = next[int](&list)
	}
	a.bad = a.bad || list.bad
	return values
}
