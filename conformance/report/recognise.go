package report

import "regexp"

var opening = regexp.MustCompile(`^\s*(` +
	`<!DOCTYPE html>(?s:.*) · torchparity</title>|` +
	`<\?xml[^>]*>\s*<testsuites name="torchparity"|` +
	`## (✅|❌|⚠️) [A-Z]+: )`)

// Recognise reports whether a file that starts with these bytes was written by HTML, JUnit or Markdown.
func Recognise(start []byte) bool { return opening.Match(start) }
