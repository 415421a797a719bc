//go:build !linux || gords_portable

package rds

import (
	"errors"
	"fmt"
	"net/netip"
	"sync/atomic"
	"syscall"

	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/internal/syserr"
)

// Without Linux there is no RDMA device, and no process shares a node with another.

var errNoDevice = fmt.Errorf("%w: RDMA devices need Linux; leave Config.Transport unset, and RDMA operations go over TCP", errors.ErrUnsupported)

func (*Config) rdma(netip.AddrPort, *atomic.Pointer[string]) transport.Opener {
	return func(transport.Handler) (transport.Transport, error) { return nil, errNoDevice }
}

// checkSupported lets Reattach pass, which means nothing to an embedded socket on Linux either.
func (c *Config) checkSupported() error {
	setting, err := c.attachOnly()
	switch {
	case c.Transport == TransportRDMA:
		return errNoDevice
	case c.Shared || c.SharedGroup != "":
		setting = "Config.Shared and Config.SharedGroup"
	case c.AttachEmbedded:
		setting = "Config.AttachEmbedded"
	case setting == "":
		return err
	}
	return fmt.Errorf("%w: sharing a node between processes needs Linux; leave out %s", errors.ErrUnsupported, setting)
}

func (c *Config) attach(Addr) (*Socket, error) { return nil, c.checkSupported() }
func (*Config) sharedGroups() ([]int, error)   { return nil, nil }
func hasDaemon(netip.AddrPort) bool            { return false }

// nameOwner replaces advice that is for Linux.
func nameOwner(place netip.AddrPort, err error) error {
	if !errors.Is(err, syscall.EADDRINUSE) {
		return err
	}
	return syserr.Errorf(syscall.EADDRINUSE, "another process holds TCP port %d on %v; stop it, or choose another link port, as in :4000@20001",
		place.Port(), place.Addr())
}

type sharing struct{}

func (sharing) prepareSharing(*Config, []int)        {}
func (sharing) openControl() error                   { return nil }
func (sharing) closeAttached() []endpoint.Failure    { return nil }
func (sharing) stopSharing()                         {}
func (sharing) addSharingCounters(map[string]uint64) {}
