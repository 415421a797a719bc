// Cases on addresses, datagrams and options.

static void opening(void)
{
	show("datagram type", socket(AF_RDS, SOCK_DGRAM, 0));
	show("no type", socket(AF_RDS, 15, 0));
	show("a protocol", socket(AF_RDS, SOCK_SEQPACKET, 1));
	show("unknown flag", socket(AF_RDS, SOCK_SEQPACKET | 0x100, 0));
	int pair[2], plain = open_rds(), flagged = must(socket(AF_RDS, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
	show("is the lowest free descriptor", plain == 3);
	show("fits select", plain < FD_SETSIZE);
	show("plain status", fcntl(plain, F_GETFL));
	show("plain flags", fcntl(plain, F_GETFD));
	show("flagged status", fcntl(flagged, F_GETFL));
	show("flagged flags", fcntl(flagged, F_GETFD));
	show("domain", get(plain, SOL_SOCKET, SO_DOMAIN));
	show("type", get(plain, SOL_SOCKET, SO_TYPE));
	show("protocol", get(plain, SOL_SOCKET, SO_PROTOCOL));
	show("error", get(plain, SOL_SOCKET, SO_ERROR));
	show("socketpair", socketpair(AF_RDS, SOCK_SEQPACKET, 0, pair));
	show("listen", listen(plain, 1));
	show("accept", accept(plain, NULL, NULL));
	show("accept4", accept4(plain, NULL, NULL, 0));
	show("shutdown", shutdown(plain, SHUT_RDWR));
	show("FIONREAD", ioctl(plain, FIONREAD, pair));
	show("SIOCOUTQ", ioctl(plain, SIOCOUTQ, pair));
	show("writable unbound", ready(plain, POLLOUT, 0));
	hear("receive unbound", flagged, 0);
	show("send unbound", send_to(plain, at(here, 9), "", 0, 0));
}

static void binding(void)
{
	int fd = open_rds(), other = open_rds();
	address a = at(here, 4100), got;
	socklen_t size = sizeof got;
	show("unbound name", getsockname(fd, &got.any, &size));
	printf("unbound family and size: %d %u\n", got.any.sa_family, size);
	show("wildcard", bind_to(fd, at("0.0.0.0", 4100)));
	show("broadcast", bind_to(fd, at("255.255.255.255", 4100)));
	show("multicast", bind_to(fd, at("224.0.0.1", 4100)));
	show("IPv6 wildcard", bind_to(fd, at("::", 4100)));
	show("IPv6 multicast", bind_to(fd, at("ff02::1", 4100)));
	show("link-local without scope", bind_to(fd, at("fe80::1", 4100)));
	show("not this host's", bind_to(fd, at("203.0.113.9", 4100)));
	show("port 1", bind_to(fd, at(here, 1)));
	show("short", bind(fd, &a.any, 15));
	show("long", bind(fd, &a.any, 129));
	show("bad pointer", bind(fd, BAD, 16));
	show("other family", bind(fd, &(struct sockaddr){AF_UNIX}, 16));
	show("bind", bind_to(fd, a));
	show("name", same(name_of(fd), a));
	show("again", bind_to(fd, at(here, 4101)));
	show("reuse", set(other, SOL_SOCKET, SO_REUSEADDR, 1));
	show("taken", bind_to(other, a));
	size = 4;
	show("short name", getsockname(fd, &got.any, &size));
	show("its size", size);
	size = -1;
	show("negative size", getsockname(fd, &got.any, &size));
	size = sizeof got;
	show("name to a bad pointer", getsockname(fd, BAD, &size));
	show("size at a bad pointer", getsockname(fd, &got.any, BAD));
	for (int i = 0; i < 20; i++) {
		close(fd);
		must(bind_to(fd = open_rds(), a));
	}
	show("free port", ntohs(name_of(bound(here)).v4.sin_port) > 1);
}

static void connecting(void)
{
	int a = bound(here), b = bound(there), c = bound(there), early = open_rds();
	address peer = name_of(b), got = {};
	socklen_t size = sizeof got;
	show("no peer", getpeername(a, &got.any, &size));
	show("no destination", send(a, "x", 1, 0));
	show("wildcard", connect_to(a, at("0.0.0.0", 9)));
	show("multicast", connect_to(a, at("224.0.0.1", 9)));
	show("IPv6 multicast", connect_to(a, at("ff02::1", 9)));
	show("link-local without scope", connect_to(a, at("fe80::1", 9)));
	show("short", connect(a, &peer.any, 15));
	show("undo", connect(a, &(struct sockaddr){AF_UNSPEC}, 16));
	show("connect", connect_to(a, peer));
	show("peer", getpeername(a, &got.any, &size) == 0 && same(got, peer));
	show("send", send(a, "default", 7, 0));
	hear("at the peer", b, 0);
	say(c, a, "stranger");
	hear("from another", a, 0);
	show("before bind", connect_to(early, peer));
	show("family before bind", name_of(early).any.sa_family);
}

static void datagrams(void)
{
	int a = bound(here), b = bound(there);
	address to = name_of(b), from = {};
	socklen_t size = sizeof from;
	char text[64];
	message m;
	hear("nothing yet", b, MSG_DONTWAIT);
	say(a, b, "hello");
	show_text("recvfrom", text, recvfrom(b, text, sizeof text, 0, &from.any, &size));
	show("source", size == sizeof from.v4 && same(from, name_of(a)));
	say(a, b, "");
	show_message("empty", &m, receive(b, &m, 0));

	say(a, b, "0123456789");
	show("measure", recv(b, NULL, 0, MSG_PEEK | MSG_TRUNC));
	hear("peek", b, MSG_PEEK);
	hear("out of band", b, MSG_OOB);
	hear("error queue", b, MSG_ERRQUEUE);
	prepare_to_receive(&m);
	m.vector.iov_len = m.header.msg_namelen = 4;
	show_message("cut", &m, recvmsg(b, &m.header, 0));
	hear("the rest", b, MSG_DONTWAIT);

	struct iovec parts[] = {{"ab", 2}, {NULL, 0}, {"cde", 3}}, places[] = {{text + 4, 1}, {NULL, 0}, {text, 4}};
	show("gather", sendmsg(a, &(struct msghdr){&to, size_of(to), parts, 3}, 0));
	show_text("scatter", text, recvmsg(b, &(struct msghdr){.msg_iov = places, .msg_iovlen = 3}, 0));
	say(a, a, "self");
	hear("to itself", a, 0);
	show("to an unbound port", send_to(a, at(there, 4999), "x", 1, 0));
	show("ping", send_to(a, at(there, 0), "", 0, 0));
	show("pong", receive(a, &m, 0) == 0 && same(m.name, at(there, 0)));

	static char large[200000], copy[sizeof large];
	for (size_t i = 0; i < sizeof large; i++)
		large[i] = i % 251;
	must(set(a, SOL_SOCKET, SO_SNDBUF, sizeof large));
	show("large", send_to(a, to, large, sizeof large, 0));
	show("whole", recv(b, copy, sizeof copy, 0) == sizeof large && !memcmp(large, copy, sizeof large));
}

static void bad_arguments(void)
{
	int a = bound(here), b = bound(there);
	address to = name_of(b);
	char *large = pages(257, PROT_READ), *edge = pages(2, PROT_READ | PROT_WRITE) + PAGE;
	must(mprotect(edge, PAGE, PROT_NONE));
	message m;
	show("MSG_NOSIGNAL", send_to(a, to, "x", 1, MSG_NOSIGNAL));
	show("MSG_MORE", send_to(a, to, "x", 1, MSG_MORE));
	show("to the wildcard", send_to(a, at("0.0.0.0", 9), "x", 1, 0));
	show("to a group", send_to(a, at("224.0.0.1", 9), "x", 1, 0));
	show("to IPv6", send_to(a, at(here6, 9), "x", 1, 0));
	show("short name", sendto(a, "x", 1, 0, &to.any, 8));
	show("long name", sendto(a, "x", 1, 0, &to.any, 200));
	show("bad name", sendto(a, "x", 1, 0, BAD, 16));
	show("over 1 MiB", send_to(a, to, large, (1 << 20) + 1, 0));
	show("over the buffer", send_to(a, to, large, get(a, SOL_SOCKET, SO_SNDBUF) / 2 + 1, 0));
	show("bad payload", send_to(a, to, BAD, 1, 0));
	show("payload that ends badly", send_to(a, to, edge - 4, 8, 0));
	show("bad header", sendmsg(a, BAD, 0));
#define SPOILED(field, value) (prepare(&m, to, "x"), m.field = value, sendmsg(a, &m.header, 0))
	show("bad vector", SPOILED(header.msg_iov, BAD));
	show("too many segments", SPOILED(header.msg_iovlen, 1025));
	show("negative segment", SPOILED(vector.iov_len, -1));
	show("negative name", SPOILED(header.msg_namelen, -1));
	show("huge control", SPOILED(header.msg_controllen, 1 << 30));
	show("control of zeros", SPOILED(header.msg_controllen, 16));
	prepare(&m, to, "x");
	attach(&m, 99, "", 0);
	show("unknown control", sendmsg(a, &m.header, 0));
	m.header.msg_control = BAD;
	show("bad control", sendmsg(a, &m.header, 0));

	say(a, b, "kept");
	show("into a bad buffer", recv(b, BAD, 4, 0));
	show("into a read-only one", recv(b, large, 4, 0));
	show("with a bad header", recvmsg(b, BAD, 0));
	show_text("into one that ends badly, later", edge - 4, recv(b, edge - 4, 100, 0));
	say(a, b, "lost");
	show("with a bad name", recvfrom(b, m.data, 4, 0, BAD, &(socklen_t){16}));
	hear("after that", b, MSG_DONTWAIT);
}

static void batches(void)
{
	int a = bound(here), b = bound(there);
	message m[4];
	struct mmsghdr batch[4];
	for (int i = 0; i < 4; i++) {
		prepare(&m[i], name_of(b), "batch" + i);
		batch[i].msg_hdr = m[i].header;
	}
	show("send none", sendmmsg(a, batch, 0, 0));
	show("send one", sendmmsg(a, batch, 1, 0));
	show("its length", batch[0].msg_len);
	show("send two", sendmmsg(a, batch, 2, 0));
	say(a, b, "second");
	say(a, b, "3rd");
	for (int i = 0; i < 4; i++) {
		prepare_to_receive(&m[i]);
		batch[i].msg_hdr = m[i].header;
	}
	show("receive two", recvmmsg(b, batch, 2, 0, NULL));
	show_text("first", m[0].data, batch[0].msg_len);
	show_text("second", m[1].data, batch[1].msg_len);
	show("wait for one", recvmmsg(b, batch, 4, MSG_WAITFORONE, NULL));
	show("none left", recvmmsg(b, batch, 4, MSG_DONTWAIT, NULL));
	show("bad timeout", recvmmsg(b, batch, 4, 0, &(struct timespec){0, -1}));
	say(a, b, "late");
	show("timeout that has passed", recvmmsg(b, batch, 4, 0, &(struct timespec){0, 1}));
}

static void read_and_write(void)
{
	int a = bound(here), b = bound(there);
	char text[64];
	show("write unconnected", write(a, "x", 1));
	say(a, b, "one");
	say(a, b, "two");
	say(a, b, "three");
	show("read nothing", read(b, text, 0));
	show_text("read", text, read(b, text, sizeof text));
	show_text("read short", text, read(b, text, 2));
	show_text("readv", text, readv(b, (struct iovec[]){{text + 3, 2}, {text, 3}}, 2));
	show("pread", pread(b, text, 1, 0));
	must(ioctl(b, FIONBIO, &(int){1}));
	show("read non-blocking", read(b, text, sizeof text));
	must(connect_to(a, name_of(b)));
	show("write", write(a, "x", 1));
	show("writev", writev(a, &(struct iovec){"x", 1}, 1));
}

static void ipv6(void)
{
	int a = bound(here6), b = bound(here6), mapped = open_rds();
	message m;
	say(a, b, "six");
	show_message("receive", &m, receive(b, &m, 0));
	show("source", same(m.name, name_of(a)));
	show("to IPv4", send_to(a, at(here, 9), "x", 1, 0));
	show("short name", sendto(a, "x", 1, 0, &m.name.any, 24));
	char text[64];
	sprintf(text, "::ffff:%s", here);
	show("bind mapped", bind_to(mapped, at(text, 0)));
	show("its family", name_of(mapped).any.sa_family);
}

static void options(void)
{
	int fd = open_rds(), value;
	uint8_t tos = 5;
	show("set send buffer", set(fd, SOL_SOCKET, SO_SNDBUF, 50000));
	show("send buffer", get(fd, SOL_SOCKET, SO_SNDBUF));
	show("set least send buffer", set(fd, SOL_SOCKET, SO_SNDBUF, 1));
	show("least send buffer", get(fd, SOL_SOCKET, SO_SNDBUF));
	show("set receive buffer", set(fd, SOL_SOCKET, SO_RCVBUF, 60000));
	show("receive buffer", get(fd, SOL_SOCKET, SO_RCVBUF));
	show("short buffer option", setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &value, 1));
	show("bad buffer option", setsockopt(fd, SOL_SOCKET, SO_SNDBUF, BAD, 4));
	show("linger", setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){1, 1}, sizeof(struct linger)));
	show("other level", set(fd, IPPROTO_IP, IP_TOS, 1));
	show("get other level", get(fd, IPPROTO_IP, IP_TOS));
	show("unknown", set(fd, SOL_RDS, 99, 1));
	show("get unknown", get(fd, SOL_RDS, 99));
	show("set RECVERR", set(fd, SOL_RDS, RDS_RECVERR, 7));
	show("RECVERR", get(fd, SOL_RDS, RDS_RECVERR));
	show("short RECVERR", setsockopt(fd, SOL_RDS, RDS_RECVERR, &value, 1));
	show("bad RECVERR", setsockopt(fd, SOL_RDS, RDS_RECVERR, BAD, 4));
	show("negative length", setsockopt(fd, SOL_RDS, RDS_RECVERR, &value, -1));
	show("get short RECVERR", getsockopt(fd, SOL_RDS, RDS_RECVERR, &value, &(socklen_t){1}));
	show("get monitor", get(fd, SOL_RDS, RDS_CONG_MONITOR));
	show("no transport", get(fd, SOL_RDS, SO_RDS_TRANSPORT) == RDS_TRANS_NONE);
	show("type of service too soon", ioctl(fd, SIOCRDSSETTOS, &tos));
	show("unknown transport", set(fd, SOL_RDS, SO_RDS_TRANSPORT, 3));
	show("set transport", set(fd, SOL_RDS, SO_RDS_TRANSPORT, RDS_TRANS_TCP));
	show("transport again", set(fd, SOL_RDS, SO_RDS_TRANSPORT, RDS_TRANS_TCP));
	must(bind_to(fd, at(here, 0)));
	show("transport", get(fd, SOL_RDS, SO_RDS_TRANSPORT));
	fd = bound(here);
	show("bad type of service", ioctl(fd, SIOCRDSSETTOS, BAD));
	show("set type of service", ioctl(fd, SIOCRDSSETTOS, &tos));
	show("type of service", ioctl(fd, SIOCRDSGETTOS, &tos) < 0 ? -1 : tos);
	int used = bound(there);
	say(fd, used, "served");
	hear("with it", used, 0);
	say(used, used, "");
	show("type of service too late", ioctl(used, SIOCRDSSETTOS, &tos));
}

static void timestamps(void)
{
	int a = bound(here), b = bound(there);
	message m;
	struct timeval before;
	gettimeofday(&before, NULL);
	show("on", set(b, SOL_SOCKET, SO_TIMESTAMP, 1));
	show("bad trace", setsockopt(b, SOL_RDS, SO_RDS_MSG_RXPATH_LATENCY, &(struct rds_rx_trace_so){1, {3}}, 4));
	show("trace", setsockopt(b, SOL_RDS, SO_RDS_MSG_RXPATH_LATENCY, &(struct rds_rx_trace_so){2, {2, 0}}, 4));
	say(a, b, "x");
	show_message("both", &m, receive(b, &m, MSG_PEEK));
	struct timeval *stamp = find(&m, SOL_SOCKET, SO_TIMESTAMP);
	struct rds_cmsg_rx_trace *trace = find(&m, SOL_RDS, RDS_CMSG_RXPATH_LATENCY);
	show("recent", !timercmp(stamp, &before, <) && stamp->tv_sec < before.tv_sec + 60);
	printf("points: %d, %d %d\n", trace->rx_traces, trace->rx_trace_pos[0], trace->rx_trace_pos[1]);
	for (size_t room = 8; room < 48; room += 16) {
		prepare_to_receive(&m);
		m.header.msg_controllen = room;
		char what[32];
		sprintf(what, "room for %zu", room);
		show_message(what, &m, recvmsg(b, &m.header, MSG_PEEK));
	}
	show("off at the level of RDS", set(b, SOL_RDS, SO_TIMESTAMP, 0));
	show_message("trace alone", &m, receive(b, &m, 0));
}

static int over_tcp(const char *ip)
{
	int fd = open_rds();
	must(set(fd, SOL_RDS, SO_RDS_TRANSPORT, RDS_TRANS_TCP));
	must(bind_to(fd, at(ip, 0)));
	return fd;
}

static void zero_copy(void)
{
	int a = over_tcp(here), b = over_tcp(there);
	uint32_t cookie = 77;
	message m;
	prepare(&m, name_of(b), "zero");
	attach(&m, RDS_CMSG_ZCOPY_COOKIE, &cookie, sizeof cookie);
	show("without the option", sendmsg(a, &m.header, MSG_ZEROCOPY));
	show("option", set(a, SOL_SOCKET, SO_ZEROCOPY, 1));
	show("reads back", get(a, SOL_SOCKET, SO_ZEROCOPY));
	show("without the flag", sendmsg(a, &m.header, 0));
	show("without a cookie", send_to(a, name_of(b), "x", 1, MSG_ZEROCOPY));
	show("send", sendmsg(a, &m.header, MSG_ZEROCOPY));
	hear("arrives", b, 0);
	long result;
	do
		ready(a, POLLIN, PATIENCE_MS);
	while ((result = receive(a, &m, MSG_DONTWAIT)) < 0);
	show_message("completion", &m, result);
	struct rds_zcopy_cookies *done = find(&m, SOL_RDS, RDS_CMSG_ZCOPY_COMPLETION);
	printf("cookies: %u, %u\n", done->num, done->cookies[0]);
	show("readable after it", stays_ready(a, POLLIN));
}

static void info(void)
{
	static char table[1 << 24]; // other tests' queues show too
	int fd = bound(here), idle = open_rds();
	must(set(fd, SOL_SOCKET, SO_SNDBUF, 30000));
	must(connect_to(fd, at(there, 4200)));
	say(fd, fd, "waiting");
	await_input(fd);
	socklen_t size;
	for (int option = RDS_INFO_FIRST; option <= RDS_INFO_LAST + 1; option++) {
		char what[32];
		sprintf(what, "record of %d", option);
		size = sizeof table;
		show(what, getsockopt(idle, SOL_RDS, option, table, &size));
	}
	size = 0;
	show("ask for the size", getsockopt(idle, SOL_RDS, RDS_INFO_COUNTERS, NULL, &size));
	show("whole records", size > 0 && size % sizeof(struct rds_info_counter) == 0);
	show("bad buffer", getsockopt(idle, SOL_RDS, RDS_INFO_COUNTERS, BAD, &size));
	show("negative size", getsockopt(idle, SOL_RDS, RDS_INFO_COUNTERS, table, &(socklen_t){-1}));
#define EACH(type, row, option) \
	size = sizeof table; \
	must(getsockopt(idle, SOL_RDS, option, table, &size)); \
	for (struct type *row = (void *)table; (char *)row < table + size; row++)
	struct sockaddr_in name = name_of(fd).v4;
	EACH(rds_info_counter, c, RDS_INFO_COUNTERS)
		if (!strcmp((char *)c->name, "send_queued"))
			show("send_queued has counted", c->value > 0);
	EACH(rds_info_socket, s, RDS_INFO_SOCKETS)
		if (s->bound_addr == name.sin_addr.s_addr && s->bound_port == name.sin_port)
			printf("socket: buffer %u, peer's port %u\n", s->sndbuf, ntohs(s->connected_port));
	EACH(rds_info_message, m, RDS_INFO_RECV_MESSAGES)
		if (m->laddr == name.sin_addr.s_addr && m->lport == name.sin_port)
			show("unread datagram", m->len);
}
