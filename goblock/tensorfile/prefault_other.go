//go:build !linux

package tensorfile

func prefault([]byte) {}
