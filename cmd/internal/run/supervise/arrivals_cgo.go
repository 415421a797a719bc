//go:build cgo

package supervise

/*
#include <errno.h>
#include <signal.h>
#include <stdbool.h>
#include <unistd.h>

static int arrivals;
static struct sigaction runtime_actions[NSIG];

// is_own reports whether a signal is about this process's own work or children.
static bool is_own(int number, const siginfo_t *info)
{
	if (info->si_code == SI_KERNEL)
		return number == SIGSEGV || number == SIGBUS || number == SIGILL || number == SIGTRAP;
	return info->si_code > 0 || info->si_pid == getpid();
}

static void on_signal(int number, siginfo_t *info, void *context)
{
	int before = errno;
	if (!is_own(number, info)) {
		ssize_t written = write(arrivals, info, sizeof *info);
		(void)written; // a full pipe is a full queue of signals
	} else if (runtime_actions[number].sa_flags & SA_SIGINFO) {
		runtime_actions[number].sa_sigaction(number, info, context);
	}
	errno = before;
}

// sigaction refuses those that cannot be caught, and libc's own two.
static void write_signals_to(int fd)
{
	struct sigaction action = {.sa_sigaction = on_signal, .sa_flags = SA_SIGINFO | SA_ONSTACK | SA_RESTART};
	sigfillset(&action.sa_mask);
	arrivals = fd;
	for (int number = 1; number < NSIG; number++)
		if (sigaction(number, NULL, &runtime_actions[number]) == 0)
			sigaction(number, &action, NULL);
}
*/
import "C"

import (
	"os"
	"runtime"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// catchArrivals has a handler of its own, since Go's keeps some signals to itself, merges
// the others and drops their values.
func catchArrivals() (<-chan arrival, error) {
	var ends [2]int
	if err := unix.Pipe2(ends[:], unix.O_CLOEXEC|unix.O_NONBLOCK); err != nil {
		return nil, err
	}
	C.write_signals_to(C.int(ends[1]))
	pipe, arrivals := os.NewFile(uintptr(ends[0]), "signals"), make(chan arrival, signalBacklog)
	go func() {
		runtime.LockOSThread()
		setMask(0) // the others may have inherited some as blocked
		for {
			info := new(unix.Siginfo)
			if _, err := pipe.Read(unsafe.Slice((*byte)(unsafe.Pointer(info)), unsafe.Sizeof(*info))); err != nil {
				return
			}
			a := arrival{signal: syscall.Signal(info.Signo), at: time.Now()}
			if info.Code == C.SI_QUEUE {
				a.queued = info
			}
			arrivals <- a
		}
	}()
	return arrivals, nil
}
