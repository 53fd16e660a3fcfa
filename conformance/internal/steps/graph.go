package steps

// Node is one operation of a Graph.
type Node struct {
	Name, Operator string
	Outputs        []string
	// Module is the one that it was exported from, if the graph says.
	Module string
	// Quantised is set if it computes with integers of a few bits, or with weights that were rounded to those.
	Quantised bool
}

// String returns the node as in "/h.0/attn/Div (Div)".
func (n Node) String() string { return n.Name + " (" + n.Operator + ")" }
