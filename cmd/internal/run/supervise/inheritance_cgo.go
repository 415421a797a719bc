//go:build linux && !gords_portable && cgo

package supervise

/*
#cgo CFLAGS: -Wall -Wextra -Werror -Wno-unused-parameter
#include <fcntl.h>
#include <signal.h>
#include <stdint.h>
#include <sys/syscall.h>
#include <unistd.h>

static uint64_t ignored, blocked, closed;

// This runs before Go's runtime, which replaces all three.
__attribute__((constructor)) static void record_inheritance(void)
{
	for (int number = 1; number <= 64; number++) {
		uintptr_t action[4] = {0};
		syscall(SYS_rt_sigaction, number, NULL, action, sizeof blocked);
		ignored |= (uint64_t)(action[0] == (uintptr_t)SIG_IGN) << (number - 1);
	}
	syscall(SYS_rt_sigprocmask, SIG_BLOCK, NULL, &blocked, sizeof blocked);
	for (int fd = 0; fd <= 2; fd++)
		closed |= (uint64_t)(fcntl(fd, F_GETFD) < 0) << fd;
}

static uint64_t ignored_signals(void) { return ignored; }
static uint64_t blocked_signals(void) { return blocked; }
static uint64_t closed_descriptors(void) { return closed; }
*/
import "C"

import "os"

func readInheritance() inheritance {
	return inheritance{
		front: os.Getpid(), closed: uint64(C.closed_descriptors()),
		ignored: signalSet(C.ignored_signals()), blocked: signalSet(C.blocked_signals()),
	}
}
