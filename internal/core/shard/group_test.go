//go:build linux && !gords_portable

package shard

import (
	"runtime"
	"testing"
	"time"

	"go.uber.org/goleak"
	"golang.org/x/sys/unix"

	"github.com/gords/gords/internal/core/poll"
	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/test/testnet"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

type asLink struct {
	transport.Link
	fd int
}

func (l asLink) Descriptor() int { return l.fd }

type pipeWorker struct {
	Job
	fd   int
	read chan struct{}
}

func (w pipeWorker) Read(buf []byte, _ bool) int {
	n, _ := unix.Read(w.fd, buf[:1])
	if n > 0 {
		w.read <- struct{}{}
	}
	return max(n, 0)
}

func TestLinksSpreadUnderLoadAndComeTogetherWithout(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(4))
	g, err := NewGroup(Config{Spin: -1, NewPoller: func(gated bool) (transport.Poller, error) { return poll.New(gated) }})
	if err != nil {
		t.Fatal(err)
	}
	defer g.Close()
	read := make(chan struct{}, 16)
	tasks, writeEnds := make([]*Task, 6), make([]int, 6)
	for i := range tasks {
		var fds [2]int
		if err := unix.Pipe2(fds[:], unix.O_NONBLOCK|unix.O_CLOEXEC); err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _, _ = unix.Close(fds[0]), unix.Close(fds[1]) })
		tasks[i], writeEnds[i] = g.NewTask(pipeWorker{func() {}, fds[0], read}), fds[1]
		if err := tasks[i].Watch(asLink{fd: fds[0]}, transport.Readable); err != nil {
			t.Fatal(err)
		}
		tasks[i].MarkReady()
	}
	for _, c := range []struct {
		each   int64
		shards int
	}{{fullLoad / 100, 1}, {fullLoad / 4, 2}, {fullLoad, 4}, {0, 1}} {
		for _, task := range tasks {
			task.load.Store(c.each)
		}
		g.Balance(time.Second)
		used := map[*Shard]bool{}
		for i, task := range tasks {
			used[task.Shard()] = true
			_, _ = unix.Write(writeEnds[i], []byte{0})
			select {
			case <-read:
			case <-time.After(testnet.Patience):
				t.Fatalf("with %d shards, link %d is not read", c.shards, i)
			}
		}
		if len(used) != c.shards {
			t.Errorf("a load of %d on each link takes %d shards, want %d", c.each, len(used), c.shards)
		}
	}
}
