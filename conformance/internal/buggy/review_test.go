package buggy

import (
	"context"
	"flag"
	"math"
	"math/rand/v2"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/internal/tolerance"
	"github.com/torchparity/torchparity/conformance/report"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/fixtures"
)

var (
	sweep = flag.Int("sweep", 0, "review every bug alone in both dtypes, and this many pairs and as many triples")
	seed  = flag.Uint64("seed", 1, "chooses the bugs to review")
	only  = flag.String("bugs", "", "review just these bugs together, joined by +, and print the report")
)

// A trial is a program to review.
type trial struct {
	bugs    []bug
	set     string
	float32 bool
}

func (tr trial) names() (names []string) {
	for _, b := range tr.bugs {
		names = append(names, b.name)
	}
	return names
}

func (tr trial) String() string {
	name := strings.Join(tr.names(), "+")
	if tr.float32 {
		name += "+float32"
	}
	return strings.Trim(name+"+"+tr.set, "+")
}

// program computes each case in the case's dtype, as a generic block does.
func (tr trial) program() conformance.Implementation {
	if tr.float32 {
		return newProgram[float32](tr.names()...)
	}
	return byDType{suite.Float32: newProgram[float32](tr.names()...), suite.Float64: newProgram[float64](tr.names()...)}
}

func (tr trial) options(t *testing.T) conformance.ReviewOptions {
	settings, err := suite.ParseSettings(tr.set)
	require.NoError(t, err)
	return conformance.ReviewOptions{Settings: settings}
}

// check requires the review to name the trial's bugs, and nothing else.
func (tr trial) check(t *testing.T) {
	t.Run(tr.String(), func(t *testing.T) {
		t.Parallel()
		r, err := conformance.Review(t.Context(), tr.program(), tr.options(t))
		require.NoError(t, err)
		var want, got []string
		for _, b := range tr.bugs {
			want = append(want, b.id)
		}
		for _, f := range r.Findings {
			got = append(got, f.ID)
		}
		if *only != "" {
			require.NoError(t, report.Text(t.Output(), r))
		}
		slices.Sort(want)
		slices.Sort(got)
		if !slices.Equal(want, got) {
			t.Errorf("MISS -bugs '%v': want %v, got %v", tr, want, got)
		}
		assert.Equal(t, len(want) == 0, r.Verdict == conformance.VerdictPass, "verdict %s", r.Verdict)
	})
}

// showsIn reports whether a bug can be seen in a trial's dtypes.
func (b bug) showsIn(float32Only bool) bool { return !float32Only || b.id != "reduced-precision" }

func TestTheBlockEqualsPyTorchWithoutItsBugs(t *testing.T) {
	recorded, err := suite.Load(fixtures.FS, func(c *suite.Case) bool { // the block has none of the newer variants
		return c.Group != "designs" && reflect.ValueOf(c.Config.Variants).IsZero() && (c.Config.Layer != suite.BERT || c.Config.TypeVocabSize > 0)
	})
	require.NoError(t, err)
	defer recorded.Close()
	r, err := conformance.Check(t.Context(), trial{}.program(), recorded.Cases)
	require.NoError(t, err)
	var text strings.Builder
	require.NoError(t, report.Text(&text, r))
	assert.Equal(t, conformance.VerdictPass, r.Verdict, text.String())
}

func TestTheBlockIsNotAccusedWithoutItsBugs(t *testing.T) {
	sets := []string{""}
	for _, b := range slices.Concat(families...) {
		if *sweep > 0 && !slices.Contains(sets, b.set) {
			sets = append(sets, b.set)
		}
	}
	for _, set := range sets {
		trial{set: set}.check(t)
		trial{set: set, float32: true}.check(t)
	}
}

func TestEachBugIsNamed(t *testing.T) {
	random := rand.New(rand.NewPCG(*seed, 1))
	for _, members := range families {
		chosen, single := random.IntN(4*len(members)), random.IntN(2) == 0 // one member of a quarter of the families
		for i, b := range members {
			for _, float32Only := range []bool{false, true} {
				sampled := i == chosen && float32Only == (single && b.showsIn(true))
				if sampled || *sweep > 0 && b.showsIn(float32Only) {
					trial{[]bug{b}, b.set, float32Only}.check(t)
				}
			}
		}
	}
}

// inHalf is a float32 program that rounds its answers to the case's half precision.
type inHalf struct{ conformance.Implementation }

func (p inHalf) Run(ctx context.Context, cases []*suite.Case) ([]conformance.Answer, error) {
	answers, err := p.Implementation.Run(ctx, cases)
	for i, answer := range answers {
		precision := tolerance.Of(cases[i].Config.DType)
		for j, value := range answer.Tensors[suite.Output].Data {
			answer.Tensors[suite.Output].Data[j] = precision.Round(value)
		}
	}
	return answers, err
}

// In half precision a bug may go unnamed, but never gets another's name, and passes only if the scope says that it may.
func TestNoBugIsMisnamedInHalfPrecision(t *testing.T) {
	random := rand.New(rand.NewPCG(*seed, 4))
	for _, dtype := range []string{suite.BFloat16, suite.Float16} {
		for _, b := range slices.Concat(families...) {
			if !b.showsIn(true) || *sweep == 0 && random.IntN(160) != 0 {
				continue
			}
			tr := trial{[]bug{b}, strings.Trim(b.set+",dtype="+dtype, ","), true}
			t.Run(dtype+"/"+b.name, func(t *testing.T) {
				t.Parallel()
				r, err := conformance.Review(t.Context(), inHalf{tr.program()}, tr.options(t))
				require.NoError(t, err)
				if r.Verdict == conformance.VerdictPass {
					t.Log("passes")
					assert.Contains(t, r.Scope.Unseen, b.id)
				}
				for _, f := range r.Findings {
					if f.ID != b.id {
						t.Log("is", f.ID)
						assert.Equal(t, conformance.Unexplained, f.ID, f.Summary)
					}
				}
			})
		}
	}
}

func TestPairsAndTriplesAreNamed(t *testing.T) {
	cases, err := conformance.ReviewCases(conformance.ReviewOptions{})
	require.NoError(t, err)
	cases = slices.DeleteFunc(cases, func(c *suite.Case) bool { return len(c.Expected) == 0 }) // eachShows needs a threshold
	// A leak changes every answer in a way that nothing can model, so it hides whatever comes with it.
	pool := slices.DeleteFunc(slices.Clone(families), func(members []bug) bool {
		return members[0].set != "" || members[0].id == "state-leak" || members[0].id == conformance.Unexplained
	})
	for size := 2; size <= 3; size++ {
		random := rand.New(rand.NewPCG(*seed, uint64(size)))
		for found := 0; found < max(*sweep, 2); {
			tr := trial{float32: random.IntN(3) == 0}
			for _, i := range random.Perm(len(pool))[:size] {
				tr.bugs = append(tr.bugs, pool[i][random.IntN(len(pool[i]))])
			}
			if !tr.isAnotherBug() && tr.eachShows(t, cases) {
				tr.check(t)
				found++
			}
		}
	}
}

// isAnotherBug reports whether the bugs add up to fewer: ignoring two kinds of mask is one way of ignoring masks.
func (tr trial) isAnotherBug() bool {
	overlaps := [][]string{
		{"mask-ignored", "padding-mask-ignored", "memory-padding-ignored"},
		{"mask-multiplied", "mask-finite-fill"},
		{"norm-affine-dropped", "norms-swapped"},
		{"gelu-tanh", "gelu-sigmoid"},
	}
	normBias := slices.ContainsFunc(tr.names(), func(name string) bool { return strings.Contains(name, "no-norm-bias") })
	if normBias { // both of these families may drop a norm's bias too
		overlaps = append(overlaps, []string{"bias-dropped", "norm-mean-kept"}, []string{"bias-dropped", "norm-affine-dropped"})
	}
	return slices.ContainsFunc(overlaps, func(ids []string) bool {
		return len(slices.DeleteFunc(slices.Clone(tr.bugs), func(b bug) bool { return !slices.Contains(ids, b.id) })) > 1
	})
}

// eachShows reports whether taking out any one bug changes an answer by far more than rounding does.
func (tr trial) eachShows(t *testing.T, cases []*suite.Case) bool {
	answer := func(program conformance.Implementation, n int) conformance.Answer {
		answers, err := program.Run(t.Context(), cases[n:n+1])
		require.NoError(t, err)
		return answers[0]
	}
	all := tr.program()
	for i, b := range tr.bugs {
		others := trial{bugs: slices.Delete(slices.Clone(tr.bugs), i, i+1), float32: tr.float32}.program()
		shows := false
		for n := 0; n < len(cases) && !shows && b.showsIn(tr.float32); n++ {
			random := slices.ContainsFunc(tr.bugs, func(o bug) bool { return o != b && o.id == "dropout-in-eval" }) &&
				!cases[n].Config.Training && cases[n].Config.Dropout > 0
			shows = !random && differ(cases[n], answer(all, n), answer(others, n))
		}
		if !shows {
			return false
		}
	}
	return true
}

func differ(c *suite.Case, with, without conformance.Answer) bool {
	expected, ok := c.Expect(suite.Output)
	a, b := with.Tensors[suite.Output].Data, without.Tensors[suite.Output].Data
	if !ok || b == nil || slices.ContainsFunc(b, math.IsNaN) {
		return false
	}
	const farAboveRounding = 300
	return !slices.EqualFunc(a, b, func(x, y float64) bool { return math.Abs(x-y) <= farAboveRounding*expected.OwnError })
}

// These come together in published code.
func TestUsualCompanionsAreNamed(t *testing.T) {
	for _, names := range []string{
		"view-splits+view-merges", "n-minus-one+std-plus-eps+eps-1e-6+float32", "tanh-gelu+scale-by-d-model+no-bias",
		"norm-flag-inverted+skip-after-norm", "always-pre+skip-after-norm+float32", "mask-unused&padding-unused+no-skip@3+float32",
		"always-final-norm+n-minus-one", "always-final-norm+eps-1e-6",
	} {
		parseTrial(t, names).check(t)
	}
}

// TestChosenBugs reruns a miss: go test -run Chosen -v -bugs 'tanh-gelu+eps-0+float32'.
func TestChosenBugs(t *testing.T) {
	if *only == "" {
		t.Skip("name some with -bugs")
	}
	parseTrial(t, *only).check(t)
}

// parseTrial reads what trial.String writes.
func parseTrial(t *testing.T, text string) (tr trial) {
	all := slices.Concat(families...)
	for text != "" {
		name, after, _ := strings.Cut(text, "+")
		switch i := slices.IndexFunc(all, func(b bug) bool { return b.name == name }); {
		case i >= 0:
			tr.bugs = append(tr.bugs, all[i])
		case name == suite.Float32:
			tr.float32 = true
		case strings.Contains(name, "="):
			tr.set, after = text, ""
		default:
			t.Fatalf("no bug is called %q", name)
		}
		text = after
	}
	return tr
}
