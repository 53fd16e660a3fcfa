// Package subprocess checks a program in any language, through folders of cases (see docs/protocol.md).
//
// [Command] runs the program here. [Export] and [Answered] split that in two, for a program that runs on
// another machine. [Process] starts a child that cannot outlive its deadline or its caller.
package subprocess
