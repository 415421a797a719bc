//go:build linux && !gords_portable

package hostaddr

import (
	"encoding/binary"
	"errors"
	"net"
	"net/netip"
	"os"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// listPause is the least time between two listings, since a host with containers
// changes its interfaces in bursts.
const listPause = 20 * time.Millisecond

// Watch returns the host's addresses, and calls changed with all of them after each
// change. No call is in progress or follows when stop has returned.
func Watch(changed func([]Local)) (locals []Local, stop func(), err error) {
	news, err := subscribe()
	if err != nil {
		return nil, nil, err
	}
	locals, err = list()
	if err != nil {
		_ = news.Close()
		return nil, nil, err
	}
	done := make(chan struct{})
	go func() {
		defer close(done)
		follow(news, locals, changed)
	}()
	return locals, func() {
		_ = news.Close() // it was only read
		<-done
	}, nil
}

// subscribe returns a socket that gets a message for each change of an interface or address.
func subscribe() (*os.File, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, unix.NETLINK_ROUTE)
	if err != nil {
		return nil, os.NewSyscallError("netlink socket", err)
	}
	err = unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: unix.RTMGRP_LINK | unix.RTMGRP_IPV4_IFADDR | unix.RTMGRP_IPV6_IFADDR})
	if err != nil {
		_ = unix.Close(fd)
		return nil, os.NewSyscallError("netlink bind", err)
	}
	return os.NewFile(uintptr(fd), "netlink"), nil
}

// follow lists the addresses anew after any message, so it does no harm if some are lost.
func follow(news *os.File, last []Local, changed func([]Local)) {
	message, stale := make([]byte, 1), false
	for {
		_, err := news.Read(message)
		switch {
		case errors.Is(err, os.ErrDeadlineExceeded):
		case err != nil && !errors.Is(err, unix.ENOBUFS):
			return
		case stale:
			continue
		default:
			stale = true
			_ = news.SetReadDeadline(time.Now().Add(listPause)) // if it fails, so does Read
			continue
		}
		locals, err := list()
		if err != nil { // descriptors have run out
			_ = news.SetReadDeadline(time.Now().Add(time.Second))
			continue
		}
		stale = false
		_ = news.SetReadDeadline(time.Time{})
		if !slices.Equal(locals, last) {
			last = locals
			changed(locals)
		}
	}
}

// list reads the addresses itself: package net has no flags for them, and asks for all
// of them once for each interface.
func list() (locals []Local, _ error) {
	interfaces, err := net.Interfaces()
	if err != nil {
		return nil, err
	}
	running := map[int]bool{}
	for _, i := range interfaces {
		running[i.Index] = i.Flags&net.FlagRunning != 0
	}
	dump, err := syscall.NetlinkRIB(unix.RTM_GETADDR, unix.AF_UNSPEC)
	if err != nil {
		return nil, os.NewSyscallError("list addresses", err)
	}
	messages, err := syscall.ParseNetlinkMessage(dump)
	for _, m := range messages {
		var head unix.IfAddrmsg
		_, short := binary.Decode(m.Data, binary.NativeEndian, &head)
		if ip := addressIn(&m); short == nil && ip.IsValid() {
			locals = append(locals, Local{
				IP: ip, Interface: int(head.Index), Up: running[int(head.Index)] && head.Flags&unix.IFA_F_TENTATIVE == 0,
				Temporary: ip.Is6() && head.Flags&unix.IFA_F_TEMPORARY != 0,
			})
		}
	}
	return locals, err
}

// addressIn returns the host's own address in a message, or the zero value. Where there
// is an IFA_LOCAL, IFA_ADDRESS may be the far end of a tunnel.
func addressIn(m *syscall.NetlinkMessage) (ip netip.Addr) {
	attributes, _ := syscall.ParseNetlinkRouteAttr(m) // the message that ends the list has none
	for _, a := range attributes {
		if a.Attr.Type == unix.IFA_LOCAL || a.Attr.Type == unix.IFA_ADDRESS && !ip.IsValid() {
			ip, _ = netip.AddrFromSlice(a.Value)
		}
	}
	return ip
}
