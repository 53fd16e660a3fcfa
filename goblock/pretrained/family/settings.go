package family

import (
	"bytes"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
)

// settings is one object of config.json. It remembers the first problem met.
type settings struct {
	values  map[string]json.RawMessage
	prefix  string // the path of a nested object
	problem *error
}

func parseSettings(text []byte) (settings, error) {
	s := settings{problem: new(error)}
	if err := json.Unmarshal(bytes.TrimPrefix(text, []byte("\ufeff")), &s.values); err != nil {
		return s, fmt.Errorf("config.json is not a JSON object in UTF-8: %w", err)
	}
	return s, nil
}

// refuse records that a key's value cannot be honoured.
func (s settings) refuse(key, why string) {
	if *s.problem != nil {
		return
	}
	value := "left at its default"
	if raw, given := s.values[key]; given {
		value = fmt.Sprintf("%.120s", strings.Join(strings.Fields(string(raw)), " "))
	}
	*s.problem = fmt.Errorf("config.json: %q is %s: %s", s.prefix+key, value, why)
}

// get returns the value of a key, or fallback if it is absent or null. Later keys are other spellings, and win.
func get[V any](s settings, fallback V, keys ...string) V {
	for _, key := range keys {
		if raw, given := s.values[key]; given && json.Unmarshal(raw, &fallback) != nil {
			s.refuse(key, "it is not a value of the right type")
		}
	}
	return fallback
}

// nullable returns a size for which null means none, whatever absence means.
func nullable(s settings, fallback int, key string) int {
	if !s.has(key) {
		return fallback
	} else if s.isOff(key) {
		return 0
	}
	return s.size(0, key)
}

func (s settings) size(fallback int, keys ...string) int {
	size := get(s, fallback, keys...)
	if size < 1 {
		s.refuse(keys[max(0, slices.IndexFunc(keys, s.has))], "it must be at least 1")
	}
	return max(size, 1)
}

// positive returns a number that must be above 0 if it is given.
func (s settings) positive(fallback float64, key string) float64 {
	value := get(s, fallback, key)
	if value <= 0 && !s.isOff(key) {
		s.refuse(key, "it must be above 0")
	}
	return value
}

func (s settings) has(key string) bool { return s.values[key] != nil }

// isOff reports whether a key is absent, null, false or empty.
func (s settings) isOff(key string) bool {
	return slices.Contains([]string{"", "null", "false", "{}", "[]"}, strings.Join(strings.Fields(string(s.values[key])), ""))
}

// only refuses any value of a key but the one that goblock implements.
func only[V comparable](s settings, key string, implemented V) {
	if get(s, implemented, key) != implemented {
		s.refuse(key, fmt.Sprintf("goblock implements only %#v", implemented))
	}
}

// without refuses a key that is switched on.
func (s settings) without(key, feature string) {
	if !s.isOff(key) {
		s.refuse(key, "goblock does not implement "+feature)
	}
}

func (s settings) object(key string) settings {
	values := get[map[string]json.RawMessage](s, nil, key)
	return settings{values, s.prefix + key + ".", s.problem}
}

// amended returns s with the keys of another object in place of its own.
func (s settings) amended(other settings) settings {
	if len(other.values) == 0 {
		return s
	}
	values := map[string]json.RawMessage{}
	maps.Copy(values, s.values)
	maps.Copy(values, other.values)
	return settings{values, other.prefix, s.problem}
}
