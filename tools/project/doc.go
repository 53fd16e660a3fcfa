// Package project has only tests, of the repository as a whole: its import directions, the commands
// in its docs, and that its suite catches bugs planted in goblock.
package project
