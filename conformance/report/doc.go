// Package report draws a conformance.Report as terminal text, JSON, JUnit XML, Markdown or an HTML page.
// It decides nothing: every verdict and number comes from the Report.
package report
