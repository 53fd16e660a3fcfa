package tensorfile

import (
	"reflect"

	"github.com/torchparity/torchparity/goblock/tensor"
)

// DType is an element type, under PyTorch's name for it.
type DType string

// The usual element types. A file may hold others, such as "complex64" or "float8_e4m3fn".
const (
	Bool     DType = "bool"
	Int8     DType = "int8"
	Int16    DType = "int16"
	Int32    DType = "int32"
	Int64    DType = "int64"
	Uint8    DType = "uint8"
	Uint16   DType = "uint16"
	Uint32   DType = "uint32"
	Uint64   DType = "uint64"
	Float16  DType = "float16"
	BFloat16 DType = "bfloat16"
	Float32  DType = "float32"
	Float64  DType = "float64"
)

// PyTorch counts 4-bit floats in pairs along the last axis, and safetensors one by one.
const (
	float4     DType = "float4_e2m1fn"
	float4Pair DType = "float4_e2m1fn_x2"
)

// dtypeFacts is what each format calls a dtype, and how its bits are laid out.
type dtypeFacts struct {
	bits        int
	safetensors string
	storage     string // the class torch.<storage>Storage
	numpy       string
	integer     bool

	// For floats: the bits of precision, and the exponent of the smallest positive value.
	precision, tiniest int
}

var dtypes = map[DType]dtypeFacts{
	Bool:     {bits: 8, safetensors: "BOOL", storage: "Bool", numpy: "b1"},
	Int8:     {bits: 8, safetensors: "I8", storage: "Char", numpy: "i1", integer: true},
	Int16:    {bits: 16, safetensors: "I16", storage: "Short", numpy: "i2", integer: true},
	Int32:    {bits: 32, safetensors: "I32", storage: "Int", numpy: "i4", integer: true},
	Int64:    {bits: 64, safetensors: "I64", storage: "Long", numpy: "i8", integer: true},
	Uint8:    {bits: 8, safetensors: "U8", storage: "Byte", numpy: "u1", integer: true},
	Uint16:   {bits: 16, safetensors: "U16", numpy: "u2", integer: true},
	Uint32:   {bits: 32, safetensors: "U32", numpy: "u4", integer: true},
	Uint64:   {bits: 64, safetensors: "U64", numpy: "u8", integer: true},
	Float16:  {bits: 16, safetensors: "F16", storage: "Half", numpy: "f2", precision: 11, tiniest: -24},
	BFloat16: {bits: 16, safetensors: "BF16", storage: "BFloat16", precision: 8, tiniest: -133},
	Float32:  {bits: 32, safetensors: "F32", storage: "Float", numpy: "f4", precision: 24, tiniest: -149},
	Float64:  {bits: 64, safetensors: "F64", storage: "Double", numpy: "f8", precision: 53, tiniest: -1074},

	"float8_e4m3fn":   {bits: 8, safetensors: "F8_E4M3", precision: 4, tiniest: -9},
	"float8_e5m2":     {bits: 8, safetensors: "F8_E5M2", precision: 3, tiniest: -16},
	"float8_e4m3fnuz": {bits: 8, safetensors: "F8_E4M3FNUZ", precision: 4, tiniest: -10},
	"float8_e5m2fnuz": {bits: 8, safetensors: "F8_E5M2FNUZ", precision: 3, tiniest: -17},
	"float8_e8m0fnu":  {bits: 8, safetensors: "F8_E8M0", precision: 1, tiniest: -127},

	// These are listed and copied, but not decoded.
	"complex32":     {bits: 32, storage: "ComplexHalf"},
	"complex64":     {bits: 64, safetensors: "C64", storage: "ComplexFloat", numpy: "c8"},
	"complex128":    {bits: 128, storage: "ComplexDouble", numpy: "c16"},
	float4:          {bits: 4, safetensors: "F4"},
	float4Pair:      {bits: 8},
	"float6_e2m3fn": {bits: 6, safetensors: "F6_E2M3"},
	"float6_e3m2fn": {bits: 6, safetensors: "F6_E3M2"},
	"qint8":         {bits: 8, storage: "QInt8"},
	"quint8":        {bits: 8, storage: "QUInt8"},
	"qint32":        {bits: 32, storage: "QInt32"},
	"quint4x2":      {bits: 8, storage: "QUInt4x2"},
	"quint2x4":      {bits: 8, storage: "QUInt2x4"},
}

// dtypesBy indexes the dtypes by one format's names.
func dtypesBy(name func(dtypeFacts) string) map[string]DType {
	index := map[string]DType{}
	for dtype, facts := range dtypes {
		if name(facts) != "" {
			index[name(facts)] = dtype
		}
	}
	return index
}

// Bits returns the width of one element, or 0 for an unknown dtype.
func (d DType) Bits() int { return dtypes[d].bits }

// IsFloat reports whether d is a real floating-point type that [Values] can decode.
func (d DType) IsFloat() bool { return dtypes[d].precision > 0 }

// IsInteger reports whether d is a signed or unsigned integer type.
func (d DType) IsInteger() bool { return dtypes[d].integer }

// IsReal reports whether [Values] can decode d: it is a float type, an integer type or bool.
func (d DType) IsReal() bool { return d == Bool || d.IsFloat() || d.IsInteger() }

// Precision returns a float type's significant bits, and the exponent of its smallest positive value.
// Together they give the spacing of its values. Both are 0 for other types.
func (d DType) Precision() (bits, tiniest int) { return dtypes[d].precision, dtypes[d].tiniest }

func (d DType) size() int { return d.Bits() / 8 }

// holds reports whether d can represent every value of the float type other.
func (d DType) holds(other DType) bool {
	return d == Float64 || d == Float32 && other != Float64
}

// dtypeOf relies on Go naming these types as PyTorch does.
func dtypeOf[T tensor.Element]() DType { return DType(reflect.TypeFor[T]().Name()) }
