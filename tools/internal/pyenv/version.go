package pyenv

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
)

// Pinned is the PyTorch release that made the embedded fixtures.
var Pinned = Version{2, 14, 1}

// Version is a PyTorch release. Being three numbers, it cannot carry anything else to an installer.
type Version [3]int

var (
	releasePattern = regexp.MustCompile(`^v?(\d{1,4})\.(\d{1,4})(?:\.(\d{1,4}))?$`)
	buildSuffix    = regexp.MustCompile(`(\.post\d+)?(\+[\w.]+)?$`)
)

// ParseVersion reads a release such as "2.4.1". "2.4" is 2.4.0.
func ParseVersion(text string) (Version, error) {
	parts := releasePattern.FindStringSubmatch(text)
	if parts == nil {
		return Version{}, fmt.Errorf("%q is not a PyTorch release such as 2.4.1", text)
	}
	var version Version
	for i, part := range parts[1:] {
		version[i], _ = strconv.Atoi(part) // only a missing patch number fails, and it is 0
	}
	return version, nil
}

// Release drops what a builder appends to torch.__version__: "2.3.1.post100" and "2.3.1+cpu" are "2.3.1".
func Release(reported string) string {
	return buildSuffix.ReplaceAllString(reported, "")
}

func (v Version) String() string { return fmt.Sprintf("%d.%d.%d", v[0], v[1], v[2]) }

// Compare orders releases, oldest first.
func (v Version) Compare(other Version) int { return slices.Compare(v[:], other[:]) }

func (v Version) before(other Version) bool { return v.Compare(other) < 0 }

// sortedReleases drops pre-releases and repeats.
func sortedReleases(texts []string) []Version {
	var versions []Version
	for _, text := range texts {
		if version, err := ParseVersion(text); err == nil {
			versions = append(versions, version)
		}
	}
	slices.SortFunc(versions, Version.Compare)
	return slices.Compact(versions)
}
