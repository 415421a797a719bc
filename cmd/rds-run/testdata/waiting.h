// Cases on readiness, blocking and signals.

static void readiness(void)
{
	int a = bound(here), b = bound(there), inner = epoll_create1(0), outer = epoll_create1(0);
	struct epoll_event event = {EPOLLIN | EPOLLET};
	must(set(b, SOL_RDS, RDS_CONG_MONITOR, 1)); // or Linux may report input when there is none
	must(epoll_ctl(inner, EPOLL_CTL_ADD, b, &event));
	must(epoll_ctl(outer, EPOLL_CTL_ADD, inner, &(struct epoll_event){EPOLLIN}));
	show("idle", stays_ready(b, POLLIN | POLLOUT | POLLRDHUP));
	show("idle epoll", epoll_wait(outer, &event, 1, 0));
	say(a, b, "one");
	say(a, b, "two");
	show("nested epoll", epoll_wait(outer, &event, 1, PATIENCE_MS));
	show("edge", epoll_wait(inner, &event, 1, PATIENCE_MS));
	hear("first", b, 0);
	fd_set input = {};
	FD_SET(b, &input);
	show("select", select(b + 1, &input, NULL, NULL, NULL));
	hear("peek", b, MSG_PEEK);
	show("after a peek", ready(b, POLLIN | POLLOUT, 0));
	hear("second", b, 0);
	show("drained", stays_ready(b, POLLIN | POLLOUT));
	say(a, b, "three");
	show("next edge", epoll_wait(inner, &event, 1, PATIENCE_MS));
}

static void full_buffer(void)
{
	int fd = bound(here), sent = 0;
	address dead = at(nowhere, 4000);
	char data[1000] = {};
	show("cancel unbound", setsockopt(open_rds(), SOL_RDS, RDS_CANCEL_SENT_TO, &dead, size_of(dead)));
	show("cancel without an address", setsockopt(fd, SOL_RDS, RDS_CANCEL_SENT_TO, NULL, 0));
	must(set(fd, SOL_SOCKET, SO_SNDBUF, 10000));
	while (send_to(fd, dead, data, sizeof data, MSG_DONTWAIT) > 0)
		sent++;
	show("full", -1);
	show("took about its size", sent >= 10 && sent <= 12);
	show("writable", ready(fd, POLLOUT, 0));
	interrupt_every(20000, ignore, 0);
	show("interrupted", send_to(fd, dead, data, sizeof data, 0));
	interrupt_every(0, ignore, 0);
	must(setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &(struct timeval){0, 20000}, sizeof(struct timeval)));
	show("timeout", send_to(fd, dead, data, sizeof data, 0));
	show("cancel", setsockopt(fd, SOL_RDS, RDS_CANCEL_SENT_TO, &dead, size_of(dead)));
	show("writable again", ready(fd, POLLOUT, 0));
	say(fd, fd, "alive");
	hear("then", fd, 0);
}

static void congestion(void)
{
	int a = bound(here), b = open_rds(), other = bound(there), sent = 0;
	char data[1000] = {};
	message m;
	must(set(b, SOL_SOCKET, SO_RCVBUF, 4000));
	must(bind_to(b, at(there, 64 * 70 + 5)));
	show("monitor", set(a, SOL_RDS, RDS_CONG_MONITOR, 1));
	for (;; usleep(1000))
		if (send_to(a, name_of(b), data, sizeof data, MSG_DONTWAIT) > 0)
			sent++;
		else if (errno != EAGAIN)
			break;
	show("congested", -1);
	say(a, other, "free");
	hear("another port", other, 0);
	interrupt_every(20000, ignore, 0);
	show("interrupted", send_to(a, name_of(b), data, sizeof data, 0));
	interrupt_every(0, ignore, 0);
	if (!fork())
		exit(send_to(a, name_of(b), "last", 4, 0) != 4);
	while (recv(b, data, sizeof data, 0) == sizeof data)
		sent--;
	show("missing", sent);
	reap();
	show("readable", ready(a, POLLIN, PATIENCE_MS));
	show_message("update", &m, receive(a, &m, 0));
	show("mask", *(uint64_t *)find(&m, SOL_RDS, RDS_CMSG_CONG_UPDATE));
}

// A reader that takes one datagram for each edge gets them all.
static void edges(void)
{
	int a = bound(here), b = bound(there), poller = epoll_create1(0);
	struct epoll_event event = {EPOLLIN | EPOLLET};
	must(set(b, SOL_RDS, RDS_CONG_MONITOR, 1)); // or Linux may report input when there is none
	must(epoll_ctl(poller, EPOLL_CTL_ADD, b, &event));
	say(a, b, "one");
	show("edge", epoll_wait(poller, &event, 1, PATIENCE_MS));
	say(a, b, "two");
	usleep(50000);
	hear("first", b, 0);
	show("edge of the second", epoll_wait(poller, &event, 1, PATIENCE_MS));
	hear("second", b, 0);
}

// Without the monitor, the end of congestion wakes a poll for input. Linux wakes no epoll.
static void poll_for_congestion(void)
{
	int a = bound(here), b = open_rds();
	char data[1000] = {};
	must(set(b, SOL_SOCKET, SO_RCVBUF, 4000));
	must(bind_to(b, at(there, 0)));
	while (send_to(a, name_of(b), data, sizeof data, MSG_DONTWAIT) > 0 || errno == EAGAIN)
		usleep(1000);
	while (ready(a, POLLIN, 50)) {}
	show("congested", send_to(a, name_of(b), data, sizeof data, MSG_DONTWAIT));
	if (!fork()) {
		usleep(20000);
		while (recv(b, data, sizeof data, MSG_DONTWAIT) > 0) {}
		exit(0);
	}
	show("input", ready(a, POLLIN, PATIENCE_MS));
	reap();
	hear("nothing to receive", a, MSG_DONTWAIT);
	show("quiet again", stays_ready(a, POLLIN));
}

static int late_sender, late_receiver, alarms;

static void send_on_third_alarm(int number)
{
	if (++alarms == 3)
		say(late_sender, late_receiver, "restarted");
}

static void blocking(void)
{
	int b = late_receiver = bound(there), status;
	char text[8];
	late_sender = bound(here);
	interrupt_every(20000, ignore, 0);
	hear("interrupted", b, 0);
	show("read interrupted", read(b, text, sizeof text));
	interrupt_every(20000, send_on_third_alarm, SA_RESTART);
	hear("with SA_RESTART", b, 0);
	interrupt_every(0, ignore, 0);

	pid_t child = fork();
	if (!child)
		exit(recv(b, text, sizeof text, 0) != 7);
	usleep(20000);
	kill(child, SIGSTOP);
	show("stops", waitpid(child, &status, WUNTRACED) == child && WIFSTOPPED(status));
	kill(child, SIGCONT);
	say(late_sender, b, "resumed");
	reap();

	if (!(child = fork()))
		exit(recv(b, text, sizeof text, 0));
	usleep(20000);
	kill(child, SIGKILL);
	waitpid(child, NULL, 0);
	say(late_sender, b, "not for the dead");
	hear("after a reader was killed", b, 0);

	struct timeval start, end, timeout = {0, 40000};
	must(setsockopt(b, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof timeout));
	gettimeofday(&start, NULL);
	hear("timeout", b, 0);
	gettimeofday(&end, NULL);
	timersub(&end, &start, &end);
	show("took its time", end.tv_sec > 0 || end.tv_usec >= 30000);
	show("read timeout", read(b, text, sizeof text));
	show("bad timeout", setsockopt(b, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){0, 1000000}, sizeof timeout));
	must(setsockopt(b, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){}, sizeof timeout));
	must(fcntl(b, F_SETFL, O_NONBLOCK));
	hear("non-blocking", b, 0);
}

// Signals must not make reads and writes of a file fail, as they would if those
// were trapped.
static void files_under_signals(void)
{
	int fd = memfd_create("file", 0), failed = 0;
	interrupt_every(500, ignore, 0);
	for (int i = 0; i < 5000; i++)
		failed += write(fd, "x", 1) != 1 || read(fd, &failed, 0) != 0;
	interrupt_every(0, ignore, 0);
	show("failed", failed);
}

// The two ends of a stream of $DATAGRAMS numbered datagrams, each of which gets
// 1,000 signals a second. The signals restart calls and make them fail by turns.

static volatile long signals;
static void count_signal(int number) { signals++; }

static size_t size_of_number(long number)
{
	if (number % 1000 == 0)
		interrupt_every(1000, count_signal, number % 2000 ? SA_RESTART : 0);
	return sizeof number * (1 + number % 100);
}

static void send_under_signals(void)
{
	int fd = bound(here);
	for (long data[100] = {0}, count = atol(getenv("DATAGRAMS")); data[0] <= count; data[0]++)
		must(TEMP_FAILURE_RETRY(send_to(fd, at(there, 4000), data, data[0] < count ? size_of_number(data[0]) : 0, 0)));
	show("signals", signals);
}

static void receive_under_signals(void)
{
	int fd = open_rds();
	long data[100], next = 0;
	must(bind_to(fd, at(there, 4000)));
	puts("bound");
	for (size_t size; (size = must(TEMP_FAILURE_RETRY(recv(fd, data, sizeof data, 0)))); next++)
		if (data[0] != next || size != size_of_number(next))
			exit(show("out of order", data[0]) >= 0);
	show("in order", next);
	show("signals", signals);
}
