package pyclass

// Miniature describes a small copy of a Hugging Face model.
type Miniature struct {
	Class      string `json:"class"`
	Parameters int    `json:"parameters"`
	// Changed has the old and the new value of each size in the config.
	Changed map[string][2]int `json:"changed"`
	// Tokenizer lists the files that were copied.
	Tokenizer []string `json:"tokenizer"`
}

// Shrink writes a miniature of a model into a folder, which must be new or empty.
func (p *Python) Shrink(name, out string) (made Miniature, err error) {
	err = p.reference.ask(patience*p.reference.timeout, "shrinking "+name, request{"do": "shrink", "name": name, "out": out}, &made)
	return made, err
}
