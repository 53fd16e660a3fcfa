// Package list has the few functions on slices that package slices lacks. None changes what it is given.
package list

import "slices"

// Keep returns a copy with the items that pass a test.
func Keep[S ~[]T, T any](items S, test func(T) bool) S {
	return Drop(items, func(item T) bool { return !test(item) })
}

// Drop returns a copy without the items that pass a test.
func Drop[S ~[]T, T any](items S, test func(T) bool) S {
	return slices.DeleteFunc(slices.Clone(items), test)
}

// First returns the first item that passes a test, or the zero value.
func First[T any](items []T, test func(T) bool) (first T) {
	if index := slices.IndexFunc(items, test); index >= 0 {
		return items[index]
	}
	return first
}

// Map returns what change makes of each item. It never returns nil.
func Map[T, U any](items []T, change func(T) U) []U {
	changed := make([]U, len(items))
	for i, item := range items {
		changed[i] = change(item)
	}
	return changed
}

// Groups puts the items with equal keys together. The groups are in the order of their first items.
func Groups[T any, K comparable](items []T, keyOf func(T) K) (groups [][]T) {
	places := map[K]int{}
	for _, item := range items {
		key := keyOf(item)
		if _, known := places[key]; !known {
			places[key], groups = len(groups), append(groups, nil)
		}
		groups[places[key]] = append(groups[places[key]], item)
	}
	return groups
}
