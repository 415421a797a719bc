package engine

import (
	"maps"
	"time"

	"go.uber.org/zap"
)

type counter uint8

const (
	// These have Linux's names and meanings.
	connReset counter = iota
	recvDropOldSeq
	recvDropNoSock
	recvDropDeadSock
	recvDelivered
	recvQueued
	recvAckRequired
	recvRDMABytes
	recvPing
	sendQueueFull
	sendAckRequired
	sendQueued
	sendRDMA
	sendRDMABytes
	sendPong
	copyToUser
	copyFromUser
	congUpdateQueued
	congUpdateReceived
	congSendError
	congSendBlocked
	recvBytesAdded
	recvBytesFreed
	tcpSndbufFull

	connUp
	connPeerRestarted
	connTimedOut
	connDialFailed
	connDropStranger
	connDropProtocol
	connDropVersion
	connDropNotAllowed
	connDropUntrusted
	connRefusedByPeer
	connDropPeerLimit
	connDropHandshakeLimit
	connDropServiceLimit
	connDropSlowFrame
	connForgotten
	sendRetransmitted
	sendDeferred
	sendDropPong
	sendRejected
	sendFailRefused
	sendFailRestarted
	sendFailCanceled
	sendFailUndelivered
	sendFailRemoteError
	sendFailDropped
	sendFailUnsupported
	recvDeferred
	recvLinkPaused
	recvLinkStarved
	recvDropUnread
	recvRDMARefused
	recvUnknownControl
	mrFreeUnknown
	logSuppressed
	counterKinds
)

var counterNames = [counterKinds]string{
	connReset: "conn_reset", recvDropOldSeq: "recv_drop_old_seq", recvDropNoSock: "recv_drop_no_sock",
	recvDropDeadSock: "recv_drop_dead_sock", recvDelivered: "recv_delivered", recvQueued: "recv_queued",
	recvAckRequired: "recv_ack_required", recvRDMABytes: "recv_rdma_bytes", recvPing: "recv_ping",
	sendQueueFull: "send_queue_full", sendAckRequired: "send_ack_required", sendQueued: "send_queued",
	sendRDMA: "send_rdma", sendRDMABytes: "send_rdma_bytes", sendPong: "send_pong",
	copyToUser: "copy_to_user", copyFromUser: "copy_from_user",
	congUpdateQueued: "cong_update_queued", congUpdateReceived: "cong_update_received",
	congSendError: "cong_send_error", congSendBlocked: "cong_send_blocked",
	recvBytesAdded: "recv_bytes_added_to_sock", recvBytesFreed: "recv_bytes_freed_fromsock",
	tcpSndbufFull: "tcp_sndbuf_full",

	connUp: "conn_up", connPeerRestarted: "conn_peer_restarted", connTimedOut: "conn_timed_out",
	connDialFailed: "conn_dial_failed", connDropStranger: "conn_drop_stranger", connDropProtocol: "conn_drop_protocol",
	connDropVersion: "conn_drop_version", connDropNotAllowed: "conn_drop_not_allowed",
	connDropUntrusted: "conn_drop_untrusted", connRefusedByPeer: "conn_refused_by_peer",
	connDropPeerLimit: "conn_drop_peer_limit", connDropHandshakeLimit: "conn_drop_handshake_limit",
	connDropServiceLimit: "conn_drop_service_limit", connDropSlowFrame: "conn_drop_slow_frame", recvLinkStarved: "recv_link_starved",
	connForgotten:     "conn_forgotten",
	sendRetransmitted: "send_retransmitted", sendDeferred: "send_deferred", sendDropPong: "send_drop_pong",
	sendRejected:    "send_rejected",
	sendFailRefused: "send_fail_refused", sendFailRestarted: "send_fail_peer_restarted",
	sendFailCanceled: "send_fail_canceled", sendFailUndelivered: "send_fail_undelivered",
	sendFailRemoteError: "send_fail_remote_error", sendFailDropped: "send_fail_dropped",
	sendFailUnsupported: "send_fail_unsupported",
	recvDeferred:        "recv_deferred", recvLinkPaused: "recv_link_paused", recvDropUnread: "recv_drop_unread",
	recvRDMARefused: "recv_rdma_refused", recvUnknownControl: "recv_unknown_control",
	mrFreeUnknown: "mr_free_unknown", logSuppressed: "log_suppressed",
}

type counters [counterKinds]uint64

func (c *counters) add(which counter, delta int) { c[which] += uint64(delta) }

func (n *Node) count(which counter) { n.counters[which]++ }

func (n *Node) counterSnapshot() map[string]uint64 {
	all := make(map[string]uint64, counterKinds)
	for which, name := range counterNames {
		all[name] = n.counters[which]
	}
	for kind := range n.networks {
		w := &n.networks[kind]
		w.countMu.Lock()
		maps.Copy(all, w.counts)
		w.countMu.Unlock()
	}
	return all
}

// linesPerSecond keeps a flood of bad links from flooding the log too.
const linesPerSecond = 20

type logger struct {
	*zap.Logger
	second time.Duration
	lines  int
}

func (n *Node) logEvent(message string, fields ...zap.Field) {
	line := n.log.Check(zap.InfoLevel, message)
	if line == nil {
		return
	}
	if second := n.now() / time.Second; second != n.log.second {
		n.log.second, n.log.lines = second, 0
	}
	if n.log.lines++; n.log.lines > linesPerSecond {
		n.count(logSuppressed)
		return
	}
	line.Write(fields...)
}
