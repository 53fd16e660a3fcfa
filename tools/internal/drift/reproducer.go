package drift

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sync/errgroup"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/suite"
	"github.com/torchparity/torchparity/goblock/tensorfile"
	"github.com/torchparity/torchparity/tools/internal/scratch"
)

// maxReproducerBytes is the most tensor data that goes into a script.
const maxReproducerBytes = 1 << 20

func canReproduce(config suite.Config) bool {
	return config.Layer != suite.Reference && isTorchNN(config) && (config.IsLayer() || !config.DropsOut())
}

// awkwardness ranks the cases of a cause: the least is the one to show.
func awkwardness(c *suite.Case, e effect) []int64 {
	flag := func(set bool) int64 {
		if set {
			return 1
		}
		return 0
	}
	if c == nil {
		return nil
	}
	var size int64
	for _, tensors := range []tensorfile.Tensors{c.Weights, c.Inputs} {
		for _, t := range tensors {
			size += t.Bytes()
		}
	}
	// A size says more than a NaN does, and a layer of width 1 convinces nobody.
	return []int64{flag(!canReproduce(c.Config)), flag(e.symptom == becomesNaN), flag(c.Config.DropsOut() || c.Config.DModel == 1), size}
}

// reproduce returns a script that was seen to show the same change on the two sides, or nil. It first
// tries the short one that draws its own numbers, and then the one that holds the case's.
func (b *bisection) reproduce(ctx context.Context, c *suite.Case, e effect) (*conformance.Reproducer, error) {
	b.logf("Reproducing the change at %s under %s and %s", e.stage, b.sides[e.from].name(), b.sides[e.bad].name())
	for _, exact := range []bool{false, true} {
		text, err := b.writeScript(c, e, exact)
		if err != nil || text == "" {
			return nil, err
		}
		reproducer, err := b.try(ctx, text, e)
		if err != nil {
			return nil, err
		}
		if reproducer != nil {
			if reproducer.File, err = b.keep(text, e); err != nil { // no reason to lose the answer
				b.logf("The script is only in the report: %v", err)
			}
			return reproducer, nil
		}
	}
	return nil, nil
}

func (b *bisection) try(ctx context.Context, text string, e effect) (*conformance.Reproducer, error) {
	dir, remove, err := scratch.New()
	if err != nil {
		return nil, err
	}
	defer remove()
	program := script{file: filepath.Join(dir, "reproducer.py"), timeout: b.Timeout}
	if err := os.WriteFile(program.file, []byte(text), 0o644); err != nil {
		return nil, err
	}

	var outcomes [2]*outcome
	var printed [2]string
	var both errgroup.Group
	for i, side := range []*side{b.sides[e.from], b.sides[e.bad]} {
		both.Go(func() (err error) {
			flags := []string{"--variable", suite.Output}
			if b.Path == Both && side.fused {
				flags = append(flags, "--argument=--fused")
			}
			outcomes[i], printed[i], err = program.once(ctx, side, flags...)
			return err
		})
	}
	if both.Wait() != nil { // the boundary stands without a script
		return nil, ctx.Err()
	}
	shown := compare(outcomes[0], outcomes[1])
	sameErrors := outcomes[0].raised == e.older.raised && outcomes[1].raised == e.newer.raised
	if shown.level != e.level || shown.symptom != e.symptom || !sameErrors || printed[0] == printed[1] {
		return nil, nil
	}
	return &conformance.Reproducer{Script: text, GoodPrints: printed[0], BadPrints: printed[1]}, nil
}

// keep writes the script to a file that is named after its content, and so replaces no other.
func (b *bisection) keep(text string, e effect) (file string, err error) {
	if b.Reproducers == "" {
		return "", nil
	}
	sum := sha256.Sum256([]byte(text))
	file = filepath.Join(b.Reproducers, fmt.Sprintf("%s_%s_%x.py", e.level, operation(e.stage), sum[:4]))
	if err := cmp.Or(os.MkdirAll(b.Reproducers, 0o755), os.WriteFile(file, []byte(text), 0o644)); err != nil {
		return "", err
	}
	return file, nil
}
