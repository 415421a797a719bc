//go:build linux && !gords_portable

package main

import (
	"errors"
	"syscall"
	"testing"
	"time"

	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/testnet"
)

func TestProgramsOnOneRdsdTalkWithoutIt(t *testing.T) {
	t.Parallel()
	ip := testnet.Addr(t)
	daemon, far := startDaemon(t, ip), rds.Addr{IP: ip, Port: 4000}
	program := spawn(t, "mirror", nil, far.String())
	awaitState(t, ip, "the mirror", func(state rds.NodeState) bool { return len(state.Sockets) == 1 })
	s := listen(t, ip, 0)
	check(t, errors.Join(s.Connect(far), s.SetDeadline(time.Now().Add(testnet.Patience))))
	const trips = 200
	converse := func() {
		buf := append([]byte{echo}, make([]byte, 63)...)
		for range trips {
			_, err := s.Write(buf)
			check(t, err)
			_, err = s.Read(buf)
			check(t, err)
		}
	}
	var before uint64
	awaitState(t, ip, "both directions to be direct", func(state rds.NodeState) bool {
		defer converse()
		sent := state.Counters["attach_direct_sent"] - before
		before += sent
		return sent == 2*trips
	})
	daemon.freeze(t)
	converse()
	daemon.signal(t, syscall.SIGCONT)

	program.kill()
	awaitState(t, ip, "the mirror's port to be free", func(state rds.NodeState) bool { return len(state.Sockets) == 1 })
	_, err := s.Write([]byte{echo})
	check(t, err)
	wantError(t, s.Flush(patient(t)), rds.ErrRefused, "")
}
