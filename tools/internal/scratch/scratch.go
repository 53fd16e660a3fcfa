// Package scratch makes temporary folders that a killed process does not leave behind for good.
package scratch

import (
	"errors"
	"os"
	"path/filepath"
	"strings"

	"github.com/gofrs/flock"
)

const (
	prefix = "torchparity-scratch-"
	// A folder holds a lock, which the system drops when its owner dies, and then the files.
	lockName, filesName = "lock", "files"
)

// New returns the absolute path of a new, empty folder, and a function that removes it.
// It first removes the folders of processes that have died.
func New() (dir string, remove func(), err error) {
	temporary, err := filepath.Abs(os.TempDir()) // a child may run in another directory
	if err != nil {
		return "", nil, err
	}
	sweep(temporary)
	root, err := os.MkdirTemp(temporary, prefix)
	if err != nil {
		return "", nil, err
	}
	dir, lock := filepath.Join(root, filesName), flock.New(filepath.Join(root, lockName))
	remove = func() { discard(root, lock) }
	if err := errors.Join(lock.Lock(), os.Mkdir(dir, 0o700)); err != nil {
		remove()
		return "", nil, err
	}
	return dir, remove, nil
}

func sweep(temporary string) {
	entries, _ := os.ReadDir(temporary) // what cannot be cleared is passed over
	for _, entry := range entries {
		if !entry.IsDir() || !strings.HasPrefix(entry.Name(), prefix) {
			continue
		}
		root := filepath.Join(temporary, entry.Name())
		if _, err := os.Stat(filepath.Join(root, filesName)); err != nil {
			continue // its owner may be about to lock it
		}
		lock := flock.New(filepath.Join(root, lockName))
		if free, _ := lock.TryLock(); free {
			discard(root, lock)
		}
	}
}

// discard lets go of the lock before its file is removed, as Windows requires.
func discard(root string, lock *flock.Flock) {
	_ = os.RemoveAll(filepath.Join(root, filesName))
	_ = lock.Close()
	_ = os.RemoveAll(root)
}
