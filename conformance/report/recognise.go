package report

import "regexp"

var opening = regexp.MustCompile(`^\s*(` +
	`<!DOCTYPE html>(?s:.*) · torchparity</title>|` +
	`<\?xml[^>]*>\s*<testsuites name="torchparity"|` +
	annotationsHeader + `\n|` +
	`## (✅|❌|⚠️) [A-Z]+: )`)

// Recognise reports whether a file that starts with these bytes was written by HTML, JUnit, Markdown or Annotations.
func Recognise(start []byte) bool { return opening.Match(start) }
