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
	Raises = &Family{
		ID: "raises", Area: "Classes",
		Explanation: "The reference runs on this input, and the class runs on a plainer one. The error marks no limit: it is no refusal of the class's own, and no length from which all longer ones fail.",
		Fix:         "Mend that line. If the class is not meant to take such an input, say so with a raise or an assert that reads only shapes and settings.",
		Probe:       "A case, a single-token step through the cache, or train mode ends in an exception.",
	}
	PaddingNotFinite = &Family{
		ID: "nan-at-padding", Area: "Classes",
		Explanation: "The reference is finite at padded positions. A weight of 0 times NaN is NaN, so the next layer spreads it to every token.",
		Fix:         "Fill hidden scores with the lowest float in place of -inf, or give a row with no key zero weights.",
		Probe:       "Against a reference module, the output holds NaN or infinity at a padded position.",
	}
	WeightDiffers = &Family{
		ID: "weight-differs", Area: "Classes",
		Explanation: "Most of the module's weights are the reference's, so it was loaded from them. With the weights that it holds, it computes something else.",
		Fix:         "Mend the code that loads that weight. If the two are not meant to hold the same weights, allow this finding.",
		Probe:       "A live module is run as it was loaded, beside the reference with its own weights.",
	}
)

var classes = []*Family{HeadCount, ArgumentIgnored, TrainModeDiffers, CacheMismatch, Raises, PaddingNotFinite, WeightDiffers}
