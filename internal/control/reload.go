//go:build linux && !gords_portable

package control

import (
	"context"
	"sync/atomic"
	"syscall"

	"github.com/gords/gords/internal/syserr"
)

// reloader belongs to the process, since rdsd reloads all its nodes or none.
var reloader atomic.Pointer[func() error]

// HandleReload has every control socket of this process answer [Reload] with f.
func HandleReload(f func() error) { reloader.Store(&f) }

// Reload has rdsd read its files again, and returns when it has, or why it could not.
func Reload(ctx context.Context, node Node) error {
	_, err := ask[nothing](ctx, node, request{Op: opReload})
	return err
}

func reloadFor(caller credentials) error {
	reload := reloader.Load()
	switch {
	case !ownCredentials().admits(caller, nil):
		return syserr.Errorf(syscall.EACCES, "only root and the user of rdsd may reload it")
	case reload == nil:
		return syserr.Errorf(syscall.EOPNOTSUPP, "the node is not one of a running rdsd, and has nothing to reload")
	}
	return (*reload)()
}
