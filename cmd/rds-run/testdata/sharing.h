// Cases on one socket behind several descriptors, threads and processes.

static void duplicates(void)
{
	int a = bound(here), b = bound(there), other = open_rds();
	address name = name_of(b);
	char text[64];
	say(a, b, "one");
	say(a, b, "two");
	say(a, b, "three");
	say(a, b, "four");
	await_input(b);
	int copy = dup(b);
	must(dup2(b, 40));
	show("same name", same(name_of(copy), name));
	show_text("read a copy", text, read(copy, text, sizeof text));
	hear("receive on another", 40, 0);
	show_text("read the first", text, read(b, text, sizeof text));
	close(b);
	close(copy);
	show_text("read the last copy", text, read(40, text, sizeof text));
	show("drained", ready(40, POLLIN, 0) && recv(40, text, 1, MSG_DONTWAIT) >= 0);
	say(a, 40, "five");
	show_text("read and wait", text, read(40, text, sizeof text));
	must(setsockopt(40, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){0, 10000}, sizeof(struct timeval)));
	show("read timeout on a copy", read(40, text, sizeof text));
	show("write to a copy", write(40, "x", 1));
	show("still bound", bind_to(other, name));
	must(dup2(open("/dev/zero", O_RDONLY), a));
	show("a file in a socket's place", read(a, text, 3));
	close(40);
	show("free after the last close", bind_to(other, name));
	show("closed", recv(40, text, 1, 0));
}

static void inherited(void)
{
	char text[64];
	show_text("read after exec", text, read(0, text, sizeof text));
	show("send after exec", send(0, "reply", 5, 0));
}

static void fork_and_exec(void)
{
	int a = bound(here), b = bound(there);
	if (!fork()) {
		say(a, b, "from the child");
		exit(0);
	}
	reap();
	hear("parent", b, 0);
	must(connect_to(b, name_of(a)));
	say(a, b, "request");
	if (!fork()) {
		dup2(b, 0);
		execl(program, program, "inherited", here, there, nowhere, here6, NULL);
	}
	reap();
	hear("answer", a, 0);
}

static void passing(void)
{
	int channel[2];
	char text[64];
	message m;
	must(socketpair(AF_UNIX, SOCK_DGRAM, 0, channel));
	if (!fork()) {
		int fd = bound(there);
		say(fd, fd, "queued before");
		prepare(&m, (address){}, "x");
		m.header.msg_namelen = 0;
		attach(&m, SCM_RIGHTS, &fd, sizeof fd);
		CMSG_FIRSTHDR(&m.header)->cmsg_level = SOL_SOCKET;
		exit(sendmsg(channel[0], &m.header, 0) != 1);
	}
	reap();
	must(receive(channel[1], &m, 0));
	int fd = *(int *)find(&m, SOL_SOCKET, SCM_RIGHTS);
	show_text("read", text, read(fd, text, sizeof text));
	say(fd, fd, "sent after");
	hear("receive", fd, 0);
}

enum { READERS = 4, NUMBERS = 400 };

static void *add_up(void *fd)
{
	long sum = 0, number;
	while (recv((intptr_t)fd, &number, sizeof number, 0) > 0)
		sum += number;
	return (void *)sum;
}

static void threads(void)
{
	intptr_t a = bound(here), b = bound(there), total = 0;
	address to = name_of(b);
	pthread_t readers[READERS];
	for (int i = 0; i < READERS; i++)
		pthread_create(&readers[i], NULL, add_up, (void *)b);
	for (long i = 1; i <= NUMBERS + READERS; i++)
		must(send_to(a, to, &i, i <= NUMBERS ? sizeof i : 0, 0));
	for (int i = 0; i < READERS; i++) {
		void *sum;
		pthread_join(readers[i], &sum);
		total += (intptr_t)sum;
	}
	show("sum", total);
}

static void many_sockets(void)
{
	int sender = bound(here), last;
	char text[64];
	for (int i = 0; i < 300; i++)
		last = open_rds();
	must(bind_to(last, at(there, 0)));
	say(sender, last, "reached");
	show_text("the last", text, read(last, text, sizeof text));
}

static void other_sockets(void)
{
	int udp = must(socket(AF_INET, SOCK_DGRAM, 0)), listener = must(socket(AF_INET, SOCK_STREAM, 0));
	int client = must(socket(AF_INET, SOCK_STREAM, 0));
	must(bind_to(udp, at(here, 0)));
	say(udp, udp, "datagram");
	hear("UDP", udp, 0);
	must(bind_to(listener, at(here, 0)));
	must(listen(listener, 1));
	must(connect_to(client, name_of(listener)));
	must(send(client, "stream", 6, MSG_NOSIGNAL));
	hear("TCP", must(accept(listener, NULL, NULL)), 0);
	show("its domain", get(client, SOL_SOCKET, SO_DOMAIN));
	show("no socket", send(1, "", 0, 0));
}
