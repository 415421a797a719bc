//go:build linux && !gords_portable

package poll

import (
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/test/testnet"
)

type pipeLink struct {
	transport.Link
	fd int
}

func (l pipeLink) Descriptor() int { return l.fd }

// isAsleep reports whether Go has parked a goroutine in Wait.
func isAsleep() bool {
	stacks := make([]byte, 1<<20)
	return slices.ContainsFunc(strings.Split(string(stacks[:runtime.Stack(stacks, true)]), "\n\n"), func(stack string) bool {
		return strings.Contains(stack, "[IO wait") && strings.Contains(stack, "(*Epoll).Wait(")
	})
}

func newGated(t *testing.T) *Epoll {
	p, err := New(true)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(p.Close)
	return p
}

func watchPipe(t *testing.T, p *Epoll, id int32) (pipe [2]int) {
	if err := unix.Pipe2(pipe[:], unix.O_CLOEXEC); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _, _ = unix.Close(pipe[0]), unix.Close(pipe[1]) })
	if err := p.Watch(pipeLink{fd: pipe[0]}, id, 0, transport.Readable); err != nil {
		t.Fatal(err)
	}
	return pipe
}

func TestMutedLinkIsHeardAgain(t *testing.T) {
	for name, ending := range map[string]func(*Epoll) []int32{
		"Poll":  func(p *Epoll) []int32 { return p.Poll(nil) },
		"Arm":   func(p *Epoll) []int32 { p.Arm(true); return p.Wait(nil) },
		"Watch": func(p *Epoll) []int32 { watchPipe(t, p, 2); return p.Wait(nil) },
	} {
		p := newGated(t)
		pipe := watchPipe(t, p, 1)
		p.Mute()
		if _, _ = unix.Write(pipe[1], []byte{0}); p.collect(&p.polled) != 0 {
			t.Error("the link is still in the set")
		}
		if ready := ending(p); !slices.Equal(ready, []int32{1}) {
			t.Errorf("after %s the ready links are %v", name, ready)
		}
	}
}

func TestSleeperSeesWhatCameWhileDisarmed(t *testing.T) {
	p := newGated(t)
	pipe := watchPipe(t, p, 1)
	p.Arm(true)
	for range 20 {
		// Go's poller sees the gate ready, and someone else takes the byte.
		_, _ = unix.Write(pipe[1], []byte{0})
		time.Sleep(time.Millisecond)
		_, _ = unix.Read(pipe[0], []byte{0})

		woken := make(chan struct{})
		go func() {
			defer close(woken)
			for len(p.Wait(nil)) == 0 {
			}
		}()
		testnet.WaitFor(t, "the sleeper to sleep", isAsleep)
		p.Arm(false)
		_, _ = unix.Write(pipe[1], []byte{0})
		p.Arm(true)
		select {
		case <-woken:
		case <-time.After(testnet.Patience):
			t.Fatal("the sleeper missed a readable link")
		}
		_, _ = unix.Read(pipe[0], []byte{0})
	}
}
