package tensorfile

import (
	"fmt"
	"strconv"
	"strings"

	"github.com/nlpodyssey/gopickle/types"
)

// Unnamed is the name given to a tensor that is the whole of its file, as in an npy file.
const Unnamed = "tensor"

// namer walks an unpickled value and gives each tensor its dotted path.
//
// Pickles are graphs. A container that several others hold is listed under each path, as tied modules are in a state dict.
// It is entered only once if it holds no tensor, or is part of a cycle, where the paths would be countless.
type namer struct {
	tensors Tensors
	path    []string
	marks   map[any]mark
	repeats map[string]int

	depth, visits, cycles, nameBytes int
	err                              error
}

type mark byte

const (
	enterable mark = iota
	entered
	finished
)

func nameTensors(tensors Tensors, root any, path ...string) error {
	n := namer{tensors: tensors, path: path, marks: map[any]mark{}, repeats: map[string]int{}}
	n.visit(root)
	return n.err
}

func (n *namer) visit(value any) {
	if n.visits++; n.visits > maxVisits {
		n.err = tooMany("the number of paths through the pickle's objects", maxVisits)
	}
	if n.err != nil {
		return
	}
	switch value := value.(type) {
	case pickledTensor:
		n.add(value.Tensor)
	case *typedStorage:
		var t *Tensor
		length := int(value.size-value.offset) / value.dtype.size()
		if t, n.err = newView(value.storage, value.dtype, value.offset, []int{length}, []int{1}); n.err == nil {
			n.add(t)
		}
	case *types.Dict, *types.OrderedDict, *types.List, *types.Tuple, *object:
		n.enter(value)
	}
}

func (n *namer) enter(container any) {
	switch n.marks[container] {
	case entered:
		n.cycles++
		return
	case finished:
		return
	}
	if n.depth++; n.depth > maxNesting {
		n.err = tooMany("the depth of nesting", maxNesting)
	}
	tensors, cycles := len(n.tensors), n.cycles
	n.marks[container] = entered
	switch container := container.(type) {
	case *object:
		n.visitObject(container)
	case *types.List, *types.Tuple:
		n.visitSequence(sequenceOf(container))
	default:
		n.visitItems(itemsOf(container))
	}
	n.marks[container] = finished
	if len(n.tensors) > tensors && n.cycles == cycles {
		n.marks[container] = enterable
	}
	n.depth--
}

func (n *namer) visitObject(o *object) {
	if len(o.args) == 1 { // a wrapper, such as Counter({...}) or a Parameter's subclass
		n.visit(o.args[0])
	} else {
		n.visitSequence(o.args)
	}
	n.visitSequence(o.elements)
	n.visitItems(o.items)
	if pair := sequenceOf(o.state); len(pair) == 2 && itemsOf(pair[1]) != nil && (pair[0] == nil || itemsOf(pair[0]) != nil) {
		n.visit(pair[0]) // __dict__
		n.visit(pair[1]) // __slots__
	} else {
		n.visit(o.state)
	}
}

func (n *namer) visitSequence(values []any) {
	for i, value := range values {
		n.visitChild(i, i, value)
	}
}

func (n *namer) visitItems(items types.Dict) {
	parameters, hasParameters := lookUp(items, "_parameters")
	modules, hasModules := lookUp(items, "_modules")
	if !hasParameters || !hasModules {
		for i, item := range items {
			n.visitChild(item.Key, i, item.Value)
		}
		return
	}
	// These are the attributes of an nn.Module: list what its state_dict() would.
	n.visit(parameters)
	buffers, _ := lookUp(items, "_buffers")
	transient, _ := lookUp(items, "_non_persistent_buffers_set")
	skip := setOf(transient)
	n.visits += len(items) + skip.Len()
	for i, buffer := range itemsOf(buffers) {
		if n.visits++; !skip.Has(buffer.Key) {
			n.visitChild(buffer.Key, i, buffer.Value)
		}
	}
	n.visit(modules)
}

func setOf(value any) *types.Set {
	if set, ok := value.(*types.Set); ok {
		return set
	}
	return types.NewSetFromSlice(sequenceOf(value)) // before protocol 4, a call of set()
}

func (n *namer) visitChild(key any, position int, value any) {
	switch value.(type) {
	case nil, bool, int, float64, string: // spare a long list of numbers its names
		n.visit(value)
		return
	}
	n.path = append(n.path, keyName(key, position))
	n.visit(value)
	n.path = n.path[:len(n.path)-1]
}

// keyName spells a dict's key. A key that has no plain spelling goes by its position.
func keyName(key any, position int) string {
	switch key := key.(type) {
	case string:
		return key
	case int, float64:
		return fmt.Sprint(key)
	case *types.Tuple:
		parts := make([]string, key.Len())
		for i, part := range *key {
			if _, nested := part.(*types.Tuple); nested || i == maxAxes {
				return strconv.Itoa(position)
			}
			parts[i] = keyName(part, position)
		}
		return strings.Join(parts, ".")
	}
	return strconv.Itoa(position)
}

func (n *namer) add(t *Tensor) {
	for _, part := range n.path {
		n.nameBytes += len(part) + 1
	}
	switch {
	case len(n.tensors) == maxTensors:
		n.err = tooMany("the number of tensors", maxTensors)
		return
	case n.nameBytes > maxHeaderBytes:
		n.err = tooMany("the length of the tensors' names, in bytes,", maxHeaderBytes)
		return
	}
	path := Unnamed
	if len(n.path) > 0 {
		path = strings.Join(n.path, ".")
	}
	// {"a.b": x, "a": {"b": y}} holds two tensors with one path.
	name := path
	for n.tensors[name] != nil {
		n.repeats[path]++
		name = fmt.Sprintf("%s#%d", path, n.repeats[path]+1)
	}
	n.tensors[name] = t
}
