package services

import (
	"errors"
	"io"
	"sync/atomic"
	"testing"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"

	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/sessiontest"
	"github.com/gords/gords/test/testnet"
)

// counter is a state machine that counts its entries.
type counter struct{ atomic.Int64 }

func (c *counter) Apply(*raft.Log) any               { return c.Add(1) }
func (*counter) Snapshot() (raft.FSMSnapshot, error) { return nil, errors.ErrUnsupported }
func (*counter) Restore(io.ReadCloser) error         { return errors.ErrUnsupported }

// complaints fails the test for each line that a library logs, until it is muted.
type complaints struct {
	t     *testing.T
	muted atomic.Bool
}

func (c *complaints) Write(line []byte) (int, error) {
	if !c.muted.Load() {
		c.t.Errorf("%s", line)
	}
	return len(line), nil
}

func TestRaft(t *testing.T) {
	log := &complaints{t: t}
	logger := hclog.New(&hclog.LoggerOptions{Level: hclog.Error, Output: log})
	var (
		nodes      [3]*rds.Node
		transports [3]*raft.NetworkTransport
		members    [3]*raft.Raft
		states     [3]counter
		cluster    raft.Configuration
	)
	for i := range nodes {
		nodes[i] = sessiontest.Node(t)
		transports[i] = raft.NewNetworkTransportWithLogger(raftLayer{listen(t, nodes[i])}, 3, testnet.Patience, logger)
		address := transports[i].LocalAddr()
		cluster.Servers = append(cluster.Servers, raft.Server{ID: raft.ServerID(address), Address: address})
	}
	for i, self := range cluster.Servers {
		// No election starts by itself, however slow the machine is.
		config, store := raft.DefaultConfig(), raft.NewInmemStore()
		config.HeartbeatTimeout, config.ElectionTimeout, config.LeaderLeaseTimeout = testnet.Patience, testnet.Patience, testnet.Patience
		config.LocalID, config.Logger = self.ID, logger
		var err error
		members[i], err = raft.NewRaft(config, &states[i], store, store, raft.NewDiscardSnapshotStore(), transports[i])
		must(t, err)
		defer func() {
			log.muted.Store(true)
			transports[i].CloseStreams()
			must(t, members[i].Shutdown().Error())
		}()
		must(t, members[i].BootstrapCluster(cluster).Error())
	}
	leader, elect := members[0], raft.TimeoutNowRequest{RPCHeader: raft.RPCHeader{ProtocolVersion: raft.ProtocolVersionMax}}
	must(t, transports[1].TimeoutNow(cluster.Servers[0].ID, cluster.Servers[0].Address, &elect, &raft.TimeoutNowResponse{}))
	testnet.WaitFor(t, "a leader", func() bool { return leader.State() == raft.Leader })

	throughResets(t, func(worker int) error { return leader.Apply(make([]byte, 1<<(4*worker)), 0).Error() }, nodes[:]...)
	testnet.WaitFor(t, "the followers to catch up", func() bool {
		return states[1].Load() == states[0].Load() && states[2].Load() == states[0].Load()
	})
}
