package main

import (
	"encoding/json"
	"io"
)

// output is where a command writes, and in which form.
type output struct {
	stdout, stderr io.Writer
	json           bool
}

// result prints value as JSON under --json, and otherwise calls text.
func (o *output) result(value any, text func(io.Writer) error) error {
	if !o.json {
		return text(o.stdout)
	}
	encoder := json.NewEncoder(o.stdout)
	encoder.SetIndent("", "  ")
	return encoder.Encode(value)
}
