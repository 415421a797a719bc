//go:build linux && !gords_portable

package metrics_test

import (
	"syscall"
	"testing"

	"github.com/gords/gords/metrics"
	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/testdaemon"
	"github.com/gords/gords/test/testnet"
)

func TestRdsdIsShownToItsProgramsAlsoWhileItIsAway(t *testing.T) {
	ip := testnet.Addr(t)
	daemon := testdaemon.Start(t, testdaemon.Build(t), ip)
	has := scraper(t, new(metrics.Collector))
	if has(`node="%v:`, ip) {
		t.Error("an rdsd that the program does not use is shown")
	}
	s, err := (&rds.Config{AttachOnly: true}).Listen(ip.String() + ":4000")
	check(t, err)
	defer s.Close()
	// On a busy host, rdsd may pass for frozen in one scrape.
	testnet.WaitFor(t, "the socket", func() bool { return has(`rds_node_sockets{node="%v:16385"} 1`, ip) })

	daemon.Signal(syscall.SIGKILL)
	testnet.WaitFor(t, "rdsd to be missed", func() bool { return has(`rds_node_up{node="%v:16385"} 0`, ip) })
}
