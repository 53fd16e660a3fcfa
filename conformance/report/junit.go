package report

import (
	"cmp"
	"encoding/xml"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/torchparity/torchparity/conformance"
)

type junitCounts struct {
	Tests    int    `xml:"tests,attr"`
	Failures int    `xml:"failures,attr"`
	Errors   int    `xml:"errors,attr"`
	Time     string `xml:"time,attr"`
}

type junitFile struct {
	XMLName xml.Name `xml:"testsuites"`
	Name    string   `xml:"name,attr"`
	junitCounts
	Suites  []junitSuite `xml:"testsuite"`
	skipped int
}

type junitSuite struct {
	Name string `xml:"name,attr"`
	junitCounts
	Skipped int         `xml:"skipped,attr"` // Jenkins's schema does not allow it on the whole file
	Cases   []junitCase `xml:"testcase"`
}

type junitCase struct {
	Class   string        `xml:"classname,attr"`
	Name    string        `xml:"name,attr"`
	Time    string        `xml:"time,attr"`
	Failure *junitMessage `xml:"failure"`
	Error   *junitMessage `xml:"error"`
	Skipped *junitMessage `xml:"skipped"`
}

type junitMessage struct {
	Message string `xml:"message,attr"`
	Text    string `xml:",chardata"`
}

// JUnit writes the report as JUnit XML: a test for each finding, checklist line, case, tensor or boundary.
// It holds a failure or an error exactly when the verdict is not a pass.
func JUnit(w io.Writer, r *conformance.Report) error {
	f := junitFile{Name: "torchparity"}
	for _, found := range r.Findings {
		status := conformance.Failed
		if found.Allowed {
			status = conformance.Skipped
		}
		f.add("findings", found.ID, status, finding(found))
	}
	for _, line := range r.Checklist {
		status := conformance.Status(line.Status)
		if status == conformance.Failed && r.Verdict == conformance.VerdictPass {
			status = conformance.Skipped // its cause is allowed
		}
		f.add("checklist", line.Claim, status, card{Lead: line.Measurement})
	}
	for _, c := range r.Cases {
		f.add(cmp.Or(c.Group, "cases"), c.Name+"-"+c.DType, c.Status, failure(c))
	}
	for i, b := range r.Boundaries {
		c := boundary(b, pageRoom)
		f.add("boundaries", fmt.Sprintf("%d: %s", i+1, c.Title), conformance.Failed, c)
	}
	for _, v := range r.Versions {
		if v.Skipped != "" {
			f.add("versions", v.Version, conformance.Skipped, card{Lead: v.Skipped})
		}
	}
	if f.Failures == 0 && (r.Verdict != conformance.VerdictPass || f.Tests == f.skipped) || r.Verdict == conformance.VerdictError {
		o := outlineOf(r, screenRoom)
		f.add("verdict", "verdict", conformance.Status(r.Verdict), card{Lead: o.Headline, Fields: o.Facts})
	}
	f.share(r.Elapsed)

	text, err := xml.MarshalIndent(f, "", "  ")
	if err != nil {
		return err
	}
	_, err = fmt.Fprintf(w, "%s%s\n", xml.Header, text)
	return err
}

func (f *junitFile) add(suite, name string, status conformance.Status, c card) {
	i := slices.IndexFunc(f.Suites, func(s junitSuite) bool { return s.Name == oneLine(suite) })
	if i < 0 {
		i, f.Suites = len(f.Suites), append(f.Suites, junitSuite{Name: oneLine(suite)})
	}
	var details screen
	details.fields("", c.Fields)
	message := &junitMessage{Message: oneLine(c.Lead), Text: strings.Join(details.lines, "\n")}
	if message.Message == "" && len(c.Fields) > 0 {
		message.Message = oneLine(c.Fields[0].Text)
	}
	test := junitCase{Class: "torchparity." + oneLine(suite), Name: oneLine(name)}
	for _, counts := range []*junitCounts{&f.junitCounts, &f.Suites[i].junitCounts} {
		counts.Tests++
		switch status {
		case conformance.Passed:
		case conformance.Failed:
			test.Failure = message
			counts.Failures++
		case conformance.Status(conformance.VerdictError):
			test.Error = message
			counts.Errors++
		default:
			test.Skipped = message
		}
	}
	if test.Skipped != nil {
		f.skipped++
		f.Suites[i].Skipped++
	}
	f.Suites[i].Cases = append(f.Suites[i].Cases, test)
}

// share divides the time equally among the tests, since cases run together and have none of their own.
func (f *junitFile) share(elapsed time.Duration) {
	seconds := func(tests int) string { return fmt.Sprintf("%.3f", elapsed.Seconds()*float64(tests)/float64(f.Tests)) }
	f.Time = seconds(f.Tests)
	for i := range f.Suites {
		suite := &f.Suites[i]
		suite.Time = seconds(suite.Tests)
		for j := range suite.Cases {
			suite.Cases[j].Time = seconds(1)
		}
	}
}
