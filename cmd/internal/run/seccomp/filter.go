//go:build linux && !gords_portable

// Package seccomp traps chosen system calls of a program and its descendants,
// so that another process can carry them out.
//
// It knows nothing of sockets. It hands out calls, and reaches the memory and
// the descriptors of their threads only for as long as those threads live.
package seccomp

import (
	"errors"
	"fmt"
	"runtime"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Rule traps a system call, if all its conditions hold.
type Rule struct {
	Syscall int32
	When    []Condition
}

// Condition holds if the low 32 bits of an argument are from Low to High.
type Condition struct {
	Arg       int
	Low, High uint32
}

// Offsets in struct seccomp_data, on a little-endian machine.
const (
	syscallOffset = 0
	archOffset    = 4
	argsOffset    = 16
)

var auditArch = map[string]uint32{"amd64": unix.AUDIT_ARCH_X86_64, "arm64": unix.AUDIT_ARCH_AARCH64}

// compile returns a filter that lets all else through, 32-bit programs too.
func compile(rules []Rule, exempt uint32) []unix.SockFilter {
	load := func(offset int) unix.SockFilter {
		return unix.SockFilter{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, K: uint32(offset)}
	}
	jump := func(test uint16, value uint32, ifTrue, ifFalse int) unix.SockFilter {
		return unix.SockFilter{Code: unix.BPF_JMP | test, K: value, Jt: uint8(ifTrue), Jf: uint8(ifFalse)}
	}
	allow := unix.SockFilter{Code: unix.BPF_RET, K: unix.SECCOMP_RET_ALLOW}
	trap := unix.SockFilter{Code: unix.BPF_RET, K: unix.SECCOMP_RET_USER_NOTIF}

	program := []unix.SockFilter{load(archOffset), jump(unix.BPF_JEQ, auditArch[runtime.GOARCH], 1, 0), allow}
	for _, rule := range rules {
		left := 3*len(rule.When) + 3 // instructions up to the next rule
		program = append(program, load(syscallOffset), jump(unix.BPF_JEQ, uint32(rule.Syscall), 0, left))
		for _, c := range rule.When {
			left -= 3
			program = append(program, load(argsOffset+8*c.Arg), jump(unix.BPF_JGE, c.Low, 0, left+1), jump(unix.BPF_JGT, c.High, left, 0))
		}
		// This comes last, since the kernel skips the filter for calls whose number alone decides.
		program = append(program, load(argsOffset+4), jump(unix.BPF_JEQ, exempt, 1, 0), trap)
	}
	return append(program, allow)
}

// Start calls spawn on a new thread that has the filter, which the processes
// that it starts inherit. They gain no privileges from set-user-ID files. A call
// is never trapped if the high half of its first argument is exempt.
func Start(rules []Rule, exempt uint32, spawn func() error) (l *Listener, err error) {
	done := make(chan struct{})
	go func() {
		runtime.LockOSThread()
		if l, err = install(compile(rules, exempt)); err == nil {
			err = spawn()
		}
		close(done)
		select {} // to PR_SET_PDEATHSIG, the end of this thread would be that of the parent
	}()
	<-done
	return l, err
}

func install(program []unix.SockFilter) (*Listener, error) {
	if err := unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0); err != nil {
		return nil, explainRefusal(err)
	}
	// Without WAIT_KILLABLE_RECV a signal could restart a call that was carried out.
	const flags = unix.SECCOMP_FILTER_FLAG_NEW_LISTENER | unix.SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV | unix.SECCOMP_FILTER_FLAG_SPEC_ALLOW
	filter := unix.SockFprog{Len: uint16(len(program)), Filter: &program[0]}
	fd, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, flags, uintptr(unsafe.Pointer(&filter)))
	if errno != 0 {
		return nil, explainRefusal(errno)
	}
	return newListener(fd)
}

func explainRefusal(err error) error {
	remedy := "allow the seccomp and prctl calls in the profile of the container or service"
	switch {
	case errors.Is(err, unix.EBUSY):
		remedy = "another supervisor traps this process's calls, and Linux allows only one; if that is rds-run, start the program directly; " +
			"WSL2 has one with mirrored networking, so set networkingMode=nat; a container may have one in its seccomp profile"
	case errors.Is(err, unix.EINVAL):
		remedy = "it takes Linux 5.19 or later, with CONFIG_SECCOMP_FILTER"
	}
	return fmt.Errorf("cannot install a seccomp filter (%w); %s", err, remedy)
}
