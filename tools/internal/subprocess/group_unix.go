//go:build unix

package subprocess

import (
	"fmt"
	"os/exec"
	"syscall"
)

// watch is told a process group, and kills it when its input ends, which happens however this process dies.
const watch = `read group && { read _; kill -s KILL -- "-$group"; }`

// startGroup starts cmd as the leader of a new process group, and returns a function that kills the group.
func startGroup(cmd *exec.Cmd) (end func(), err error) {
	// A session of its own also means no terminal, where a password prompt would wait for ever.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	// An interrupt lets a program remove its half-written files, and makes Python print where it hung.
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGINT) }
	watcher := exec.Command("/bin/sh", "-c", watch)
	watcher.SysProcAttr = cmd.SysProcAttr
	lifeline, err := watcher.StdinPipe()
	if err != nil {
		return nil, err
	}
	_ = watcher.Start() // a system without a shell loses only the care after kill -9
	dismiss := func() {
		_ = lifeline.Close()
		_ = watcher.Wait()
	}
	if err := cmd.Start(); err != nil {
		dismiss()
		return nil, err
	}
	_, _ = fmt.Fprintln(lifeline, cmd.Process.Pid)
	return func() {
		_ = syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL)
		dismiss()
	}, nil
}
