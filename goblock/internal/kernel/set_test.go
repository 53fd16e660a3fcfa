package kernel

import (
	"math"
	"reflect"
	"testing"

	"pgregory.net/rapid"

	"github.com/torchparity/torchparity/goblock/tensor"
)

// Each routine of each set must agree with its portable twin, and touch nothing outside its operands.

func TestMaps(t *testing.T) { forEachSet(t, checkMaps[float32], checkMaps[float64]) }

func checkMaps[T tensor.Float](t *rapid.T, set *Set[T]) {
	rows, cols := size(t, "rows", 4), size(t, "cols", 150)
	a, b, c := matrix[T](t, rows, cols), matrix[T](t, rows, cols), matrix[T](t, rows, cols)
	for i := range b.Data {
		b.Data[i] += 12 // above a, as the exponentials need
	}
	a.Data[generator(t).IntN(cols)] = T(math.NaN())
	ours, twins := reflect.ValueOf(set).Elem(), reflect.ValueOf(portable[T]()).Elem()
	for field := range ours.Type().Fields() {
		if field.Type != reflect.TypeFor[Map[T]]() {
			continue
		}
		got := matrix[T](t, rows, cols)
		want := got.clone()
		ours.FieldByIndex(field.Index).Interface().(Map[T])(rows, cols, got, a, b, c, 7)
		twins.FieldByIndex(field.Index).Interface().(Map[T])(rows, cols, want, a, b, c, 7)
		agree(t, field.Name, want.Data, got.Data, 8)
	}
}

func TestTile(t *testing.T) { forEachSet(t, checkTile[float32], checkTile[float64]) }

func checkTile[T tensor.Float](t *rapid.T, set *Set[T]) {
	rows, cols, depth := size(t, "rows", 20), size(t, "cols", 140), size(t, "depth", 40)
	a, aStep := matrix[T](t, rows, depth), 1
	if rapid.Bool().Draw(t, "transposed") {
		a = matrix[T](t, depth, rows)
		a.Stride, aStep = 1, a.Stride
	}
	b, got := matrix[T](t, depth, roundUp(cols, lineWidth[T]())), matrix[T](t, rows, cols)
	add := rapid.SampledFrom([]Matrix[T]{{}, got, Repeated(normals[T](t, cols))}).Draw(t, "add")
	want := got.clone()
	for row := range rows {
		for col := range cols {
			sum := 0.0
			for k := range depth {
				sum += float64(a.Data[row*a.Stride+k*aStep]) * float64(b.Data[k*b.Stride+col])
			}
			if add.Data != nil {
				sum += float64(add.At(row, col).Data[0])
			}
			want.At(row, col).Data[0] = T(sum)
		}
	}
	set.tile(rows, cols, depth, got, a, aStep, b, add, b)
	agree(t, "c", want.Data, got.Data, 8)
}

func TestTranspose(t *testing.T) { forEachSet(t, checkTranspose[float32], checkTranspose[float64]) }

func checkTranspose[T tensor.Float](t *rapid.T, set *Set[T]) {
	rows, cols := size(t, "rows", 50), size(t, "cols", 50)
	src, got := matrix[T](t, rows, cols), matrix[T](t, cols, rows)
	want := got.clone()
	set.transpose(rows, cols, got, src)
	portableTranspose(rows, cols, want, src)
	agree(t, "dst", want.Data, got.Data, 0)
}

// twin runs a routine of both sets on copies of the same operands, and compares all of them afterwards.
func twin[T tensor.Float](t *rapid.T, set *Set[T], ulps float64, run func(*Set[T], []Matrix[T]), operands ...Matrix[T]) {
	copies := make([]Matrix[T], len(operands))
	for i, m := range operands {
		copies[i] = m.clone()
	}
	run(set, operands)
	run(portable[T](), copies)
	for i := range operands {
		agree(t, "operand "+string(rune('0'+i)), copies[i].Data, operands[i].Data, ulps)
	}
}

func TestSoftmax(t *testing.T) { forEachSet(t, checkSoftmax[float32], checkSoftmax[float64]) }

func checkSoftmax[T tensor.Float](t *rapid.T, set *Set[T]) {
	rows, cols := size(t, "rows", 20), size(t, "cols", 100)
	scores := matrix[T](t, rows, cols)
	scores.Data[0], scores.Data[cols-1] = T(math.Inf(-1)), 500
	twin(t, set, 8, func(s *Set[T], m []Matrix[T]) { s.softmax(rows, cols, m[0], m[1], m[2], m[3]) },
		scores, matrix[T](t, 1, cols), matrix[T](t, 1, cols), matrix[T](t, 1, cols))
}

func TestNorm(t *testing.T) { forEachSet(t, checkNorm[float32], checkNorm[float64]) }

func checkNorm[T tensor.Float](t *rapid.T, set *Set[T]) {
	rows, cols := size(t, "rows", 4), size(t, "cols", 200)
	x, centre, share := matrix[T](t, rows, cols), T(rapid.IntRange(0, 1).Draw(t, "centre")), 1/T(cols)
	mean := rapid.SampledFrom([]T{0, 1e4}).Draw(t, "mean") // a large one must cost no accuracy
	for i := range x.Data {
		x.Data[i] += mean
	}
	row := func() Matrix[T] { return matrix[T](t, 1, cols) }
	twin(t, set, 8, func(s *Set[T], m []Matrix[T]) { s.norm(rows, cols, m[0], m[1], m[2], m[3], 0.1, centre, share) },
		matrix[T](t, rows, cols), x, row(), row())
	twin(t, set, 16, func(s *Set[T], m []Matrix[T]) {
		s.normBackward(rows, cols, m[0], m[1], m[2], m[3], m[4], m[5], 0.1, centre, share)
	}, matrix[T](t, rows, cols), x, matrix[T](t, rows, cols), row(), row(), row())
}

func TestAdam(t *testing.T) { forEachSet(t, checkAdam[float32], checkAdam[float64]) }

func checkAdam[T tensor.Float](t *rapid.T, set *Set[T]) {
	cols := size(t, "cols", 150)
	row := func() Matrix[T] { return matrix[T](t, 1, cols) }
	square := row()
	set.Mul(1, cols, square, square, square, Matrix[T]{}, 0)
	twin(t, set, 8, func(s *Set[T], m []Matrix[T]) {
		s.adam(1, cols, m[0], m[1], m[2], m[3], 0.1, 0.99, 0.1, 0.98, 0.02, 1.5, 0.1, 0.01)
	}, row(), row(), row(), square)
}
