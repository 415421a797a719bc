// Package stats is what a node tells its operator: counters, and a log that
// no peer can flood.
package stats

import (
	"maps"
	"sync"
	"sync/atomic"
)

// Counter is one of a node's counters.
type Counter uint8

var names []string

func counter(name string) Counter {
	names = append(names, name)
	return Counter(len(names) - 1)
}

// These have Linux's names and meanings.
var (
	ConnReset          = counter("conn_reset")
	RecvDropOldSeq     = counter("recv_drop_old_seq")
	RecvDropNoSock     = counter("recv_drop_no_sock")
	RecvDropDeadSock   = counter("recv_drop_dead_sock")
	RecvDelivered      = counter("recv_delivered")
	RecvQueued         = counter("recv_queued")
	RecvAckRequired    = counter("recv_ack_required")
	RecvRDMABytes      = counter("recv_rdma_bytes")
	RecvPing           = counter("recv_ping")
	SendQueueFull      = counter("send_queue_full")
	SendAckRequired    = counter("send_ack_required")
	SendQueued         = counter("send_queued")
	SendRDMA           = counter("send_rdma")
	SendRDMABytes      = counter("send_rdma_bytes")
	SendPong           = counter("send_pong")
	CopyToUser         = counter("copy_to_user")
	CopyFromUser       = counter("copy_from_user")
	CongUpdateQueued   = counter("cong_update_queued")
	CongUpdateReceived = counter("cong_update_received")
	CongSendError      = counter("cong_send_error")
	CongSendBlocked    = counter("cong_send_blocked")
	RecvBytesAdded     = counter("recv_bytes_added_to_sock")
	RecvBytesFreed     = counter("recv_bytes_freed_fromsock")
	TCPSndbufFull      = counter("tcp_sndbuf_full")
)

// These are our own.
var (
	ConnUp                 = counter("conn_up")
	ConnPeerRestarted      = counter("conn_peer_restarted")
	ConnTimedOut           = counter("conn_timed_out")
	ConnDialFailed         = counter("conn_dial_failed")
	ConnDropStranger       = counter("conn_drop_stranger")
	ConnDropProtocol       = counter("conn_drop_protocol")
	ConnDropVersion        = counter("conn_drop_version")
	ConnDropNotAllowed     = counter("conn_drop_not_allowed")
	ConnDropUntrusted      = counter("conn_drop_untrusted")
	ConnRefusedByPeer      = counter("conn_refused_by_peer")
	ConnDropPeerLimit      = counter("conn_drop_peer_limit")
	ConnDropHandshakeLimit = counter("conn_drop_handshake_limit")
	ConnDropServiceLimit   = counter("conn_drop_service_limit")
	ConnDropSlowFrame      = counter("conn_drop_slow_frame")
	ConnRouteDown          = counter("conn_route_down")
	ConnRouteProbes        = counter("conn_route_probes")
	ConnForgotten          = counter("conn_forgotten")
	SendRetransmitted      = counter("send_retransmitted")
	SendDeferred           = counter("send_deferred")
	SendDropPong           = counter("send_drop_pong")
	SendRejected           = counter("send_rejected")
	SendFailRefused        = counter("send_fail_refused")
	SendFailRestarted      = counter("send_fail_peer_restarted")
	SendFailCanceled       = counter("send_fail_canceled")
	SendFailUndelivered    = counter("send_fail_undelivered")
	SendFailRemoteError    = counter("send_fail_remote_error")
	SendFailDropped        = counter("send_fail_dropped")
	SendFailUnsupported    = counter("send_fail_unsupported")
	RecvDeferred           = counter("recv_deferred")
	RecvLinkPaused         = counter("recv_link_paused")
	RecvLinkStarved        = counter("recv_link_starved")
	RecvDropUnread         = counter("recv_drop_unread")
	RecvRDMARefused        = counter("recv_rdma_refused")
	RecvUnknownControl     = counter("recv_unknown_control")
	MRFreeUnknown          = counter("mr_free_unknown")
	LogSuppressed          = counter("log_suppressed")
	ConnDropSharedAddress  = counter("conn_drop_shared_address")
	ConnDropOtherNode      = counter("conn_drop_other_node")
	SendFailExpired        = counter("send_fail_expired")
	SendFailUnreachable    = counter("send_fail_unreachable")
	SendGrantRequested     = counter("send_grant_requested")
	SendFragment           = counter("send_fragment")
	SendRDMAReplayed       = counter("send_rdma_replayed")
	SendAtomic             = counter("send_atomic")
	RecvGranted            = counter("recv_granted")
	RecvAtomic             = counter("recv_atomic")
	PeerDown               = counter("peer_down")
	PeerEventsDropped      = counter("peer_news_dropped")
	ShardStarted           = counter("shard_started")
)

// Counters is safe for concurrent use. What is counted for every datagram is
// summed by its owner first, so that sockets share no cache line.
type Counters struct {
	known [128]atomic.Uint64
	// Refused says which ports are behind RecvDropNoSock and SendFailRefused.
	Refused RefusedPorts

	mu    sync.Mutex
	named map[string]uint64 // those of transports
}

func (c *Counters) Inc(which Counter) { c.known[which].Add(1) }

func (c *Counters) Add(which Counter, delta int) { c.known[which].Add(uint64(delta)) }

// Count adds to a counter that only a transport knows.
func (c *Counters) Count(name string, delta uint64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.named == nil {
		c.named = map[string]uint64{}
	}
	c.named[name] += delta
}

// Snapshot returns all counters by name.
func (c *Counters) Snapshot() map[string]uint64 {
	all := make(map[string]uint64, len(names))
	for which, name := range names {
		all[name] = c.known[which].Load()
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	maps.Copy(all, c.named)
	return all
}
