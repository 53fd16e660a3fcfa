package tensorfile

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"sync"
	"unsafe"

	"github.com/x448/float16"

	"github.com/torchparity/torchparity/goblock/tensor"
)

// Decode converts raw, little-endian elements of the given dtype into dst, which has room for all of them.
// Any value but zero is a true bool. A value that is not a whole number in range is no int64, and an error.
func Decode[T tensor.Element](dst []T, raw []byte, dtype DType) error {
	if err := dtype.decodable(); err != nil {
		return err
	}
	count := len(raw) / dtype.size()
	if count > len(dst) {
		return fmt.Errorf("%d values do not fit in room for %d", count, len(dst))
	}
	switch dst := any(dst[:count]).(type) {
	case []float32:
		decodeNumbers(dst, raw, dtype)
	case []float64:
		decodeNumbers(dst, raw, dtype)
	case []bool:
		decodeBools(dst, raw, dtype)
	case []int64:
		decodeNumbers(dst, raw, dtype)
		return checkIntegers(dst, raw, dtype)
	}
	return nil
}

func (d DType) decodable() error {
	if !d.IsReal() {
		return fmt.Errorf("its dtype is %s, which cannot be read as real numbers", d)
	}
	return checkHost()
}

type number interface{ tensor.Float | int64 }

func decodeNumbers[T number](dst []T, raw []byte, dtype DType) {
	switch dtype {
	case Float32:
		convert[float32](dst, raw)
	case Float64:
		convert[float64](dst, raw)
	case Float16:
		table := float16Values()
		for i, bits := range viewAs[uint16](raw) {
			dst[i] = T(table[bits])
		}
	case BFloat16:
		for i, bits := range viewAs[uint16](raw) {
			dst[i] = T(math.Float32frombits(uint32(bits) << 16))
		}
	case Bool:
		for i, b := range raw {
			dst[i] = T(min(b, 1))
		}
	case Int8:
		convert[int8](dst, raw)
	case Int16:
		convert[int16](dst, raw)
	case Int32:
		convert[int32](dst, raw)
	case Int64:
		convert[int64](dst, raw)
	case Uint8:
		convert[uint8](dst, raw)
	case Uint16:
		convert[uint16](dst, raw)
	case Uint32:
		convert[uint32](dst, raw)
	case Uint64:
		convert[uint64](dst, raw)
	default:
		table := float8Values()[dtype]
		for i, bits := range raw {
			dst[i] = T(table[bits])
		}
	}
}

func convert[From number | int8 | int16 | int32 | uint8 | uint16 | uint32 | uint64, To number](dst []To, raw []byte) {
	source := viewAs[From](raw)
	dst = dst[:len(source)]
	for i, value := range source {
		dst[i] = To(value)
	}
}

func decodeBools(dst []bool, raw []byte, dtype DType) {
	if dtype == Bool {
		for i, b := range raw {
			dst[i] = b != 0
		}
		return
	}
	for i, value := range decodeFloat64(raw, dtype) {
		dst[i] = value != 0
	}
}

// checkIntegers refuses values that lost something on their way into an int64.
func checkIntegers(decoded []int64, raw []byte, dtype DType) error {
	if dtype != Uint64 && !dtype.IsFloat() {
		return nil
	}
	for i, value := range decodeFloat64(raw, dtype) {
		if float64(decoded[i]) != value || dtype != Uint64 && value >= 1<<63 {
			return fmt.Errorf("it holds %v, which is not an int64", value)
		}
	}
	return nil
}

func decodeFloat64(raw []byte, dtype DType) []float64 {
	values := make([]float64, len(raw)/dtype.size())
	decodeNumbers(values, raw, dtype)
	return values
}

// castFloats rounds raw floats of one dtype into dst, in another.
func castFloats(dst []byte, to DType, raw []byte, from DType) error {
	switch to {
	case Float64:
		return Decode(viewAs[float64](dst), raw, from)
	case Float32:
		return Decode(viewAs[float32](dst), raw, from)
	case Float16, BFloat16:
		// PyTorch also rounds a float64 twice, through float32.
		halves := viewAs[uint16](dst)
		values := make([]float32, len(halves))
		decodeNumbers(values, raw, from)
		for i, value := range values {
			if to == Float16 {
				halves[i] = float16.Fromfloat32(value).Bits()
			} else {
				halves[i] = roundToBFloat16(value)
			}
		}
		return nil
	}
	return fmt.Errorf("cannot cast %s to %s", from, to)
}

func roundToBFloat16(value float32) uint16 {
	if math.IsNaN(float64(value)) {
		return 0x7fc0
	}
	bits := math.Float32bits(value)
	return uint16((bits + 0x7fff + bits>>16&1) >> 16) // to nearest, ties to even
}

var float16Values = sync.OnceValue(func() *[1 << 16]float32 {
	var table [1 << 16]float32
	for bits := range table {
		table[bits] = float16.Frombits(uint16(bits)).Float32()
	}
	return &table
})

var float8Values = sync.OnceValue(func() map[DType]*[256]float32 {
	tables := map[DType]*[256]float32{}
	for dtype, facts := range dtypes {
		if facts.bits == 8 && facts.precision > 0 {
			tables[dtype] = new([256]float32)
			for bits := range 256 {
				tables[dtype][bits] = float32(float8Value(dtype, bits))
			}
		}
	}
	return tables
})

// float8Value follows the suffixes: "fn" has no infinity, "uz" uses -0 for NaN, and "u" has no sign.
func float8Value(dtype DType, bits int) float64 {
	precision, tiniest := dtype.Precision()
	magnitude, sign := bits&0x7f, float64(1-bits>>7*2)
	switch {
	case dtype == "float8_e5m2":
		return float64(float16.Frombits(uint16(bits) << 8).Float32())
	case dtype == "float8_e8m0fnu" && bits < 0xff:
		return math.Ldexp(1, bits+tiniest)
	case dtype == "float8_e8m0fnu",
		dtype == "float8_e4m3fn" && magnitude == 0x7f,
		strings.HasSuffix(string(dtype), "uz") && bits == 0x80:
		return math.NaN()
	}
	leadingOne := 1 << (precision - 1)
	if magnitude < leadingOne {
		return sign * math.Ldexp(float64(magnitude), tiniest)
	}
	return sign * math.Ldexp(float64(leadingOne+magnitude%leadingOne), tiniest+magnitude/leadingOne-1)
}

// swapBytes turns big-endian elements into little-endian ones.
func swapBytes(raw []byte, dtype DType) {
	width := dtype.size()
	if strings.HasPrefix(string(dtype), "complex") {
		width /= 2
	}
	for word := range slices.Chunk(raw, width) {
		slices.Reverse(word)
	}
}

// viewAs and bytesOf reinterpret memory. The formats are little-endian, as is every platform that goblock supports.
func viewAs[T any](raw []byte) []T {
	if len(raw) == 0 {
		return nil
	}
	return unsafe.Slice((*T)(unsafe.Pointer(&raw[0])), len(raw)/int(unsafe.Sizeof(*new(T))))
}

func bytesOf[T any](values []T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(values))), len(values)*int(unsafe.Sizeof(*new(T))))
}

// checkHost refuses a machine on which the files' little-endian bytes cannot be taken as numbers in place.
func checkHost() error {
	if bigEndianHost {
		return errors.New("this machine is big-endian, and tensors are read and written only on little-endian ones")
	}
	return nil
}

var bigEndianHost = binary.NativeEndian.Uint16([]byte{1, 0}) != 1
