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

// Reads on a copy find all that is queued, and take turns with other receives.
static void burst_on_a_copy(void)
{
	enum { BURST = 60 };
	int a = bound(here), b = bound(there), marker = bound(there), next = 0, number;
	must(dup2(b, 40));
	must(fcntl(b, F_SETFL, O_NONBLOCK));
	for (number = 0; number < BURST; number++)
		must(send_to(a, name_of(b), &number, sizeof number, 0));
	say(a, marker, "sent");
	hear("marker", marker, 0);
	for (int queued = 0; queued < BURST * (int)sizeof number && !ioctl(40, FIONREAD, &queued);) // Linux refuses to say
		usleep(1000);
	while (next < BURST / 2 && read(40, &number, sizeof number) > 0 && number == next)
		next++;
	show("read without a pause", next);
	must(fcntl(b, F_SETFL, 0));
	while (next < BURST && (next % 3 ? read(40, &number, sizeof number) : recv(b, &number, sizeof number, 0)) > 0 && number == next)
		next++;
	show("by turns", next);
	hear("then", b, MSG_DONTWAIT);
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

static void fetching(void)
{
	int a = bound(here), b = bound(there), parent = getpid();
	char text[64];
	say(a, b, "queued before");
	await_input(b);
	prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY); // fails where nothing restricts tracing
	if (!fork()) {
		close(b);
		int copy = must(syscall(SYS_pidfd_getfd, must(syscall(SYS_pidfd_open, parent, 0)), b, 0));
		show_text("read", text, read(copy, text, sizeof text));
		say(a, copy, "sent after");
		show_text("read and wait", text, read(copy, text, sizeof text));
		show("no process", syscall(SYS_pidfd_getfd, copy, b, 0));
		exit(0);
	}
	reap();
	hear("left", b, MSG_DONTWAIT);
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

static pthread_t first_thread;

static void *outlive_the_first(void *unused)
{
	pthread_join(first_thread, NULL);
	usleep(20000); // the kernel lets go of its descriptors a little later
	int a = bound(here), b = bound(there);
	show("timeout", setsockopt(b, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){0, 10000}, sizeof(struct timeval)));
	hear("blocking", b, 0);
	say(a, b, "still served");
	await_input(b);
	hear("datagram", b, 0);
	must(fcntl(b, F_SETFL, O_NONBLOCK));
	hear("non-blocking", b, 0);
	exit(0);
}

static void first_thread_ends(void)
{
	pthread_t other;
	first_thread = pthread_self();
	pthread_create(&other, NULL, outlive_the_first, NULL);
	pthread_exit(NULL);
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
