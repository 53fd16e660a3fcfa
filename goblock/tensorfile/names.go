package tensorfile

import (
	"errors"
	"fmt"
	"iter"
	"maps"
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
	tensors, transient Tensors
	path               []step
	parts              []string // room in which to spell the path
	marks              map[any]mark
	repeats            map[string]int
	arrays             map[any]*Tensor // by the pickled value that each was made from

	// A first walk lists what a state dict would. If it passes over anything, a second lists the tensors that are left.
	passedOver bool
	listed     map[*Tensor]bool // nil in the first walk

	depth, visits, cycles, nameBytes int
	err                              error
}

// step leads from a container to one of its members.
type step struct {
	key      any // nil in a sequence
	position int
}

type mark byte

const (
	enterable mark = iota
	entered
	finished
)

func nameTensors(file *File, root any, path ...step) error {
	n := namer{tensors: file.Tensors, path: path, marks: map[any]mark{}, repeats: map[string]int{}, arrays: map[any]*Tensor{}}
	if n.visit(root); n.passedOver {
		n.marks, n.listed, n.transient = map[any]mark{}, map[*Tensor]bool{}, Tensors{}
		for _, t := range n.tensors {
			n.listed[t] = true
		}
		n.visit(root)
		file.Transient = n.transient
	}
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
		if n.listed != nil && n.arrays[value] != nil {
			return
		}
		var t *Tensor
		length := int(value.size-value.offset) / value.dtype.size()
		if t, n.err = newView(value.storage, value.dtype, value.offset, []int{length}, []int{1}); n.err == nil {
			n.arrays[value] = t
			n.add(t)
		}
	case *types.Dict, *types.List:
		n.enter(value)
	case *types.Tuple, *object, *payload:
		if t := n.array(value); t != nil {
			n.add(t)
		} else {
			n.enter(value)
		}
	case *types.Set:
		n.visitSet(value, maps.Keys(*value))
	case *types.FrozenSet:
		n.visitSet(value, maps.Keys(*value))
	}
}

// array returns the tensor for a value that holds its data in the pickle itself, or nil.
func (n *namer) array(value any) *Tensor {
	t := n.arrays[value]
	if t != nil || n.marks[value] != enterable {
		return t
	}
	if t, n.err = pickledArray(value); n.err != nil {
		return nil
	} else if t == nil {
		t = rawData(value)
	}
	if t != nil {
		name := n.name()
		n.arrays[value], t.incidental = t, !strings.HasSuffix(name, "weight") && !strings.HasSuffix(name, "bias")
	}
	return t
}

// visitSet lists a set of tensors as one that cannot be read, since its members have no order to be named by.
func (n *namer) visitSet(set any, members iter.Seq[any]) {
	if n.marks[set] == finished || n.arrays[set] != nil {
		return
	}
	n.marks[set] = finished
	for member := range members {
		if _, ok := member.(pickledTensor); ok {
			n.arrays[set] = &Tensor{DType: "other", incidental: true, unreadable: errors.New("it is a set of tensors; save them as a list")}
			n.add(n.arrays[set])
			return
		}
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
	case *types.Dict:
		n.visitItems(itemsOf(container))
	}
	n.marks[container] = finished
	if len(n.tensors) > tensors && n.cycles == cycles && n.listed == nil {
		n.marks[container] = enterable
	}
	n.depth--
}

func (n *namer) visitObject(o *object) {
	if o.attributes != nil && n.takesTheRest() {
		n.visit(o.attributes)
	}
	for i, arg := range o.args {
		// A wrapper adds nothing to the path: Counter({...}), a Parameter's subclass, a compiled or traced module.
		if len(o.args) == 1 || isArrayState(arg) || i == 0 && strings.HasPrefix(o.class, "torch.") && n.isModule(arg) {
			n.visit(arg)
		} else {
			n.visitChild(nil, i, arg)
		}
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

// isModule recognises an nn.Module, or the dict of its attributes.
func (n *namer) isModule(value any) bool {
	if o, ok := value.(*object); ok && o.state != nil {
		value = o.state
	}
	attributes := itemsOf(value)
	n.visits += len(attributes)
	_, hasParameters := lookUp(attributes, "_parameters")
	_, hasModules := lookUp(attributes, "_modules")
	return hasParameters && hasModules
}

func (n *namer) visitSequence(values []any) {
	for i, value := range values {
		n.visitChild(nil, i, value)
	}
}

func (n *namer) visitItems(items types.Dict) {
	if !n.isModule(&items) {
		for i, item := range items {
			n.visitChild(item.Key, i, item.Value)
			if _, isName := item.Key.(string); !isName && n.takesTheRest() {
				n.visitChild("key"+strconv.Itoa(i), i, item.Key)
			}
		}
		return
	}
	// These are the attributes of an nn.Module: list what its state_dict() would.
	parameters, _ := lookUp(items, "_parameters")
	n.visit(parameters)
	buffers, _ := lookUp(items, "_buffers")
	transient, _ := lookUp(items, "_non_persistent_buffers_set")
	skip := setOf(transient)
	n.visits += len(sequenceOf(transient))
	for i, buffer := range itemsOf(buffers) {
		if n.visits++; !skip.Has(buffer.Key) {
			n.visitChild(buffer.Key, i, buffer.Value)
		} else if n.takesTheRest() {
			kept := n.tensors
			n.tensors = n.transient
			n.visitChild(buffer.Key, i, buffer.Value)
			n.tensors = kept
		}
	}
	modules, _ := lookUp(items, "_modules")
	n.visit(modules)
	packed, _ := lookUp(items, "_packed_params") // where a quantised module keeps its weights
	n.visitChild("_packed_params", 0, packed)
	if n.takesTheRest() { // any attribute may be what the module's get_extra_state() returns
		for i, item := range items {
			n.visitChild(item.Key, i, item.Value)
		}
	}
}

// takesTheRest reports whether this is the second walk, and otherwise asks for one.
func (n *namer) takesTheRest() bool {
	n.passedOver = true
	return n.listed != nil
}

func setOf(value any) *types.Set {
	if set, ok := value.(*types.Set); ok {
		return set
	}
	return types.NewSetFromSlice(sequenceOf(value)) // before protocol 4, a call of set()
}

func (n *namer) visitChild(key any, position int, value any) {
	n.path = append(n.path, step{key, position})
	n.visit(value)
	n.path = n.path[:len(n.path)-1]
}

// keyName spells a dict's key. A key that has no plain spelling goes by its position.
func keyName(key any, position int) string {
	switch key := key.(type) {
	case string:
		return undisguised(key)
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

// name spells the present path.
func (n *namer) name() string {
	parts := n.parts[:0]
	for _, step := range n.path {
		parts = append(parts, keyName(step.key, step.position))
		if n.nameBytes += len(parts[len(parts)-1]) + 1; n.nameBytes > maxHeaderBytes {
			n.err = tooMany("the length of the tensors' names, in bytes,", maxHeaderBytes)
			return ""
		}
	}
	if n.parts = parts; len(parts) == 0 {
		return Unnamed
	}
	return strings.Join(parts, ".")
}

func (n *namer) add(t *Tensor) {
	if n.listed[t] {
		return
	} else if n.listed != nil {
		n.listed[t], t.incidental = true, true
	}
	if len(n.tensors) == maxTensors {
		n.err = tooMany("the number of tensors", maxTensors)
		return
	}
	path := n.name()
	// {"a.b": x, "a": {"b": y}} holds two tensors with one path.
	name := path
	for n.tensors[name] != nil {
		n.repeats[path]++
		name = fmt.Sprintf("%s#%d", path, n.repeats[path]+1)
	}
	n.tensors[name] = t
}
