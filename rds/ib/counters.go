//go:build linux && !gords_portable

package ib

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/gords/gords/internal/core/transport"
)

type counter int

const (
	channelEvents counter = iota
	sendCompletions
	sendRingFull
	sendThrottled
	creditUpdatesSent
	recvCompletions
	recvRingEmpty
	recvRefills
	creditUpdatesReceived
	acksSent
	acksPiggybacked
	acksReceived
	badChecksums
	badFragments
	badRequests
	refusedRequests
	channelFailures
	cqFailures
	qpFailures
	bufferFailures
	smallRings
	bytesBounced
	bytesInPlace
	windowsOpened
	failedProofs
	deviceEvents
	deviceFaults
	counterCount
)

// Names up to recv_drop_bad_checksum are Linux's.
var counterNames = [counterCount]string{
	channelEvents:         "ib_evt_handler_call",
	sendCompletions:       "ib_tx_cq_event",
	sendRingFull:          "ib_tx_ring_full",
	sendThrottled:         "ib_tx_throttle",
	creditUpdatesSent:     "ib_tx_credit_updates",
	recvCompletions:       "ib_rx_cq_event",
	recvRingEmpty:         "ib_rx_ring_empty",
	recvRefills:           "ib_rx_refill_from_cq",
	creditUpdatesReceived: "ib_rx_credit_updates",
	acksSent:              "ib_ack_sent",
	acksPiggybacked:       "ib_ack_send_piggybacked",
	acksReceived:          "ib_ack_received",
	badChecksums:          "recv_drop_bad_checksum",
	badFragments:          "ib_rx_bad_fragment",
	badRequests:           "ib_connect_bad_request",
	refusedRequests:       "ib_connect_refused",
	channelFailures:       "ib_setup_channel_failed",
	cqFailures:            "ib_setup_cq_failed",
	qpFailures:            "ib_setup_qp_failed",
	bufferFailures:        "ib_setup_buffers_failed",
	smallRings:            "ib_setup_ring_shrunk",
	bytesBounced:          "ib_rdma_bounced_bytes",
	bytesInPlace:          "ib_tx_in_place_bytes",
	windowsOpened:         "ib_mr_window_keys",
	failedProofs:          "ib_key_proof_failed",
	deviceEvents:          "ib_device_events",
	deviceFaults:          "ib_device_faults",
}

// reportDelay is the most by which the handler's counters lag.
const reportDelay = 100 * time.Millisecond

// counters keeps the handler's lock off the data path. An idle transport has
// no timer running.
type counters struct {
	handler transport.Handler
	values  [counterCount]atomic.Uint64
	due     atomic.Bool

	mu      sync.Mutex // guards stopped, and calls of the handler
	stopped bool
}

func (c *counters) add(which counter, delta int) {
	if delta == 0 {
		return
	}
	c.values[which].Add(uint64(delta))
	if c.due.Load() {
		return
	}
	wasDue := c.due.Swap(true)
	if !wasDue {
		time.AfterFunc(reportDelay, func() { c.report(false) })
	}
}

func (c *counters) stop() { c.report(true) }

func (c *counters) report(last bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.stopped {
		return
	}
	c.stopped = last
	c.due.Store(last)
	for i := range c.values {
		delta := c.values[i].Swap(0)
		if delta > 0 {
			c.handler.Count(counterNames[i], delta)
		}
	}
}
