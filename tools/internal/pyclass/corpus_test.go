package pyclass_test

import (
	"bytes"
	"cmp"
	"flag"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"text/tabwriter"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/conformance"
)

var wholeCorpus = flag.Bool("whole-corpus", false, "also review the rows whose verdict or id is pending, and the correct ports at real sizes")

// corpusPort is a correct port of a class in testdata/against/corpus/references.py.
type corpusPort struct {
	reference, set string
	bugs           []corpusBug
	spellings      []corpusSpelling
}

// corpusSpelling is another correct spelling of a port. With no texts it is the port itself.
type corpusSpelling struct {
	old, new string
	// pending is set if reviews still fail it.
	pending bool
}

func (w corpusSpelling) texts() []string {
	if w.old == "" {
		return nil
	}
	return []string{w.old, w.new}
}

// corpusBug is one text of a port replaced. Its id and line are the true ones, whatever a review says.
type corpusBug struct {
	id, old, new string
	// firstUse is a text of the line that first uses the wrong value. A review may give it in place of the planted line.
	firstUse string
	// renamed holds further old and new texts, which are not the bug.
	renamed []string
	// also is a second finding that is true as well, and may follow the first.
	also string
	// set, if not empty, takes the place of the port's.
	set string
	// pending is what reviews still get wrong about this bug. It is counted, and does not fail the test.
	pending shortfall
}

func (b corpusBug) texts() []string { return append([]string{b.old, b.new}, b.renamed...) }

// isNamed says whether reviews are held to the id.
func (b corpusBug) isNamed() bool { return b.pending&(missed|misnamed) == 0 }

// shortfall is a set of things that a review got wrong.
type shortfall int

const (
	missed shortfall = 1 << iota
	misnamed
	misplaced
)

// The sizes of a reference with as many key heads as query heads.
const (
	ungroupedWidths = "d_model=32,nhead=4,dim_feedforward=24"
	ungrouped       = ungroupedWidths + ",seq=9"
)

var corpus = []corpusPort{
	{
		reference: "Encoder", set: ungrouped,
		bugs: []corpusBug{
			{id: "attention-scale", old: "/ math.sqrt(self.size)", new: "/ math.sqrt(dim)"},
			{id: "norm-mean-kept", old: "centred = x - x.mean(-1, keepdim=True)", new: "centred = x", firstUse: "variance = "},
			{id: "norm-unbiased-variance", old: "/ x.shape[-1]", new: "/ (x.shape[-1] - 1)", firstUse: "unit = "},
			{id: "norm-eps-outside-sqrt", old: "torch.sqrt(variance + 1e-5)", new: "(torch.sqrt(variance) + 1e-5)"},
			{id: "norm-eps-value", old: "variance + 1e-5", new: "variance + 1e-12"},
			{id: "norm-affine-dropped", old: "return unit * self.gamma + self.beta", new: "return unit", firstUse: "wide = ", also: conformance.WeightUnmatched},
			{id: "norm-placement", old: "self.ln1(x + attended)", new: "x + self.ln1(attended)"},
			{id: "norm-missing", old: "self.ln1(x + attended)", new: "x + attended", firstUse: "wide = ", also: conformance.WeightUnmatched},
			{id: "head-split", old: "length, self.heads, self.size).transpose(1, 2)", new: "length, self.size, self.heads).permute(0, 3, 1, 2)", firstUse: "scores = q @"},
			{id: "head-merge", old: "context.transpose(1, 2)", new: "context.permute(0, 2, 3, 1)", firstUse: "attended = "},
			{id: "head-merge", old: "context.transpose(1, 2).reshape", new: "context.reshape", firstUse: "attended = "},
			{id: "softmax-axis", old: "dim=-1", new: "dim=1", also: "nan-at-padding"},
			{id: "gelu-tanh", old: "F.gelu(wide)", new: `F.gelu(wide, approximate="tanh")`},
			{id: "gelu-sigmoid", old: "F.gelu(wide)", new: "wide * torch.sigmoid(1.702 * wide)"},
			{id: "activation-swapped", old: "F.gelu(wide)", new: "F.relu(wide)", firstUse: "fed = "},
			{id: "bias-dropped", old: "self.fc2(bent)", new: "F.linear(bent, self.fc2.weight)", also: conformance.WeightUnmatched},
			{id: "residual-dropped", old: "self.ln2(y + fed)", new: "self.ln2(fed)"},
			{id: "padding-mask-ignored", old: "scores = scores.masked_fill(", new: "scores.masked_fill(", firstUse: "shares = "},
			// It is left unexplained.
			{id: "reduced-precision", old: "torch.softmax(scores, dim=-1)", new: "torch.softmax(scores.half(), dim=-1).to(x.dtype)", pending: misnamed},
			// The shift cancels in the softmax, and costs float32 four digits.
			{id: "reduced-precision", old: "torch.softmax(scores, dim=-1)", new: "torch.softmax(scores - 1e4, dim=-1)"},
			{id: conformance.Unexplained, old: "F.gelu(wide)", new: "F.gelu(wide).clamp(max=1.5)"},
		},
		spellings: []corpusSpelling{
			{old: "F.gelu(wide)", new: "0.5 * wide * (1 + torch.erf(wide / math.sqrt(2)))"},
			{old: "q @ k.transpose(-1, -2) / math.sqrt(self.size)", new: "(q * self.size**-0.25) @ (k * self.size**-0.25).mT"},
			{old: "centred.square().sum(-1, keepdim=True) / x.shape[-1]", new: "x.var(-1, correction=0, keepdim=True)"},
			// A weight under a name of its own may be stored transposed.
			{old: "self.out(merged)", new: "merged @ self.out.weight + self.out.bias"},
		},
	},
	{
		reference: "Decoder",
		bugs: []corpusBug{
			{id: "rope-base", old: "10000.0 **", new: "500000.0 **"},
			{id: "rope-direction", old: "a * cos - b * sin, a * sin + b * cos", new: "a * cos + b * sin, b * cos - a * sin"},
			{id: "rope-pairing", old: "x.chunk(2, -1)", new: "x[..., 0::2], x[..., 1::2]", firstUse: "a * cos"},
			{id: "rope-missing", old: "turn(self.ln_q(q), angles), turn(self.ln_k(k), angles)", new: "self.ln_q(q), self.ln_k(k)", firstUse: "torch.einsum"},
			{id: "gqa-head-order", old: "t.repeat_interleave(self.copies, 1)", new: "t.repeat(1, self.copies, 1, 1)"},
			{id: "rope-scaling", old: "torch.outer(torch.arange(length),", new: "torch.outer(torch.arange(length) / 4,"},
			{id: "qk-norm", old: "turn(self.ln_q(q), angles), turn(self.ln_k(k), angles)", new: "self.ln_q(turn(q, angles)), self.ln_k(turn(k, angles))"},
			{id: "soft-cap", old: "20.0 * torch.tanh(scores / 20.0)", new: "scores", firstUse: "shares = "},
			{id: "sliding-window", old: ".triu(-5)", new: ".triu(-6)"},
			{id: "sliding-window", old: ".tril().triu(-5)", new: ".tril()", firstUse: "shares = "},
			{id: "causal-off-by-one", old: ".tril()", new: ".tril(1)"},
			{id: "mask-ignored", old: ".tril().triu(-5)", new: ".triu(-5)", firstUse: "shares = "},
			{id: "swiglu-swapped", old: "F.silu(self.gate(z)) * self.up(z)", new: "F.silu(self.up(z)) * self.gate(z)"},
			{id: "padding-mask-ignored", old: "seen = seen & keep", new: "seen = seen | seen & keep", firstUse: "shares = "},
			{
				id: "padding-mask-ignored", old: "seen = seen & keep.view(batch, 1, 1, length)", new: "pass", firstUse: "shares = ",
				renamed: []string{"keep=None", "padding_mask=None", "if keep", "if padding_mask"},
			},
			{id: "norm-mean-subtracted", old: "x / torch.sqrt(x.square().mean(-1, keepdim=True) + 1e-6)", new: "F.layer_norm(x, x.shape[-1:], eps=1e-6)"},
			{id: "norm-gain-offset", old: "unit * self.gain", new: "unit * (1 + self.gain)"},
			{id: "residual-from-normed", old: "h = x + self.o_proj", new: "h = y + self.o_proj"},
			{id: "residual-dropped", old: "return h + self.down", new: "return self.down"},
			// It has the reference's name and shape, so it is filled as it is.
			{id: "weight-transposed", old: "self.o_proj(merged)", new: "merged @ self.o_proj.weight"},
			{id: "softmax-axis", old: "softmax(-1)", new: "softmax(-2)"},
			{id: "reduced-precision", set: pinned + ",dtype=bfloat16", old: "x.square().mean(-1, keepdim=True)", new: "(1 + x.square().mean(-1, keepdim=True) - 1)"},
			{id: "norms-swapped", old: "self.ln_q(q), angles), turn(self.ln_k(k)", new: "self.ln_k(q), angles), turn(self.ln_q(k)"},
			{id: conformance.ReferenceEdit, old: "self.ln2(h)", new: "self.ln2(x)"},
			{id: conformance.WeightUnmatched, old: "nn.Linear(ffn_dim, dim, bias=False)", new: "nn.Linear(ffn_dim, dim)", firstUse: "self.down(inner)", also: conformance.Unexplained},
		},
		spellings: []corpusSpelling{
			{old: "t.repeat_interleave(self.copies, 1)", new: "t[:, :, None].expand(-1, -1, self.copies, -1, -1).flatten(1, 2)"},
			// A mask of queries by keys would add an axis here, and raise no error.
			{old: "keep.view(batch, 1, 1, length)", new: "keep[:, None, None]"},
			// Queries and keys that are reordered alike give the same scores.
			{old: "torch.cat([a * cos - b * sin, a * sin + b * cos], -1)", new: "torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(-2)"},
		},
	},
	{
		reference: "Experts", set: ungrouped,
		bugs: []corpusBug{
			// It is put a line after its first use.
			{id: "moe-not-renormalised", old: "best / best.sum(-1, keepdim=True)", new: "best", firstUse: "share = ", pending: misplaced},
			{id: "attention-scale", old: "is_causal=True", new: "is_causal=True, scale=1.0"},
			{id: "mask-ignored", old: "q, k, v, is_causal=True", new: "q, k, v"},
		},
		spellings: []corpusSpelling{{old: "best / best.sum(-1, keepdim=True)", new: "self.router(y).gather(-1, chosen).softmax(-1)"}},
	},
	{
		reference: "Model", set: ungrouped,
		bugs: []corpusBug{
			{id: "position-offset", old: "torch.arange(input_ids.shape[1])", new: "torch.arange(input_ids.shape[1]) + 2"},
			{id: "embedding-scale", old: "self.wte(input_ids) * math.sqrt(self.wte.embedding_dim)", new: "self.wte(input_ids)", firstUse: "words + places"},
			{id: "activation-swapped", old: "F.relu(", new: "(F.gelu if self.index else F.relu)("},
			{id: conformance.ReferenceEdit, old: "F.linear(self.ln_f(x), self.wte.weight)", new: "self.ln_f(x) @ self.wte.weight.T / 2"},
		},
	},
}

func (p corpusPort) file() string { return filepath.Join("corpus", strings.ToLower(p.reference)+".py") }

// review returns the report on the port with some texts replaced, and the path of that file.
func (p corpusPort) review(t *testing.T, oldAndNew ...string) (*conformance.Report, string) {
	t.Helper()
	file := planted(t, p.file(), oldAndNew...)
	return comparison{reference: "testdata/against/corpus/references.py:" + p.reference, class: file + ":Port", set: p.set}.review(t), file
}

// lines returns the numbers of the planted line and of the first use, or 0 for a use that is not given.
func (b corpusBug) lines(t *testing.T, p corpusPort) (plantedAt, usedAt int) {
	t.Helper()
	text, err := os.ReadFile(filepath.Join("testdata", "against", p.file()))
	require.NoError(t, err)
	lineOf := func(part string) int {
		require.Equal(t, 1, strings.Count(string(text), part), "%s in %s", part, p.file())
		before, _, _ := strings.Cut(string(text), part)
		return 1 + strings.Count(before, "\n")
	}
	require.NotContains(t, b.old+b.new, "\n", "a planting must not move the lines")
	if b.firstUse != "" {
		usedAt = lineOf(b.firstUse)
	}
	return lineOf(b.old), usedAt
}

// corpusScore counts the reviews of one port, or of all.
type corpusScore struct{ planted, caught, named, atLine, atUse, pending, spellings, passed int }

func (s *corpusScore) add(other corpusScore) {
	*s = corpusScore{
		s.planted + other.planted, s.caught + other.caught, s.named + other.named, s.atLine + other.atLine,
		s.atUse + other.atUse, s.pending + other.pending, s.spellings + other.spellings, s.passed + other.passed,
	}
}

func (s corpusScore) row(name string) string {
	return fmt.Sprintf("%s\t%d\t%d\t%d\t%d\t%d\t%d\t%d of %d\n", name, s.planted, s.caught, s.named, s.atLine, s.atUse, s.pending, s.passed, s.spellings)
}

func oneIf(is bool) int {
	if is {
		return 1
	}
	return 0
}

func (s *corpusScore) reviewBug(t *testing.T, p corpusPort, bug corpusBug) {
	s.add(corpusScore{planted: 1, pending: oneIf(bug.pending != 0)})
	plantedAt, usedAt := bug.lines(t, p)
	p.set = cmp.Or(bug.set, p.set)
	r, file := p.review(t, bug.texts()...)
	var first conformance.Finding
	if len(r.Findings) > 0 {
		first = r.Findings[0]
	}
	isCaught := r.Verdict == conformance.VerdictFail
	isNamed := slices.Equal(findingIDs(r), []string{bug.id}) || slices.Equal(findingIDs(r), []string{bug.id, bug.also})
	isInPort := filepath.Base(first.Source.File) == filepath.Base(file)
	isAtLine, isAtUse := isInPort && first.Source.Line == plantedAt, isInPort && usedAt > 0 && first.Source.Line == usedAt
	s.add(corpusScore{caught: oneIf(isCaught), named: oneIf(isNamed), atLine: oneIf(isAtLine), atUse: oneIf(isAtUse)})

	expect(t, isCaught, bug.pending&missed != 0, "a failure", r)
	expect(t, isNamed, bug.pending&misnamed != 0, bug.id, r)
	expect(t, isAtLine || isAtUse, bug.pending&misplaced != 0, fmt.Sprint("line ", plantedAt), r)
}

func (s *corpusScore) reviewSpelling(t *testing.T, p corpusPort, spelling corpusSpelling) {
	s.add(corpusScore{spellings: 1, pending: oneIf(spelling.pending)})
	r, _ := p.review(t, spelling.texts()...)
	passes := r.Verdict == conformance.VerdictPass
	s.passed += oneIf(passes)
	expect(t, passes, spelling.pending, "a pass", r)
}

// expect fails the test if something does not hold of a report, unless that is pending.
func expect(t *testing.T, holds, isPending bool, want string, r *conformance.Report) {
	t.Helper()
	said := string(r.Verdict)
	for _, f := range r.Findings {
		said += fmt.Sprintf("; %s at line %d (%s): %s", f.ID, f.Source.Line, f.Source.Text, f.Summary)
	}
	switch {
	case !isPending:
		assert.True(t, holds, "want %s, got %s", want, said)
	case holds:
		t.Logf("no longer pending: %s", want)
	default:
		t.Logf("pending: want %s, got %s", want, said)
	}
}

// The figures come from: go test ./tools/internal/pyclass -run TestCorpus -v -timeout 30m -whole-corpus
func TestCorpusOfPorts(t *testing.T) {
	var total corpusScore
	var summary strings.Builder
	table := tabwriter.NewWriter(&summary, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "reference\tplanted\tcaught\trightly named\tat its line\tat its first use\tpending\tspellings passed")
	for _, port := range corpus {
		var score corpusScore
		t.Run(port.reference, func(t *testing.T) {
			t.Run("correct", func(t *testing.T) { score.reviewSpelling(t, port, corpusSpelling{}) })
			for i, spelling := range port.spellings {
				if *wholeCorpus || !spelling.pending {
					t.Run(fmt.Sprint("spelling ", i+1), func(t *testing.T) { score.reviewSpelling(t, port, spelling) })
				}
			}
			for _, bug := range port.bugs {
				if *wholeCorpus || bug.isNamed() {
					t.Run(bug.id, func(t *testing.T) { score.reviewBug(t, port, bug) })
				}
			}
			if *wholeCorpus {
				port.set = "none"
				t.Run("correct at real sizes", func(t *testing.T) { score.reviewSpelling(t, port, corpusSpelling{}) })
			}
		})
		fmt.Fprint(table, score.row(port.reference))
		total.add(score)
	}
	fmt.Fprint(table, total.row("total"))
	require.NoError(t, table.Flush())
	t.Log("\n" + summary.String())
}

// This needs no Python, and takes in the rows that the sample leaves out.
func TestCorpusRowsFitTheirPorts(t *testing.T) {
	for _, port := range corpus {
		for _, bug := range port.bugs {
			bug.lines(t, port)
			planted(t, port.file(), bug.texts()...)
		}
		for _, spelling := range port.spellings {
			planted(t, port.file(), spelling.texts()...)
		}
	}
}

// idsInPython returns each id of the catalogue that pyref has as a string, with a file that has it.
func idsInPython(t *testing.T) map[string]string {
	t.Helper()
	root := os.DirFS(filepath.Join("..", "..", ".."))
	catalogue, err := fs.ReadFile(root, "docs/faults.md")
	require.NoError(t, err)
	headings := regexp.MustCompile("(?m)^### `([a-z0-9-]+)`").FindAllStringSubmatch(string(catalogue), -1)
	found := map[string]string{}
	require.NoError(t, fs.WalkDir(root, "pyref", func(path string, _ fs.DirEntry, err error) error {
		if err != nil || filepath.Ext(path) != ".py" || strings.Contains(path, "/tests/") {
			return err
		}
		text, err := fs.ReadFile(root, path)
		for _, heading := range headings {
			id := heading[1]
			// A setting has this name too, so it counts only where changes are made.
			isSetting := id == "routing" && !bytes.Contains(text, []byte("Change"))
			if bytes.Contains(text, []byte(strconv.Quote(id))) && !isSetting {
				found[id] = path
			}
		}
		return err
	}))
	return found
}

func TestCorpusHasEveryIDThatAnEditGives(t *testing.T) {
	var covered []string
	for _, port := range corpus {
		for _, bug := range port.bugs {
			if bug.isNamed() {
				covered = append(covered, bug.id)
			}
		}
	}
	assert.Subset(t, covered, []string{conformance.ReferenceEdit, conformance.WeightUnmatched, conformance.Unexplained, "reduced-precision"})
	given := idsInPython(t)
	require.Greater(t, len(given), 30, "the scan no longer finds the edits")
	// An edit of transformers' own config cannot be planted in the corpus's plain references.
	ofConfigs, err := os.ReadFile("../../../pyref/tests/test_steps.py")
	require.NoError(t, err)
	for id, file := range given {
		assert.True(t, slices.Contains(covered, id) || bytes.Contains(ofConfigs, []byte(`"`+id+` `)), "%s gives %s, and the corpus has no row that is held to it", file, id)
	}
}
