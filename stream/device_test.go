package stream

import (
	"os"
	"os/exec"
	"slices"
	"testing"

	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/sessiontest"
	"github.com/gords/gords/test/testnet"
	"github.com/gords/gords/test/verbstest"
)

func TestStreamsOutliveFailoverOnADevice(t *testing.T) {
	rig := verbstest.Real(t)
	if os.Getenv("GORDS_GUEST") == "" {
		testnet.Skip(t, "it removes the device, so it runs only in a guest")
	}
	client := newSide(t, sessiontest.NodeAt(t, rig.A, rds.Config{}), 0, Config{})
	server := newSide(t, sessiontest.NodeAt(t, rig.B, rds.Config{}), 0, Config{})
	progress, finish := echoLoad(t, client, server, 1)
	defer finish()
	flowOver := func(transport string) {
		testnet.WaitFor(t, "a link over "+transport, func() bool {
			return slices.ContainsFunc(client.node.State(rds.StateQuery{}).Connections, func(c rds.ConnectionState) bool {
				return c.State == "up" && c.Transport == transport
			})
		})
		before := progress()
		testnet.WaitFor(t, "data over "+transport, func() bool { return progress() > before+1<<19 || t.Failed() })
	}
	flowOver("rdma")
	if output, err := exec.Command("rdma", "link", "delete", "rxe0").CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, output)
	}
	flowOver("tcp")
}
