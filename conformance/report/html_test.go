package report_test

import (
	"bytes"
	"context"
	"encoding/base64"
	"html"
	"image/color"
	"image/png"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/torchparity/torchparity/conformance"
	"github.com/torchparity/torchparity/conformance/report"
)

var tagName = regexp.MustCompile(`<[/!]?[a-zA-Z]+`)

func TestUsersTextIsNeverHTML(t *testing.T) {
	for name, sample := range samples {
		harmless := tagName.FindAllString(draw(t, report.HTML, sample("\nwords")), -1)
		assert.Equal(t, harmless, tagName.FindAllString(draw(t, report.HTML, sample(hostile)), -1), name)
	}
}

func TestThePageNeedsNothingElse(t *testing.T) {
	for name, sample := range samples {
		page := strings.ReplaceAll(draw(t, report.HTML, sample("")), `src="data:image/png`, "")
		assert.NotRegexp(t, `https?:|src=|href=|url\(|@import|ZgotmplZ`, page, name)
	}
}

func TestThePagePutsFindingsFirst(t *testing.T) {
	assert.Regexp(t, `(?s)<h1>.*FAIL.*gelu-tanh.*Checklist.*Error against threshold.*Error in self_attn.*All cases`,
		draw(t, report.HTML, sampleReview("")))
}

func TestTheChartIsOnALogScaleAroundTheThreshold(t *testing.T) {
	// The scale runs from 1e-3 to 1e5 times the threshold. The stages are exact, 5e4 times it, and NaN.
	page := draw(t, report.HTML, sampleRun(""))
	assert.Contains(t, page, `class="over" style="left:37.5%"`)
	assert.Regexp(t, `(?s)norm1.*?class="good" style="left:0%".*?exact.*?self_attn.*?class="bad" style="left:96%".*?5e4×.*?left:100%.*?NaN`, page)
}

func TestTheChartOfManyCasesKeepsTheOrderAndStopsAtEachDivergence(t *testing.T) {
	r := sampleRun("")
	r.Cases[0].Stages = []conformance.StageResult{{Name: "output", MaxDiff: 1e-15, Threshold: 2e-14}}
	r.Cases = append(r.Cases[1:], r.Cases[0])
	_, overview, _ := strings.Cut(draw(t, report.HTML, r), "By stage<")
	overview, _, _ = strings.Cut(overview, "</figure>")
	assert.Regexp(t, `(?s)norm1.*self_attn.*output.*0.05×`, overview)
	assert.NotContains(t, overview, "NaN")
}

func TestTheHeatMapIsClearWhereTheBlockMatches(t *testing.T) {
	source := regexp.MustCompile(`base64,([^"]+)`).FindStringSubmatch(draw(t, report.HTML, sampleRun("")))
	require.NotNil(t, source)
	encoded, err := base64.StdEncoding.DecodeString(html.UnescapeString(source[1]))
	require.NoError(t, err)
	picture, err := png.Decode(bytes.NewReader(encoded))
	require.NoError(t, err)
	opacity := func(x, y int) uint32 {
		_, _, _, alpha := picture.At(x, y).RGBA()
		return alpha
	}
	assert.Zero(t, opacity(0, 0))
	assert.Positive(t, opacity(0, 1))
	shade := func(x, y int) uint8 { return color.GrayModel.Convert(picture.At(x, y)).(color.Gray).Y }
	assert.Less(t, shade(1, 0), shade(0, 1), "a larger error is darker")
	assert.NotEqual(t, picture.At(1, 0), picture.At(1, 1), "NaN has its own colour")
}

func TestInABrowserTheFilterWorksAndNoOtherScriptRuns(t *testing.T) {
	chromium, err := exec.LookPath("chromium")
	if err != nil {
		t.Skip("needs chromium on the PATH")
	}
	path := filepath.Join(t.TempDir(), "report.html")
	require.NoError(t, os.WriteFile(path, []byte(draw(t, report.HTML, sampleReview(hostile))), 0o600))
	args := []string{
		chromium, "--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking",
		"--disable-component-update", "--disable-sync", "--user-data-dir=" + t.TempDir(), "--dump-dom",
		(&url.URL{Scheme: "file", Path: filepath.ToSlash(path), Fragment: "decoder+CRASH"}).String(),
	}
	if os.Geteuid() == 0 {
		args = append(args, "--no-sandbox") // Chromium will not start as root otherwise
	}
	var dom strings.Builder
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	defer cancel()
	browse := exec.CommandContext(ctx, args[0], args[1:]...)
	browse.Stdout, browse.WaitDelay = &dom, time.Minute
	err = browse.Run()
	require.NoError(t, err)
	assert.Contains(t, dom.String(), ">2 of 5</output>")
	assert.Equal(t, 3, strings.Count(dom.String(), ` hidden=""`))
	assert.Contains(t, dom.String(), "<title>FAIL: ")
}
