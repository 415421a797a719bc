//go:build !linux || gords_portable

package report

import "context"

// AddAttached adds nothing, since only Linux has attached sockets.
func (*Report) AddAttached(context.Context) {}

func readProcess(int) Process { return Process{} }
