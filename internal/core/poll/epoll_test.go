//go:build linux && !gords_portable

package poll

import (
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/internal/core/transport"
)

func newPoller(t *testing.T) *Epoll {
	p, err := New(true)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(p.Close)
	return p
}

func TestALinkIsReportedWhileItIsReadyForWhatIsWatched(t *testing.T) {
	p := newPoller(t)
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		t.Fatal(err)
	}
	defer unix.Close(pair[0])
	defer unix.Close(pair[1])
	var before transport.Interest
	watch := func(now transport.Interest, want ...int32) {
		t.Helper()
		if err := p.Watch(pipeLink{fd: pair[0]}, 7, before, now); err != nil {
			t.Fatal(err)
		}
		before = now
		for range 2 {
			if got := p.Poll(nil); !slices.Equal(got, want) {
				t.Fatalf("watching for %d gave %v, want %v", now, got, want)
			}
		}
	}
	watch(transport.Readable)
	watch(transport.Readable|transport.Writable, 7)
	if err := unix.Shutdown(pair[1], unix.SHUT_RDWR); err != nil {
		t.Fatal(err)
	}
	watch(transport.Readable, 7)
	watch(0) // not even for the hang-up
	watch(transport.Readable, 7)
}

func TestAnInterruptEndsThisWaitOrTheNext(t *testing.T) {
	p := newPoller(t)
	p.Arm(true)
	for range 100 {
		p.Interrupt()
		early := p.Wait(nil)
		done := make(chan struct{})
		go func() { p.Interrupt(); close(done) }()
		if late := p.Wait(nil); len(early)+len(late) > 0 {
			t.Fatalf("a poller without links reported %v and %v", early, late)
		}
		<-done
	}
}

func TestNapsAndAlarmsAreNeverEarly(t *testing.T) {
	p, start := newPoller(t), time.Now()
	p.Nap(time.Millisecond)
	p.SetAlarm(time.Microsecond)
	p.SetAlarm(5 * time.Millisecond)
	p.AwaitAlarm()
	if elapsed := time.Since(start); elapsed < 6*time.Millisecond {
		t.Errorf("a nap of 1 ms and an alarm put off to 5 ms took %v", elapsed)
	}
}
