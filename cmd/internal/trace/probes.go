//go:build linux && !gords_portable

package trace

import "golang.org/x/sys/unix"

// probe is a program and the place where it runs: a raw tracepoint, which needs
// no tracefs, or else the entry of a function.
type probe struct {
	tracepoint, function string
	source               source
	// body fills in the record and filters on everything but the namespace.
	body func(a *assembler, ports []uint16)
}

// group holds the probes that need the same kernel module.
type group struct {
	module string // empty for the kernel itself
	shows  string
	probes []probe
}

var tcpGroup = group{shows: "TCP links", probes: []probe{
	{tracepoint: "inet_sock_set_state", source: tcpStateChange, body: func(a *assembler, ports []uint16) {
		copySocket(a, ports)
		a.copyArgument("State", 1)
		a.copyArgument("Next", 2)
	}},
	{tracepoint: "tcp_send_reset", source: tcpResetSent, body: copySocket},
	{tracepoint: "tcp_receive_reset", source: tcpResetReceived, body: copySocket},
	{tracepoint: "tcp_retransmit_skb", source: tcpRetransmitted, body: func(a *assembler, ports []uint16) {
		copySocket(a, ports)
		a.subject(1)
		a.copy("Bytes", "sk_buff.len")
	}},
}}

var rdmaGroup = group{module: "rdma_cm", shows: "RDMA links", probes: []probe{
	{tracepoint: "cm_event_handler", source: cmEvent, body: func(a *assembler, ports []uint16) {
		copyCMID(a, ports)
		a.subject(1)
		a.copy("Next", "rdma_cm_event.event")
		a.copy("Status", "rdma_cm_event.status")
	}},
	{tracepoint: "cm_disconnect", source: cmDisconnect, body: copyCMID},
}}

// The kernel's RDS has no tracepoints. Every drop ends in rds_conn_shutdown,
// but on a work queue, where its cause is gone. The cause is the caller of
// rds_conn_path_drop, or of the two functions that it may be inlined into.
var rdsGroup = group{module: "rds", shows: "drops of the kernel's RDS connections", probes: []probe{
	{function: "rds_conn_path_drop", source: pathDropped, body: copyDrop},
	{function: "__rds_conn_path_error", source: pathDropped, body: copyDrop},
	{function: "rds_conn_drop", source: pathDropped, body: func(a *assembler, ports []uint16) {
		a.follow("rds_connection.c_path")
		copyDrop(a, ports)
	}},
	{function: "rds_conn_shutdown", source: pathShutDown, body: copyPath},
}}

func copySocket(a *assembler, ports []uint16) {
	const common = "sock.__sk_common."
	a.copy("LocalPort", "inet_sock.inet_sport") // skc_num is cleared before the last change of state
	a.copy("RemotePort", common+"skc_dport")
	a.requirePort(ports)
	a.copy("Protocol", "sock.sk_protocol")
	a.require("Protocol", unix.IPPROTO_TCP)
	a.copy("Family", common+"skc_family")
	a.copy("State", common+"skc_state")
	a.copy("Local4", "inet_sock.inet_saddr")
	a.copy("Remote4", common+"skc_daddr")
	if a.has(common + "skc_v6_daddr") {
		a.copy("Local6", common+"skc_v6_rcv_saddr")
		a.copy("Remote6", common+"skc_v6_daddr")
	}
	a.copy("Netns", common+"skc_net.net.ns.inum")
	a.copy("Status", "sock.sk_err")
	a.copy("Kernel", "sock.sk_kern_sock")
}

func copyCMID(a *assembler, ports []uint16) {
	const (
		local  = "rdma_id_private.id.route.addr.src_addr"
		remote = "rdma_id_private.id.route.addr.dst_addr"
		// Offsets in sockaddr_in and sockaddr_in6.
		port, ipv4, ipv6 = 2, 4, 8
	)
	a.copyFrom("LocalPort", local, port)
	a.copyFrom("RemotePort", remote, port)
	a.requirePort(ports)
	a.copy("Family", remote)
	a.copyFrom("Local4", local, ipv4)
	a.copyFrom("Remote4", remote, ipv4)
	a.copyFrom("Local6", local, ipv6)
	a.copyFrom("Remote6", remote, ipv6)
	a.copy("Netns", "rdma_id_private.id.route.addr.dev_addr.net.ns.inum")
	a.copy("Kernel", "rdma_id_private.res.kern_name")
}

func copyPath(a *assembler, _ []uint16) {
	const connection = "rds_conn_path.cp_conn."
	a.store("Path", subjectReg)
	a.copy("State", "rds_conn_path.cp_state")
	a.copy("Local6", connection+"c_laddr")
	a.copy("Remote6", connection+"c_faddr")
	a.copy("Netns", connection+"c_net.net.ns.inum")
	a.copy("Transport", connection+"c_trans.t_name")
}

func copyDrop(a *assembler, ports []uint16) {
	copyPath(a, ports)
	a.copyCallers()
}
