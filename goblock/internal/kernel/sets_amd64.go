//go:build !purego

package kernel

import "golang.org/x/sys/cpu"

func vectorSets() (single []*Set[float32], double []*Set[float64]) {
	if cpu.X86.HasAVX512F && cpu.X86.HasAVX512DQ {
		single, double = append(single, &avx512Float32), append(double, &avx512Float64)
	}
	if cpu.X86.HasAVX2 && cpu.X86.HasFMA {
		single, double = append(single, &avx2Float32), append(double, &avx2Float64)
	}
	return single, double
}
