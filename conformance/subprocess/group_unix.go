//go:build unix

package subprocess

import (
	"os/exec"
	"syscall"
)

// startGroup starts cmd as the leader of a new process group, and returns a function that kills the group.
func startGroup(cmd *exec.Cmd) (end func(), err error) {
	// A session of its own also means no terminal, where a password prompt would wait for ever.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	// An interrupt lets a program remove its half-written files, and makes Python print where it hung.
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGINT) }
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	return func() { _ = syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }, nil
}
