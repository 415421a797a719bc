//go:build linux && !gords_portable

package stress

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/rds"
)

const (
	// localEnv marks the passive process of a local run, and holds its node's settings.
	localEnv = "GORDS_STRESS_LOCAL_PEER"
	// controlFD is that process's end of the control connection.
	controlFD = 3
	// exitTimeout is how long it may outlast the active side.
	exitTimeout = 10 * time.Second
)

// localSettings are the parts of an [rds.Config] that pass to the other process.
type localSettings struct {
	Transport                  rds.Transport
	Port                       uint16
	Paths                      int
	BusyPoll, LazyInvalidation bool
}

func runLocal(ctx context.Context, c *Config) error {
	switch {
	case c.Passive.IsValid() || c.Active.IsValid():
		return errors.New("--local picks both addresses itself; leave out -r and -s")
	case c.Node.Transport == rds.TransportRDMA:
		return errors.New("--local uses loopback addresses, which no RDMA device serves; leave out --transport, or run on two hosts")
	case c.Node.TLS != nil:
		return errors.New("--local picks its addresses at random, so no certificate names them; run the two sides yourself, with -r and -s")
	case c.Node.Transport == rds.TransportAuto:
		c.Node.Transport = rds.TransportTCP
	}
	claim, err := claimAddresses(c)
	if err != nil {
		return err
	}
	defer claim.Close()
	if err := c.prepare(); err != nil {
		return err
	}
	c.pace = localPace
	defer shareCPUs()()

	peerCtx, kill := context.WithCancel(context.Background())
	defer kill()
	peer, control, err := startLocalPeer(peerCtx, c)
	if err != nil {
		return fmt.Errorf("start the passive side: %w", err)
	}
	fmt.Fprintf(c.progress(), "running locally: %v is active, %v (pid %d) is passive\n", c.Active, c.Passive, peer.Process.Pid)
	err = lead(ctx, c, control)
	control.Close()
	defer time.AfterFunc(exitTimeout, kill).Stop()
	if exit := peer.Wait(); exit != nil {
		err = cmp.Or(err, fmt.Errorf("the passive side failed: %w", exit))
	}
	return err
}

// shareCPUs keeps one side to half of the CPUs, unless the user has set GOMAXPROCS.
// Otherwise the two sides have twice as many busy threads as there are CPUs, and the
// tasks on a thread that the kernel has put aside wait for milliseconds.
func shareCPUs() (restore func()) {
	if os.Getenv("GOMAXPROCS") != "" {
		return func() {}
	}
	runtime.GOMAXPROCS(max(1, runtime.GOMAXPROCS(0)/2))
	return runtime.SetDefaultGOMAXPROCS
}

// claimAddresses picks two loopback addresses that no other local run has. The
// claim is an abstract socket, which has their scope and ends with the process.
func claimAddresses(c *Config) (claim io.Closer, err error) {
	for range 100 {
		c.Active = netip.AddrFrom4([4]byte{127, 0, byte(128 + rand.N(128)), byte(1 + 2*rand.N(127))})
		c.Passive = c.Active.Next()
		if claim, err = net.ListenPacket("unixgram", "@gords-stress/"+c.Active.String()); err == nil {
			return claim, nil
		}
	}
	return nil, fmt.Errorf("find free loopback addresses: %w", err)
}

func startLocalPeer(ctx context.Context, c *Config) (*exec.Cmd, controlConn, error) {
	program, err := os.Executable()
	if err != nil {
		return nil, nil, err
	}
	settings, err := json.Marshal(localSettings{c.Node.Transport, c.Node.Port, c.Node.Paths, c.Node.BusyPoll, c.Node.LazyInvalidation})
	if err != nil {
		return nil, nil, err
	}
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, nil, os.NewSyscallError("socketpair", err)
	}
	far := os.NewFile(uintptr(pair[1]), "control")
	defer far.Close()
	control, err := controlFromFD(pair[0])
	if err != nil {
		return nil, nil, err
	}
	peer := exec.CommandContext(ctx, program)
	peer.Env = append(os.Environ(), localEnv+"="+string(settings))
	peer.ExtraFiles, peer.Stderr = []*os.File{far}, c.Stderr
	// In a group of its own it misses Ctrl-C, and stops when we tell it to.
	peer.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	if err := peer.Start(); err != nil {
		control.Close()
		return nil, nil, err
	}
	return peer, control, nil
}

// controlFromFD takes over a descriptor.
func controlFromFD(fd int) (controlConn, error) {
	file := os.NewFile(uintptr(fd), "control")
	defer file.Close()
	conn, err := net.FileConn(file)
	if err != nil {
		return nil, err
	}
	control, ok := conn.(controlConn)
	if !ok {
		conn.Close()
		return nil, fmt.Errorf("descriptor %d is no stream", fd)
	}
	return control, nil
}

// IsLocalPeer reports whether a local run started this process, which is the
// same program again, as its passive side. If so it must call [ServeLocal].
func IsLocalPeer() bool { return os.Getenv(localEnv) != "" }

// ServeLocal plays the passive side of a local run. It prints no figures.
func ServeLocal(ctx context.Context, stderr io.Writer) error {
	// The terminal would stop a writer outside its foreground group under tostop.
	signal.Ignore(syscall.SIGTTOU)
	var settings localSettings
	if err := json.Unmarshal([]byte(os.Getenv(localEnv)), &settings); err != nil {
		return fmt.Errorf("%s is for rds-stress's own use; unset it: %w", localEnv, err)
	}
	control, err := controlFromFD(controlFD)
	if err != nil {
		return fmt.Errorf("%s is for rds-stress's own use; unset it: %w", localEnv, err)
	}
	defer control.Close()
	defer shareCPUs()()
	c := &Config{Stdout: io.Discard, Stderr: stderr, pace: localPace, Node: rds.Config{
		Transport: settings.Transport, Port: settings.Port, Paths: settings.Paths,
		BusyPoll: settings.BusyPoll, LazyInvalidation: settings.LazyInvalidation,
	}}
	if c.Options, err = awaitOptions(ctx, control, false); err == nil {
		err = follow(ctx, c, control, netip.Addr{})
	}
	if err != nil {
		return fmt.Errorf("passive side: %w", err)
	}
	return nil
}
