package main

import (
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/mmcloughlin/avo/attr"
	"github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/ir"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// emitter writes the kernels for one instruction set and one element type.
type emitter struct {
	*build.Context
	isa, goType, prefix string
	width, size, lanes  int // bytes in a vector, bytes in an element, elements in a vector

	table                []uint64 // constants, as the bits of one element each
	labels               int
	declarations, fields strings.Builder
}

func newEmitter(context *build.Context, isa string, width, size int) *emitter {
	e := &emitter{
		Context: context, isa: isa, width: width, size: size, lanes: width / size,
		goType: fmt.Sprint("float", 8*size), prefix: fmt.Sprint(isa, "Float", 8*size),
	}
	// The table starts with two vectors: AVX-512's zip indices, or the window that AVX2 cuts masks from.
	for i := range 2 * e.lanes {
		switch {
		case e.avx512():
			e.table = append(e.table, uint64(i/2+i%2*e.lanes))
		case i < e.lanes:
			e.table = append(e.table, math.MaxUint64)
		default:
			e.table = append(e.table, 0)
		}
	}
	return e
}

func (e *emitter) avx512() bool { return e.width == 64 }

// byType returns the first choice for float32 and the second for float64.
func byType[V any](e *emitter, single, double V) V {
	if e.size == 4 {
		return single
	}
	return double
}

// function starts the kernel that fills one field of kernel.Set. In signature, T is the element type.
func (e *emitter) function(field, signature string, body func()) {
	name := e.prefix + strings.ToUpper(field[:1]) + field[1:]
	signature = strings.ReplaceAll(signature, "T", e.goType)
	fmt.Fprintf(&e.declarations, "\n//go:noescape\nfunc %s%s\n", name, signature)
	fmt.Fprintf(&e.fields, "%s: %s,\n", field, name)

	e.Function(name)
	e.Attributes(attr.NOSPLIT)
	matrix := "struct{Data []" + e.goType + "; Stride int}"
	e.SignatureExpr("func" + strings.ReplaceAll(signature, "Matrix["+e.goType+"]", matrix))
	e.labels = 0
	body()
	e.VZEROUPPER()
	e.RET()
}

func (e *emitter) label(name string) operand.LabelRef {
	e.labels++
	return operand.LabelRef(fmt.Sprint(name, e.labels))
}

func (e *emitter) place(label operand.LabelRef) { e.Label(string(label)) }

// integer loads an int parameter.
func (e *emitter) integer(name string) reg.Register { return e.Load(e.Param(name), e.GP64()) }

// argument returns where a parameter lies on the stack.
func (e *emitter) argument(name string, field ...string) operand.Mem {
	component := e.Param(name)
	for _, f := range field {
		component = component.Field(f)
	}
	basic, err := component.Resolve()
	check(err)
	return basic.Addr
}

// base loads the address of a Matrix parameter's first element.
func (e *emitter) base(matrix string) reg.Register {
	return e.Load(e.Param(matrix).Field("Data").Base(), e.GP64())
}

// inBytes loads a count of elements as a count of bytes.
func (e *emitter) inBytes(count operand.Op) reg.Register {
	r := e.GP64()
	e.MOVQ(count, r)
	e.SHLQ(byType[operand.U8](e, 2, 3), r)
	return r
}

func (e *emitter) stride(matrix string) reg.Register { return e.inBytes(e.argument(matrix, "Stride")) }

// advance moves a pointer on by a number of elements.
func (e *emitter) advance(pointer reg.Register, elements operand.Op) {
	count := e.GP64()
	e.MOVQ(elements, count)
	e.LEAQ(e.at(pointer, count), pointer)
}

// at addresses pointer[index].
func (e *emitter) at(pointer, index reg.Register) operand.Mem {
	return operand.Mem{Base: pointer, Index: index, Scale: uint8(e.size)}
}

// repeat emits a loop that runs body count times, at least once.
func (e *emitter) repeat(count operand.Op, body func()) {
	left := e.GP64()
	e.MOVQ(count, left)
	again := e.loopStart()
	body()
	e.DECQ(left)
	e.JG(again)
}

// loopStart places a label at the start of a cache line, which is worth 2% in the tile.
// No label may come just before it: Go's assembler never finishes a jump to a PCALIGN.
func (e *emitter) loopStart() operand.LabelRef {
	again := e.label("repeat")
	e.Instruction(&ir.Instruction{Opcode: "PCALIGN", Operands: []operand.Op{operand.U8(64)}})
	e.place(again)
	return again
}

func (e *emitter) tableAt(index int) operand.Mem {
	return operand.NewDataAddr(operand.NewStaticSymbol(e.prefix+"Table"), index*e.size)
}

// constantAt returns the address of a constant.
func (e *emitter) constantAt(x float64) operand.Mem {
	bits := byType(e, uint64(math.Float32bits(float32(x))), math.Float64bits(x))
	if !slices.Contains(e.table, bits) {
		e.table = append(e.table, bits)
	}
	return e.tableAt(slices.Index(e.table, bits))
}

func (e *emitter) constantTable() {
	e.StaticGlobal(e.prefix + "Table")
	e.DataAttributes(attr.RODATA | attr.NOPTR)
	for _, bits := range e.table {
		e.AppendDatum(byType[operand.Constant](e, operand.U32(bits), operand.U64(bits)))
	}
}
