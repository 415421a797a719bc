//go:build linux && !gords_portable

package scenario

import (
	"errors"
	"flag"
	"fmt"
	"log"
	"net"
	"net/rpc"
	"os"
	"os/exec"
	"sync"
	"syscall"
	"testing"
)

const (
	machinePort = "7000"
	nobody      = 65534
)

var role = flag.String("role", "", "serve as a machine or a party instead of running tests")

func TestMain(m *testing.M) {
	flag.Parse()
	switch *role {
	case "machine":
		listener, err := net.Listen("tcp", net.JoinHostPort(controlHost(os.Getenv("GORDS_GUEST")), machinePort))
		serve(listener, err, &Machine{parties: map[string]*exec.Cmd{}})
	case "party":
		inherited := os.NewFile(3, "listener")
		listener, err := net.FileListener(inherited)
		inherited.Close()
		serve(listener, err, &Party{})
	default:
		m.Run()
	}
}

func controlHost(guest string) string { return "198.51.100." + guest }

func serve[Service *Machine | *Party](listener net.Listener, err error, service Service) {
	if err := errors.Join(err, rpc.Register(service)); err != nil {
		log.Fatal(err)
	}
	rpc.Accept(listener)
}

// None is the argument or result of a call that has none.
type None struct{}

// Machine does in one guest what the tests ask for.
type Machine struct {
	mu      sync.Mutex
	parties map[string]*exec.Cmd // by the address where they take orders
}

// Shell runs a script and returns its output.
func (*Machine) Shell(script string, output *string) error {
	text, err := exec.Command("sh", "-ec", script).CombinedOutput()
	if err != nil {
		return fmt.Errorf("%s: %w: %s", script, err, text)
	}
	*output = string(text)
	return nil
}

// Spawn starts a party and returns where it takes orders. With a limit on
// locked memory, the party runs as an ordinary user, so that the limit binds.
func (m *Machine) Spawn(lockedKiB int, address *string) error {
	listener, err := net.Listen("tcp", net.JoinHostPort(controlHost(os.Getenv("GORDS_GUEST")), "0"))
	if err != nil {
		return err
	}
	defer listener.Close()
	file, err := listener.(*net.TCPListener).File()
	if err != nil {
		return err
	}
	defer file.Close()
	cmd := exec.Command(os.Args[0], "-role=party")
	if lockedKiB > 0 {
		cmd = exec.Command("sh", "-c", fmt.Sprintf("ulimit -l %d && exec %s -role=party", lockedKiB, os.Args[0]))
		cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: nobody, Gid: nobody}}
	}
	cmd.Dir, cmd.Stderr, cmd.ExtraFiles = "/", os.Stderr, []*os.File{file}
	if err := cmd.Start(); err != nil {
		return err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	*address = listener.Addr().String()
	m.parties[*address] = cmd
	return nil
}

// Kill ends a party without warning, and returns when it is gone.
func (m *Machine) Kill(address string, _ *None) error {
	m.mu.Lock()
	cmd := m.parties[address]
	delete(m.parties, address)
	m.mu.Unlock()
	if cmd == nil {
		return nil
	}
	err := cmd.Process.Kill()
	_ = cmd.Wait() // reports the signal
	return err
}
