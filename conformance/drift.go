package conformance

// Drift is the section of a Report that says which PyTorch versions changed a result.
type Drift struct {
	// LastGood, FirstBad, Kind and Stage repeat the earliest boundary. They are empty when there is none.
	LastGood string `json:"last_good"`
	FirstBad string `json:"first_bad"`
	Kind     string `json:"kind"`
	Stage    string `json:"stage"`
	// Conclusion is the answer in one sentence.
	Conclusion string `json:"conclusion"`
	// Boundaries has one entry for each cause, oldest first, so two may lie between the same versions.
	Boundaries []Boundary `json:"boundaries"`
	// Versions are those that were run or could not be, oldest first.
	Versions []DriftVersion `json:"versions"`
	// Matrix has one row for each group of cases, and in it one cell for each of Versions.
	Matrix []DriftRow `json:"matrix"`
	// Installs counts the environments that were not yet in the cache.
	Installs int `json:"installs"`
}

// Kinds of Boundary, which are also statuses of a DriftCell.
const (
	// DriftBehaviour is a difference beyond the threshold, NaN against a number, another shape, or an
	// error against a result.
	DriftBehaviour = "behaviour"
	// DriftRounding is a difference in the bits that stays within the threshold.
	DriftRounding = "rounding"
)

// Further statuses of a DriftCell.
const (
	DriftSame     = "same"
	DriftUnstable = "unstable" // the version disagreed with itself
	DriftSkipped  = "skipped"  // the version could not be installed or run
)

// Boundary is one change between two versions, with every case that it moved.
type Boundary struct {
	LastGood string `json:"last_good"`
	FirstBad string `json:"first_bad"`
	Kind     string `json:"kind"`
	// Stage is the first stage that moved in Case.
	Stage string `json:"stage"`
	// Summary says what changed and by how much.
	Summary string `json:"summary"`
	// Untested are the versions between LastGood and FirstBad that gave no usable answer. The change may
	// have come with any of them.
	Untested []string `json:"untested"`
	// Case is the smallest of Cases. MaxDiff and Threshold are its own, and NaN where a size means nothing.
	Case      string   `json:"case"`
	MaxDiff   float64  `json:"max_diff"`
	Threshold float64  `json:"threshold"`
	Cases     []string `json:"cases"`
	// Environment is what else changed between the two versions.
	Environment []EnvironmentChange `json:"environment"`
	// Reproducer is nil when no standalone script showed the change.
	Reproducer *Reproducer `json:"reproducer"`
}

// EnvironmentChange is a library or setting, other than PyTorch, that differs across a Boundary.
type EnvironmentChange struct {
	Name string `json:"name"`
	Good string `json:"good"`
	Bad  string `json:"bad"`
}

// Reproducer is a Python script that needs only PyTorch, with what it printed on each side of a Boundary.
type Reproducer struct {
	File       string `json:"file"`
	Script     string `json:"script"`
	GoodPrints string `json:"good_prints"`
	BadPrints  string `json:"bad_prints"`
}

// DriftVersion is one column of the matrix.
type DriftVersion struct {
	Version     string            `json:"version"`
	Python      string            `json:"python"`
	Environment map[string]string `json:"environment"`
	// Skipped says why the version could not be installed or run.
	Skipped string `json:"skipped,omitempty"`
}

// DriftRow is how one group of cases fared in each version.
type DriftRow struct {
	Group string      `json:"group"`
	Cells []DriftCell `json:"cells"`
}

// DriftCell is one group of cases in one version.
type DriftCell struct {
	// Status compares the version with the one before it.
	Status string `json:"status"`
	// Text is a word or two for what the version gave: "ok", "NaN", "raises" or "wrong".
	Text string `json:"text"`
}
