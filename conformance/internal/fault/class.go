package fault

// The families of faults that show when a PyTorch class is compared with its own arguments, or with itself.
var (
	HeadCount = &Family{
		ID: "head-count", Area: "Classes",
		Explanation: "The constructor says how many heads there are. With another number every shape still fits, and trained weights give other results.",
		Fix:         "Split the features into nhead heads of width d_model / nhead.",
		Probe:       "The heads are counted in a traced call, at two values of the argument.",
	}
	ArgumentIgnored = &Family{
		ID: "argument-ignored", Area: "Classes",
		Explanation: "The constructor takes an option for its biases, widths, key heads or tied weights, and builds something else.",
		Fix:         "Pass the argument on to the layers that it is about, or remove it.",
		Probe:       "The class is built with two values, and the one that asks for more parameters does not give more.",
	}
	TrainModeDiffers = &Family{
		ID: "train-mode-differs", Area: "Classes",
		Explanation: "Train mode adds dropout and nothing else. A branch that only training takes computes something other than what is evaluated.",
		Fix:         "Give both modes the same masks and scale, and divide what dropout keeps by 1 - p.",
		Probe:       "Each dropout is replaced by its average, and the output is then not that of eval mode.",
	}
	CacheMismatch = &Family{
		ID: "cache-mismatch", Area: "Classes",
		Explanation: "A cache only saves work: a token gets the same output in a piece as in the whole sequence.",
		Fix:         "With n tokens cached, let query i see keys 0 to n + i, and give it the position n + i. is_causal=True leaves out n.",
		Probe:       "The sequence is fed through the cache in pieces, and compared with the class's own full pass.",
	}
)

var classes = []*Family{HeadCount, ArgumentIgnored, TrainModeDiffers, CacheMismatch}
