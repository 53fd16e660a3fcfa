package main

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"math"
	"os"
)

// Tensor is row-major data. An absent tensor has no shape and no data.
type Tensor struct {
	Shape []int
	Data  []Real  // a floating tensor's values
	Bools []bool  // or a bool mask's
	IDs   []int64 // or token ids
}

// Tensors are found by PyTorch's names.
type Tensors map[string]Tensor

// A safetensors file is the length of a JSON header, the header with one entry for each tensor, and the data.
type entry struct {
	DType   string `json:"dtype"`
	Shape   []int  `json:"shape"`
	Offsets [2]int `json:"data_offsets"`
}

var littleEndian = binary.LittleEndian

func readTensors(path string) (Tensors, error) {
	file, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	start := 8 + int(littleEndian.Uint64(file))
	var header map[string]entry
	if err := json.Unmarshal(file[8:start], &header); err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	delete(header, "__metadata__")
	tensors := Tensors{}
	for name, e := range header {
		raw := file[start+e.Offsets[0] : start+e.Offsets[1]]
		t := Tensor{Shape: e.Shape}
		switch e.DType {
		case "BF16":
			t.Data = decode(raw, 2, func(b []byte) Real { return Real(math.Float32frombits(uint32(littleEndian.Uint16(b)) << 16)) })
		case "F16":
			t.Data = decode(raw, 2, func(b []byte) Real { return Real(fromFloat16(littleEndian.Uint16(b))) })
		case "F32":
			t.Data = decode(raw, 4, func(b []byte) Real { return Real(math.Float32frombits(littleEndian.Uint32(b))) })
		case "F64":
			t.Data = decode(raw, 8, func(b []byte) Real { return Real(math.Float64frombits(littleEndian.Uint64(b))) })
		case "BOOL":
			t.Bools = decode(raw, 1, func(b []byte) bool { return b[0] != 0 })
		case "I64":
			t.IDs = decode(raw, 8, func(b []byte) int64 { return int64(littleEndian.Uint64(b)) })
		default:
			return nil, fmt.Errorf("%s: %s has dtype %s", path, name, e.DType)
		}
		tensors[name] = t
	}
	return tensors, nil
}

func fromFloat16(bits uint16) float64 {
	sign, exponent, fraction := 1-2*float64(bits>>15), int(bits>>10&31), float64(bits&1023)
	switch {
	case exponent == 0:
		return sign * math.Ldexp(fraction, -24)
	case exponent < 31:
		return sign * math.Ldexp(1024+fraction, exponent-25)
	case fraction == 0:
		return sign * math.Inf(1)
	}
	return math.NaN()
}

func decode[T any](raw []byte, size int, element func([]byte) T) []T {
	values := make([]T, len(raw)/size)
	for i := range values {
		values[i] = element(raw[i*size:])
	}
	return values
}

// writeTensors answers a case in half precision with float32, which holds such values exactly.
func writeTensors(path string, tensors Tensors, dtype string) error {
	header := map[string]entry{}
	var data []byte
	code := "F32"
	if dtype == "float64" {
		code = "F64"
	}
	for name, t := range tensors {
		start := len(data)
		for _, value := range t.Data {
			if code == "F32" {
				data = littleEndian.AppendUint32(data, math.Float32bits(float32(value)))
			} else {
				data = littleEndian.AppendUint64(data, math.Float64bits(float64(value)))
			}
		}
		header[name] = entry{code, append([]int{}, t.Shape...), [2]int{start, len(data)}}
	}
	text, err := json.Marshal(header)
	if err != nil {
		return err
	}
	file := append(littleEndian.AppendUint64(nil, uint64(len(text))), text...)
	return os.WriteFile(path, append(file, data...), 0o644)
}
