package fault

import (
	"math"

	"github.com/torchparity/torchparity/conformance/internal/spec"
	"github.com/torchparity/torchparity/goblock/arch"
)

// distance holds the faults in the ways of knowing a token's place, other than RoPE.
var distance = []*Family{
	{
		ID: "sliding-window", Area: "Positions",
		Explanation: "With a window a query sees the keys that are fewer than window positions away, itself included. Sequences shorter than the window show no mistake in it.",
		Fix:         "Hide key j from query i if |i - j| >= window, in the layers that window_layers names and in no others.",
		Forms: long(
			windowed("the window is ignored", func(s *spec.Steps) { s.Window = 0 }),
			windowed("the window is one too wide", func(s *spec.Steps) { s.Window++ }),
			windowed("the window is one too narrow", func(s *spec.Steps) { s.Window = max(s.Window-1, 1) }),
			windowed("the window hides no later key", func(s *spec.Steps) { s.WindowOnPast = true }),
			windowIn("the window is ignored once tokens are cached", func(c spec.Chunk) bool { return c.Start == 0 }),
			windowIn("the window is ignored for single tokens", func(c spec.Chunk) bool { return c.End-c.Start > 1 }),
			windowIn("the window holds only for single tokens", func(c spec.Chunk) bool { return c.End-c.Start == 1 }),
			window("a query sees only the keys fewer than {} positions away", false),
			window("a query sees no key {} or more positions before it", true),
		),
	},
	{
		ID: "alibi-slopes", Area: "Positions",
		Explanation: "ALiBi subtracts slope × distance from the scaled scores. With n heads, n a power of two, head h has the slope 2^(-8(h+1)/n). Further heads take every other slope of 2n heads.",
		Fix:         "Use those slopes, and add the bias after the scores are scaled.",
		Forms: []*Form{
			slopes("ALiBi is left out", func(int, spec.Dims) float64 { return 0 }),
			slopes("the slopes are 2^(-8(h+1)/nhead), though nhead is no power of two", func(h int, d spec.Dims) float64 { return geometric(h+1, d) }),
			slopes("the slopes count the heads from 0", geometric),
			slopes("the slopes are 2^-(h+1), whatever nhead is", func(h int, _ spec.Dims) float64 { return power(2, -float64(h+1)) }),
			slopes("the slopes are in reverse order", func(h int, d spec.Dims) float64 { return spec.Slope(d.Heads-1-h, d) }),
			slopes("every head has the first slope", func(_ int, d spec.Dims) float64 { return spec.Slope(0, d) }),
			slopes("the slopes have the wrong sign", func(h int, d spec.Dims) float64 { return -spec.Slope(h, d) }),
			slopes("the bias is scaled along with the scores", func(h int, d spec.Dims) float64 { return spec.Slope(h, d) * power(d.Width, -0.5) }),
			fixed("the distance to a later key counts as negative", spec.AtAttention, spec.ALiBi, func(s *spec.Steps) { s.SignedDistance = true }),
			fittedSlopes("the slopes are {} times too large", decades(1, -2, 1), func(v float64, h int, d spec.Dims) float64 { return v * spec.Slope(h, d) }),
			fittedSlopes("the slopes have {} in place of the 8", doublings(0.5, 32), func(v float64, h int, d spec.Dims) float64 { return math.Pow(spec.Slope(h, d), v/8) }),
		},
	},
	{
		ID: "relative-bias", Area: "Positions",
		Explanation: "T5 adds a learned bias by the key's position minus the query's. An encoder spends half of the buckets on each direction, and a decoder all on the past. Every layer of a stack adds the first layer's table.",
		Fix:         "Bucket key - query, with relative_buckets and relative_distance, and add the bias in every layer.",
		Forms: long(
			fixed("the relative bias is left out", spec.AtAttention, spec.Relative, func(s *spec.Steps) { s.Bucket = nil }),
			bucket("the offset is query - key", func(r arch.Relative, offset int) int { return spec.Bucket(r, -offset) }),
			bucket("the offset has no sign", func(r arch.Relative, offset int) int { return spec.Bucket(r, min(offset, -offset)) }),
			bucket("the encoder's and the decoder's ways of bucketing are exchanged", func(r arch.Relative, offset int) int {
				r.Causal = !r.Causal
				return spec.Bucket(r, offset)
			}),
			fitted("the buckets reach to a distance of {}", spec.AtAttention, spec.Relative, doublings(8, 2048), func(s *spec.Steps, reach float64) {
				s.Bucket = func(r arch.Relative, offset int) int {
					r.Distance = int(reach)
					return spec.Bucket(r, offset)
				}
			}).whole().fades(),
		),
	},
	{
		ID: "position-offset", Area: "Positions",
		Explanation: "The first token takes row position_offset of the positions: 0 in GPT-2 and BERT, and 2 in RoBERTa, BART and OPT. RoBERTa does not count padding.",
		Fix:         "Start at position_offset, and follow skip_padding.",
		Forms: []*Form{
			fitted("the first token has position {}", spec.AtEmbedding, 0, []float64{0, 1, 2, 3, 4}, func(s *spec.Steps, first float64) {
				s.FirstPosition = int(first)
			}).whole(),
			fixed("padding is counted", spec.AtEmbedding, spec.Offset, func(s *spec.Steps) { s.SkipPadding = false }),
			fixed("positions start at 0, and padding is counted", spec.AtEmbedding, spec.Offset, func(s *spec.Steps) { s.FirstPosition, s.SkipPadding = 0, false }),
		},
	},
}

func windowed(what string, change func(*spec.Steps)) *Form {
	return fixed(what, spec.AtAttention, spec.Windowed, change)
}

func windowIn(what string, applies func(spec.Chunk) bool) *Form {
	return windowed(what, func(s *spec.Steps) { s.WindowIn = applies })
}

func window(what string, onPast bool) *Form {
	return fitted(what, spec.AtAttention, 0, doublings(2, 4096), func(s *spec.Steps, size float64) {
		s.Window, s.WindowOnPast = int(size), onPast
	}).unless(spec.Cross).whole().fades()
}

func geometric(n int, d spec.Dims) float64 {
	return power(2, -8*float64(n)/float64(d.Heads))
}

func slopes(what string, slope func(head int, d spec.Dims) float64) *Form {
	return fixed(what, spec.AtAttention, spec.ALiBi, func(s *spec.Steps) { s.Slope = slope })
}

func fittedSlopes(what string, guesses []float64, slope func(value float64, head int, d spec.Dims) float64) *Form {
	return fitted(what, spec.AtAttention, spec.ALiBi, guesses, func(s *spec.Steps, value float64) {
		s.Slope = func(head int, d spec.Dims) float64 { return slope(value, head, d) }
	})
}

func bucket(what string, of func(r arch.Relative, offset int) int) *Form {
	return fixed(what, spec.AtAttention, spec.Relative, func(s *spec.Steps) { s.Bucket = of })
}
