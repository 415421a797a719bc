package main

import (
	"errors"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

const (
	delay = time.Millisecond
	// maxDelayed is how many packets may be on their way in one direction.
	maxDelayed = 10_000
)

// relay joins the devices tun0 and tun1 with a delay. They pass TCP's segments on in
// pieces of up to 64 KiB, as a veth pair does, so that the relay keeps up.
func relay() error {
	first, firstErr := openTUN("tun0")
	second, secondErr := openTUN("tun1")
	if err := errors.Join(firstErr, secondErr); err != nil {
		return err
	}
	ready()
	failed := make(chan error)
	go func() { failed <- forward(first, second) }()
	go func() { failed <- forward(second, first) }()
	return <-failed
}

func openTUN(name string) (*os.File, error) {
	request, err := unix.NewIfreq(name)
	if err != nil {
		return nil, err
	}
	fd, err := unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, &os.PathError{Op: "open", Path: "/dev/net/tun", Err: err}
	}
	request.SetUint16(unix.IFF_TUN | unix.IFF_NO_PI | unix.IFF_VNET_HDR)
	err = errors.Join(unix.IoctlIfreq(fd, unix.TUNSETIFF, request), unix.IoctlSetInt(fd, unix.TUNSETOFFLOAD, unix.TUN_F_CSUM|unix.TUN_F_TSO4))
	return os.NewFile(uintptr(fd), name), err
}

type packet struct {
	due  time.Time
	size int
	data [65 << 10]byte
}

func forward(from, to *os.File) error {
	spare := sync.Pool{New: func() any { return new(packet) }}
	waiting := make(chan *packet, maxDelayed)
	go func() {
		for p := range waiting {
			if left := time.Until(p.due); left > 0 { // Go's own timers are too coarse
				pause := unix.NsecToTimespec(int64(left))
				for errors.Is(unix.Nanosleep(&pause, &pause), unix.EINTR) {
				}
			}
			_, _ = to.Write(p.data[:p.size]) // a device that is down loses it
			spare.Put(p)
		}
	}()
	for {
		p := spare.Get().(*packet)
		var err error
		if p.size, err = from.Read(p.data[:]); err != nil {
			return err
		}
		p.due = time.Now().Add(delay)
		waiting <- p
	}
}
