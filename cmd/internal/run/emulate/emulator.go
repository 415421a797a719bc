//go:build linux && !gords_portable

// Package emulate gives programs the kernel's AF_RDS, on gords sockets.
//
// It serves the system calls that package seccomp traps. For each socket the
// program holds one end of a Unix socket pair, whose readiness is kept true, so
// that the kernel does poll, dup, fork, exec and the last close.
//
// Locks: an unbound socket's mu, then a bound one's, then any other.
package emulate

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/gords/gords/cmd/internal/run/seccomp"
	"github.com/gords/gords/rds"
)

// maxRemarks bounds the memory of what has been logged once.
const maxRemarks = 256

// Config holds the settings of an [Emulator].
type Config struct {
	// Node is for the addresses that nobody serves yet.
	Node rds.Config
	// Linger is how long a closed socket waits for acknowledgements.
	Linger time.Duration
	// Log gets lost datagrams as warnings, and what is not supported as
	// information. It must not block.
	Log *zap.Logger
}

// Emulator serves the sockets of one program and its descendants. It lasts as
// long as its process.
type Emulator struct {
	linger time.Duration
	log    *zap.Logger
	nodes  nodes
	// epoll watches our ends of all descriptors.
	epoll int
	// opening is held from choosing a descriptor's number until it is taken.
	opening  sync.Mutex
	sleepers sleepers
	// guesses holds the socket that a call last met, by a hash of its thread and descriptor.
	guesses [1024]atomic.Pointer[socket]

	mu       sync.Mutex
	sockets  map[uint64]*socket // by the inode of the program's end
	remarks  map[string]bool
	counters []string // the names in RDS_INFO_COUNTERS
}

// New returns an emulator that has no sockets yet.
func New(config Config) (*Emulator, error) {
	epoll, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err == nil {
		err = unix.SetNonblock(epoll, true)
	}
	if err != nil {
		return nil, fmt.Errorf("create an epoll instance: %w", err)
	}
	config.Node.AttachEmbedded, config.Node.Reattach = true, true
	config.Node.RefuseClients = true // a sockaddr cannot hold their addresses
	e := &Emulator{
		linger: config.Linger, log: config.Log, epoll: epoll,
		nodes:   nodes{config: config.Node, own: map[netip.Addr]*rds.Node{}, followed: map[netip.Addr]bool{}},
		sockets: map[uint64]*socket{}, remarks: map[string]bool{},
	}
	go e.watchDescriptors()
	return e, nil
}

// watchDescriptors waits in Go's poller, for the reason that the listener does.
func (e *Emulator) watchDescriptors() {
	var events [64]unix.EpollEvent
	poller, _ := os.NewFile(uintptr(e.epoll), "descriptors").SyscallConn() // fails only for a nil file
	err := poller.Read(func(uintptr) (done bool) {
		for n := len(events); n == len(events); {
			// It does not wait, so it cannot fail, and need not wake Go's monitor thread.
			ready, _, _ := unix.RawSyscall6(unix.SYS_EPOLL_PWAIT, uintptr(e.epoll), uintptr(unsafe.Pointer(&events)), uintptr(len(events)), 0, 0, 0)
			n = int(ready)
			for _, event := range events[:n] {
				s := e.lookup(inodeOf(event))
				if s == nil {
					continue
				}
				s.rouse()
				if event.Events != unix.EPOLLIN {
					go s.review() // it may have to wait for a stuck call
				}
			}
		}
		return false
	})
	e.log.Fatal("cannot watch the program's descriptors: " + err.Error())
}

func (e *Emulator) lookup(inode uint64) *socket {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.sockets[inode]
}

// socketAt returns the socket that the caller has as fd, or nil for any other file.
func (e *Emulator) socketAt(c *seccomp.Call, fd int) (*socket, error) {
	guess := &e.guesses[(uint(c.Thread())*31+uint(fd))%uint(len(e.guesses))]
	if s := guess.Load(); s != nil && s.isAt(c, fd) {
		return s, nil
	}
	inode, err := c.SocketInode(fd) // the kernel will tell the caller what is wrong with it
	if errors.Is(err, unix.EACCES) && e.gaveOut(c, fd) {
		return nil, e.unreachable()
	}
	s := e.lookup(inode)
	guess.Store(s)
	return s, nil
}

// gaveOut reports whether the caller or its parent has got an open socket as fd.
func (e *Emulator) gaveOut(c *seccomp.Call, fd int) bool {
	if fd < firstReserved || fd > lastReserved {
		return false
	}
	caller, _ := c.Identity() // if it has gone, the answer does not matter
	return slices.ContainsFunc(e.allSockets(), func(s *socket) bool {
		return int(s.number.Load()) == fd && (s.creator == caller.PID || s.creator == caller.Parent)
	})
}

// unreachable returns what a process gets whose memory is closed to this one.
func (e *Emulator) unreachable() error {
	e.remark(e.log.Warn, "a process that may not be traced made an RDS call, and gets EACCES; "+
		"it must stay dumpable (PR_SET_DUMPABLE), or rds-run needs CAP_SYS_PTRACE")
	return unix.EACCES
}

func (e *Emulator) allSockets() []*socket {
	e.mu.Lock()
	defer e.mu.Unlock()
	return slices.Collect(maps.Values(e.sockets))
}

func (e *Emulator) hasSockets() bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	return len(e.sockets) > 0
}

func (e *Emulator) add(s *socket) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.sockets[s.inode] = s
}

func (e *Emulator) remove(s *socket) {
	e.mu.Lock()
	defer e.mu.Unlock()
	delete(e.sockets, s.inode)
}

// AwaitClosed returns when each socket whose last descriptor has been closed has
// delivered or reported its datagrams.
func (e *Emulator) AwaitClosed() { e.awaitClosed(func(*socket) bool { return true }) }

func (e *Emulator) awaitClosed(match func(*socket) bool) {
	closing := slices.DeleteFunc(e.allSockets(), func(s *socket) bool { return !match(s) || !s.hasClosed() })
	for _, s := range closing {
		<-s.gone
	}
}

// StopNodes stops the nodes that have no socket left, of any process, or with
// force all of them. It reports whether none is left.
func (e *Emulator) StopNodes(force bool) bool { return e.nodes.stop(force) }

// remark logs a text, unless it has done so before.
func (e *Emulator) remark(log func(string, ...zap.Field), text string) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if !e.remarks[text] && len(e.remarks) < maxRemarks {
		e.remarks[text] = true
		log(text)
	}
}

// unsupported returns errno, which is what a kernel without the feature gives.
func (e *Emulator) unsupported(errno unix.Errno, feature string) error {
	e.remark(e.log.Info, fmt.Sprintf("%s is not supported; the program gets %s", feature, unix.ErrnoName(errno)))
	return errno
}

// errnoOf returns what the program gets for an error.
func errnoOf(err error) unix.Errno {
	if errno, ok := errors.AsType[unix.Errno](err); ok {
		return errno
	}
	return unix.ENETDOWN
}
