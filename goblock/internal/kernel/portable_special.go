package kernel

import (
	"math"

	"github.com/torchparity/torchparity/goblock/tensor"
)

// float32 needs far fewer terms than package math spends, so it takes the vector kernels' polynomials.

// exp returns eˣ for x ≤ 0.
func exp[T tensor.Float](x T) T {
	if sizeOf[T]() == 8 {
		return T(math.Exp(float64(x)))
	}
	return T(singleExp(float64(x)))
}

func singleExp(x float64) float64 {
	if x < -104 { // 0 in float32
		return 0
	}
	const shifter = 0x1.8p52 + 1023 // leaves round(x/ln 2) plus the exponent bias in the low bits
	shifted := x*math.Log2E + shifter
	r, c := x-(shifted-shifter)*math.Ln2, &singleExpCoefficients
	series := c[0] + r*(c[1]+r*(c[2]+r*(c[3]+r*(c[4]+r*(c[5]+r*c[6])))))
	return series * math.Float64frombits(math.Float64bits(shifted)<<52)
}

// gelu returns x·Φ(x).
func gelu[T tensor.Float](x T) T {
	if sizeOf[T]() == 8 {
		return x * T(gaussian(float64(x)))
	}
	a := min(math.Abs(float64(x)), 15) // the tail is 0 from there on
	inverse := 1 / (a + tailCentre)
	u, c := (a-tailCentre)*inverse, &singleTailCoefficients
	ratio := c[0] + u*(c[1]+u*(c[2]+u*(c[3]+u*(c[4]+u*(c[5]+u*(c[6]+u*(c[7]+u*(c[8]+u*c[9]))))))))
	return T(float64(max(x, 0)) - a*ratio*inverse*singleExp(-a*a/2))
}

// gatedBackward is the backward of x·gate(x).
func gatedBackward[T tensor.Float](gate, density func(float64) float64) Map[T] {
	return formula(func(a, grad, _, _ T) T {
		x := float64(a)
		return grad * T(gate(x)+x*density(x))
	})
}

func gaussian(x float64) float64        { return math.Erfc(-x/math.Sqrt2) / 2 }
func gaussianDensity(x float64) float64 { return math.Exp(-x*x/2) / (math.Sqrt2 * math.SqrtPi) }
func logistic(x float64) float64        { return 1 / (1 + math.Exp(-x)) }
func logisticDensity(x float64) float64 { return logistic(x) * logistic(-x) }

// (1 + tanh z)/2 is the logistic function of 2z.
const (
	tanhLinear = 2 * math.Sqrt2 / math.SqrtPi
	tanhCubic  = 0.044715 * tanhLinear
)

func tanhGate(x float64) float64 { return logistic(x * (tanhLinear + tanhCubic*x*x)) }

func tanhGateDensity(x float64) float64 {
	return logisticDensity(x*(tanhLinear+tanhCubic*x*x)) * (tanhLinear + 3*tanhCubic*x*x)
}
