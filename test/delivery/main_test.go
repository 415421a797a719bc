//go:build linux && !gords_portable

// Package delivery_test holds the promise of delivery across processes: through
// broken links, killed peers and exhausted descriptors.
package delivery_test

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/netip"
	"os"
	"os/exec"
	"testing"

	"go.uber.org/goleak"

	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/testnet"
)

// orderEnv makes the test binary a child that carries out the order in it.
const orderEnv = "GORDS_DELIVERY_ORDER"

// order tells a child what to do.
type order struct {
	Role        string
	Local, Peer netip.Addr
	Seed        uint64
}

// counters is what a child reports.
type counters map[string]uint64

func TestMain(m *testing.M) {
	text := os.Getenv(orderEnv)
	if text == "" {
		goleak.VerifyTestMain(m)
		return
	}
	if err := runChild(text); err != nil {
		fmt.Fprintln(os.Stderr, "child:", err)
		os.Exit(1)
	}
}

// runChild reports its node's counters when it is ready and for each byte on its
// input, and ends with that input.
func runChild(text string) error {
	var o order
	if err := json.Unmarshal([]byte(text), &o); err != nil {
		return err
	}
	node, err := rds.NewNode(o.Local.String(), &rds.Config{Transport: rds.TransportTCP})
	if err != nil {
		return err
	}
	defer node.Close()
	roles := map[string]func(*rds.Node, order) (work func() error, err error){
		"exchange": prepareExchange, "echo": prepareEcho, "starved": prepareStarved,
	}
	work, err := roles[o.Role](node, o)
	if err != nil {
		return err
	}
	for request := make([]byte, 1); ; {
		if err := json.NewEncoder(os.Stdout).Encode(countersOf(node)); err != nil {
			return err
		}
		if n, _ := os.Stdin.Read(request); n == 0 {
			return nil
		}
		if request[0] == requestWork {
			if err := work(); err != nil {
				return err
			}
		}
	}
}

const (
	requestCounters = iota
	requestWork
)

func countersOf(node *rds.Node) counters { return node.State(rds.StateQuery{}).Counters }

type child struct {
	t       *testing.T
	cmd     *exec.Cmd
	input   io.WriteCloser
	reports *json.Decoder
}

// startChild returns when the child has bound its sockets.
func startChild(t *testing.T, o order) *child {
	t.Helper()
	text, err := json.Marshal(o)
	must(t, err)
	c := &child{t: t, cmd: exec.Command(os.Args[0])}
	c.cmd.Env = append(os.Environ(), orderEnv+"="+string(text), "GORACE=halt_on_error=1")
	c.cmd.Stderr = os.Stderr
	c.input, err = c.cmd.StdinPipe()
	must(t, err)
	output, err := c.cmd.StdoutPipe()
	must(t, err)
	c.reports = json.NewDecoder(output)
	must(t, c.cmd.Start())
	t.Cleanup(c.kill)
	c.report()
	return c
}

func (c *child) request(what byte) {
	c.t.Helper()
	_, err := c.input.Write([]byte{what})
	must(c.t, err)
}

func (c *child) report() (report counters) {
	c.t.Helper()
	if err := c.reports.Decode(&report); err != nil {
		c.t.Fatalf("the child did not report: %v", err)
	}
	return report
}

func (c *child) counters() counters {
	c.t.Helper()
	c.request(requestCounters)
	return c.report()
}

func (c *child) kill() { _, _ = c.cmd.Process.Kill(), c.cmd.Wait() }

func startNode(t *testing.T, ip netip.Addr) *rds.Node {
	t.Helper()
	node, err := rds.NewNode(ip.String(), &rds.Config{Transport: rds.TransportTCP})
	must(t, err)
	t.Cleanup(func() { _ = node.Close() })
	return node
}

func listen(t *testing.T, node *rds.Node) *rds.Socket {
	t.Helper()
	s, err := node.Listen(0)
	must(t, err)
	must(t, s.SetLinger(0))
	return s
}

func patient(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), testnet.Patience)
	t.Cleanup(cancel)
	return ctx
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
