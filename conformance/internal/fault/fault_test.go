package fault_test

import (
	"flag"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/conformance/internal/fault"
	"github.com/torchparity/torchparity/conformance/internal/spec"
)

//go:generate go test . -update

var update = flag.Bool("update", false, "rewrite docs/faults.md")

const introduction = `# Faults

<!-- Generated from conformance/internal/fault: go test ./conformance/internal/fault -update -->

These are the ids that ` + "`torchparity review`" + ` reports, and that ` + "`--allow`" + ` takes. An id covers every form listed under it, at
one site or at several; *x* is a value that the review fits. A design choice is something that published models do on
purpose. It fails like a bug unless it is allowed. Whatever else differs is reported as ` + "`unexplained`" + `.
[diagnosis.md](diagnosis.md) says how faults are found.
`

func page() string {
	var text strings.Builder
	text.WriteString(introduction)
	plain := strings.NewReplacer("*", `\*`, "{}", "*x*").Replace
	area := ""
	for _, family := range fault.Catalogue {
		if family.Area != area {
			area = family.Area
			fmt.Fprintf(&text, "\n## %s\n", area)
		}
		fmt.Fprintf(&text, "\n### `%s`\n\n", family.ID)
		if family.Choice {
			text.WriteString("Design choice. ")
		}
		fmt.Fprintf(&text, "%s\n\n", plain(family.Explanation))
		for _, form := range family.Forms {
			fmt.Fprintf(&text, "- %s\n", plain(form.What))
		}
		if len(family.Forms) > 0 {
			text.WriteString("\n")
		}
		if family.Probe != "" {
			fmt.Fprintf(&text, "**Probe:** %s\n\n", plain(family.Probe))
		}
		fmt.Fprintf(&text, "**Fix:** %s\n", plain(family.Fix))
	}
	return text.String()
}

func TestThePageIsCurrent(t *testing.T) {
	const path = "../../../docs/faults.md"
	if *update {
		require.NoError(t, os.WriteFile(path, []byte(page()), 0o644))
	}
	written, err := os.ReadFile(path)
	require.NoError(t, err)
	assert.Equal(t, page(), string(written), "run: go test ./conformance/internal/fault -update")
}

func TestEveryFamilyCanBeNamedAndExplained(t *testing.T) {
	for _, family := range fault.Catalogue {
		assert.Same(t, family, fault.Lookup(family.ID))
		assert.True(t, family.Explanation != "" && family.Fix != "", family.ID)
		assert.True(t, len(family.Forms) > 0 || family.Probe != "", family.ID)
		for _, form := range family.Forms {
			assert.Equal(t, form.Fitted(), strings.Contains(form.What, "{}"), form.What)
			assert.IsIncreasing(t, form.Guesses, form.What)
		}
	}
}

func TestIgnoredMasksGoUnderAsFewIDsAsCoverThem(t *testing.T) {
	ignore := func(id string, traits spec.Trait) fault.Change {
		return fault.Change{Form: fault.Lookup(id).Forms[0], Site: spec.Site{Kind: spec.AtMask, Traits: traits}}
	}
	own, cross := ignore("mask-ignored", 0), ignore("mask-ignored", spec.Cross)
	padding, memoryPadding := ignore("padding-mask-ignored", spec.Padding), ignore("memory-padding-ignored", spec.Padding|spec.Cross)
	for _, test := range []struct {
		set  fault.Set
		want []string
	}{
		{fault.Set{memoryPadding}, []string{"memory-padding-ignored"}},
		{fault.Set{padding, memoryPadding}, []string{"padding-mask-ignored"}},
		{fault.Set{own, cross, padding, memoryPadding}, []string{"mask-ignored"}},
		{fault.Set{own, cross, padding}, []string{"mask-ignored", "padding-mask-ignored"}},
		{fault.Set{own, memoryPadding}, []string{"mask-ignored", "memory-padding-ignored"}},
	} {
		var got []string
		for _, cause := range test.set.Causes() {
			got = append(got, cause.Family.ID)
		}
		assert.Equal(t, test.want, got)
	}
}
