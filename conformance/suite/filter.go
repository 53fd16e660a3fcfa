package suite

import (
	"fmt"
	"path"
	"strings"
)

// Filter chooses cases for Load. It sees a case's name, group, config and tags, and no tensors yet.
// Filters are asked in order, so a later one sees only the cases that the earlier ones kept.
type Filter func(*Case) bool

// Glob keeps the cases whose name, ID or group matches a path.Match pattern.
func Glob(pattern string) (Filter, error) {
	if _, err := path.Match(pattern, ""); err != nil {
		return nil, fmt.Errorf("%q: %w", pattern, err)
	}
	matches := func(name string) bool {
		matched, _ := path.Match(pattern, name)
		return matched
	}
	return func(c *Case) bool { return matches(c.Name) || matches(c.ID()) || matches(c.Group) }, nil
}

// Shard takes "I/N", with I from 1 to N, and keeps every Nth case from the Ith on. A case's two
// dtypes stay together. The filter counts what it sees, so it serves one Load.
func Shard(text string) (Filter, error) {
	first, second, _ := strings.Cut(text, "/")
	index, errIndex := parseCount(first)
	total, errTotal := parseCount(second)
	if errIndex != nil || errTotal != nil || index < 1 || index > total {
		return nil, fmt.Errorf("%q is not I/N with I from 1 to N, such as 1/4", text)
	}
	position, name := -1, ""
	return func(c *Case) bool {
		if c.Name != name {
			position, name = position+1, c.Name
		}
		return position%total == index-1
	}, nil
}
