//go:build !linux || gords_portable

package hostaddr

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"sync"
	"syscall"
	"time"
)

// Package net reports no changes, so the addresses are listed again and again. That is
// slow on Windows with many adapters, where the pause grows so that it takes little of a core.
const (
	minListPause, maxListPause = time.Second, 10 * time.Second
	pausePerListing            = 50
)

// Interface finds the interface that a zone names or numbers.
func Interface(zone string) (index uint32, name string, err error) {
	found, err := net.InterfaceByName(zone)
	if number, notNumber := strconv.Atoi(zone); err != nil && notNumber == nil {
		found, err = net.InterfaceByIndex(number)
	}
	if err != nil {
		return 0, "", fmt.Errorf("%w: this host has no interface %q; give the name or number of one", syscall.ENODEV, zone)
	}
	return uint32(found.Index), found.Name, nil
}

// StateOf knows only whether the host lists an address.
func StateOf(ip netip.Addr) State {
	locals, _ := List() // without them, all are absent
	if slices.ContainsFunc(locals, func(l Local) bool { return l.IP == ip.WithZone("") }) {
		return Usable
	}
	return Absent
}

// IsBroadcast leaves it to the system to refuse such an address.
func IsBroadcast(netip.Addr) bool { return false }

// Watch returns the host's addresses, and calls changed with all of them after each
// change. No call is in progress or follows when stop has returned.
func Watch(changed func([]Local)) (locals []Local, stop func(), err error) {
	last, err := List()
	if err != nil {
		return nil, nil, err
	}
	locals = last
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() {
		for pause := minListPause; ; {
			select {
			case <-ctx.Done():
				return
			case <-time.After(pause):
			}
			began := time.Now()
			now, err := List()
			pause = min(max(pausePerListing*time.Since(began), minListPause), maxListPause)
			if err == nil && !slices.Equal(now, last) {
				last = now
				changed(now)
			}
		}
	})
	return locals, func() {
		cancel()
		running.Wait()
	}, nil
}

// List returns the host's addresses.
func List() (locals []Local, _ error) {
	interfaces, err := net.Interfaces()
	for _, i := range interfaces {
		addresses, _ := i.Addrs() // it may have gone meanwhile
		for _, address := range addresses {
			if prefix, err := netip.ParsePrefix(address.String()); err == nil {
				locals = append(locals, Local{IP: prefix.Addr(), Interface: i.Index, Up: i.Flags&net.FlagRunning != 0})
			}
		}
	}
	return locals, err
}
