//go:build linux && !gords_portable

package poll

import (
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// alarm is a timer that the kernel keeps. Go's timers round up to a millisecond
// when a thread sleeps on them, and wake that thread even if they were put off
// meanwhile; an alarm does neither.
type alarm struct {
	fd       int
	file     *os.File
	expiries [8]byte
}

func newAlarm() (*alarm, error) {
	fd, err := unix.TimerfdCreate(unix.CLOCK_MONOTONIC, unix.TFD_NONBLOCK|unix.TFD_CLOEXEC)
	if err != nil {
		return nil, err
	}
	return &alarm{fd: fd, file: os.NewFile(uintptr(fd), "rds alarm")}, nil
}

// set makes the alarm go off after d, and not at any time that was set before.
func (a *alarm) set(d time.Duration) {
	_ = unix.TimerfdSettime(a.fd, 0, &unix.ItimerSpec{Value: unix.NsecToTimespec(int64(max(d, 1)))}, nil) // the arguments are valid
}

// wait parks one goroutine until the alarm goes off.
func (a *alarm) wait() { _, _ = a.file.Read(a.expiries[:]) }

func (a *alarm) close() {
	if a != nil {
		_ = a.file.Close()
	}
}
