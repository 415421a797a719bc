// Cases that are aimed at the preloaded library.
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>

// No call that does not wait may fail with EINTR, whatever its descriptor.
static void calls_under_signals(void)
{
	int rds = bound(here), udp = must(socket(AF_INET, SOCK_DGRAM | SOCK_NONBLOCK, 0)), interrupted = 0;
	int file = must(fcntl(must(memfd_create("file", 0)), F_DUPFD, 900));
	char byte;
	must(bind_to(udp, at(here, 0)));
	must(fcntl(rds, F_SETFL, O_NONBLOCK));
	interrupt_every(500, ignore, 0);
#define TRY(call) interrupted += (call) < 0 && errno == EINTR
	for (int i = 0; i < 2000; i++) {
		TRY(write(file, "x", 1));
		TRY(dup2(file, 901));
		TRY(send_to(udp, name_of(udp), "x", 1, 0));
		TRY(recv(udp, &byte, 1, 0));
		TRY(get(rds, SOL_RDS, RDS_RECVERR));
		TRY(recv(rds, &byte, 1, MSG_PEEK));
	}
	interrupt_every(0, ignore, 0);
	show("interrupted", interrupted);
}

// warm_up gets two sockets to where the library takes their calls.
static void warm_up(int a, int b)
{
	char text[8];
	say(a, b, "warm");
	must(recv(b, text, sizeof text, 0));
}

static void queue_up(int a, int b, const char *text)
{
	say(a, b, text);
	while (!stays_ready(b, POLLIN))
		ready(b, POLLIN, PATIENCE_MS);
}

static void queued_forms(void)
{
	int a = bound(here), b = bound(there), c = bound(there);
	address to = name_of(b), from = {};
	char text[64], *edge = pages(2, PROT_READ | PROT_WRITE) + PAGE, *fixed = pages(1, PROT_READ);
	socklen_t size = 4;
	message m;
	must(mprotect(edge, PAGE, PROT_NONE));
	must(set(b, SOL_RDS, RDS_CONG_MONITOR, 1)); // or Linux may report input when there is none
	warm_up(a, b);
	show("bad payload", send_to(a, to, BAD, 1, 0));
	show("payload that ends badly", send_to(a, to, edge - 4, 8, 0));
	show("MSG_MORE", send_to(a, to, "x", 1, MSG_MORE));
	show("long name", sendto(a, "x", 1, 0, &to.any, 200));
	show("no destination", send(a, "x", 1, 0));
	show("empty, with a bad header", recvmsg(b, BAD, MSG_DONTWAIT));

	queue_up(a, b, "0123456789");
	show("into a bad buffer", recv(b, BAD, 4, 0));
	show("into a read-only one", recv(b, fixed, 4, 0));
	show("read nothing", read(b, text, 0));
	show("cut and measured", recvfrom(b, text, 4, MSG_TRUNC, &from.any, &size));
	show("short name", size == sizeof from.v4 && from.v4.sin_port == name_of(a).v4.sin_port && !from.v4.sin_addr.s_addr);
	show("drained", stays_ready(b, POLLIN));
	hear("nothing", b, MSG_DONTWAIT);

	queue_up(a, b, "0123456789");
	prepare_to_receive(&m);
	m.vector.iov_len = 4;
	show_message("cut", &m, recvmsg(b, &m.header, 0));
	queue_up(a, b, "");
	show_message("empty", &m, receive(b, &m, 0));
	struct iovec parts[] = {{"ab", 2}, {NULL, 0}, {"cde", 3}}, places[] = {{text + 4, 1}, {NULL, 0}, {text, 4}};
	show("gather", sendmsg(a, &(struct msghdr){&to, size_of(to), parts, 3}, 0));
	await_input(b);
	show_text("scatter", text, recvmsg(b, &(struct msghdr){.msg_iov = places, .msg_iovlen = 3}, 0));

	static char large[50000];
	say(a, b, "before");
	must(send_to(a, to, large, sizeof large, 0));
	say(a, b, "after");
	hear("first", b, 0);
	show("large", recv(b, large, sizeof large, 0));
	hear("last", b, 0);

	must(connect_to(a, to));
	must(send(a, "one", 3, 0));
	must(send(a, "two", 3, 0));
	must(connect_to(a, name_of(c)));
	must(send(a, "three", 5, 0));
	must(send(a, "four", 4, 0));
	hear("old peer", b, 0);
	hear("old peer", b, 0);
	hear("new peer", c, 0);
	hear("new peer", c, 0);

	queue_up(a, b, "for the copy");
	int copy = dup(b);
	close(b);
	show_text("read a copy", text, read(copy, text, sizeof text));
	b = bound(there);
	warm_up(a, b);
	queue_up(a, b, "same number");
	hear("another socket", b, 0);
}

// What the library reads ahead counts against the receive buffer.
static void queued_congestion(void)
{
	int a = bound(here), b = open_rds(), other = bound(there), sent = 0;
	char data[1000] = {};
	must(set(b, SOL_SOCKET, SO_RCVBUF, 20000));
	must(bind_to(b, at(there, 0)));
	warm_up(a, b);
	warm_up(a, other);
	address to = name_of(b);
	for (; send_to(a, to, data, sizeof data, MSG_DONTWAIT) > 0 && sent < 100; sent++)
		warm_up(a, other); // which lets the news of congestion come
	show("congested", -1);
	show("at about its size", sent >= 18 && sent <= 30);
	show("again", send_to(a, to, data, sizeof data, MSG_DONTWAIT));
	for (; sent > 0; sent--)
		must(recv(b, data, sizeof data, 0));
	show("cleared", send_to(a, to, "x", 1, 0));
	hear("then", b, 0);
}

// The rest share one sending and one receiving socket among processes. Each datagram has
// a number of its own, and the tally counts what became of it.

enum { STREAMS = 64, LONGEST = 1 << 14, WORDS = 200 };

static struct {
	_Atomic char sent[STREAMS][LONGEST], received[STREAMS][LONGEST];
	_Atomic long all_sent, all_received, damaged, misordered;
} *tally;
static int crowd_sender, crowd_receiver;
static address crowd_address;

static void start_tally(void)
{
	tally = mmap(NULL, sizeof *tally, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	crowd_sender = bound(here);
	crowd_receiver = bound(there);
	crowd_address = name_of(crowd_receiver);
	must(set(crowd_receiver, SOL_RDS, RDS_CONG_MONITOR, 1));
	warm_up(crowd_sender, crowd_receiver);
}

static size_t words_of(long number) { return 1 + number % WORDS; }

static int send_number(int stream, int index, int flags)
{
	long data[WORDS], number = stream * LONGEST + index;
	for (size_t i = 0; i < words_of(number); i++)
		data[i] = number;
	if (TEMP_FAILURE_RETRY(send_to(crowd_sender, crowd_address, data, words_of(number) * sizeof *data, flags)) < 0)
		return 0;
	tally->sent[stream][index] = 1;
	tally->all_sent++;
	return 1;
}

static void count_number(const long *data, long size)
{
	static long next[STREAMS];
	long number = data[0], stream = number / LONGEST;
	if (size != words_of(number) * sizeof *data || data[words_of(number) - 1] != number) {
		tally->damaged++;
		return;
	}
	tally->misordered += number < next[stream];
	next[stream] = number + 1;
	tally->received[stream][number % LONGEST]++;
	tally->all_received++;
}

// receive_number waits in poll or in recv.
static void receive_number(int polls)
{
	long data[WORDS];
	if (polls)
		poll(&(struct pollfd){crowd_receiver, POLLIN}, 1, -1);
	long size = recv(crowd_receiver, data, sizeof data, polls ? MSG_DONTWAIT : 0);
	if (size > 0)
		count_number(data, size);
}

static pid_t start_receiver(int polls)
{
	pid_t child = must(fork());
	while (!child)
		receive_number(polls);
	return child;
}

static pid_t start_sender(int stream, int count, void (*handler)(int))
{
	pid_t child = must(fork());
	if (child)
		return child;
	if (handler)
		interrupt_every(1000, handler, SA_RESTART);
	for (int i = 0; i < count; i++)
		if (!send_number(stream, i, 0))
			_exit(1);
	_exit(0);
}

static void end(pid_t child)
{
	kill(child, SIGKILL);
	waitpid(child, NULL, 0);
}

static void await_all_received(void)
{
	for (int waited = 0; tally->all_received < tally->all_sent && waited < PATIENCE_MS; waited++)
		usleep(1000);
}

static void show_tally(long may_lose)
{
	long lost = 0, repeated = 0;
	for (int stream = 0; stream < STREAMS; stream++)
		for (int i = 0; i < LONGEST; i++) {
			lost += tally->sent[stream][i] && !tally->received[stream][i];
			repeated += tally->received[stream][i] > 1;
		}
	printf("lost %ld, repeated %ld, damaged %ld, misordered %ld\n", lost > may_lose ? lost : 0, repeated, tally->damaged, tally->misordered);
	hear("left", crowd_receiver, MSG_DONTWAIT);
	show("readable", stays_ready(crowd_receiver, POLLIN));
	queue_up(crowd_sender, crowd_receiver, "alive");
	hear("then", crowd_receiver, 0);
}

static void send_in_handler(int number)
{
	static int index;
	int before = errno;
	index += index < LONGEST && send_number(STREAMS - 1, index, MSG_DONTWAIT);
	errno = before;
}

static void crowd(void)
{
	start_tally();
	pid_t receivers[] = {start_receiver(1), start_receiver(1), start_receiver(0)};
	for (int i = 0; i < 3; i++)
		start_sender(i, 3000, i == 0 ? send_in_handler : NULL);
	for (int i = 0; i < 3; i++)
		reap();
	await_all_received();
	for (size_t i = 0; i < LENGTH(receivers); i++)
		end(receivers[i]);
	show_tally(0);
}

// A receiver that is killed may take one datagram with it.
static void killed_in_calls(void)
{
	enum { ROUNDS = 40 };
	start_tally();
	for (int i = 0; i < ROUNDS; i++) {
		long before = tally->all_received;
		pid_t sender = start_sender(i, LONGEST, NULL), receiver = start_receiver(i % 4);
		while (tally->all_received < before + 20)
			usleep(100);
		end(receiver);
		end(sender);
	}
	if (!fork())
		_exit(!send_number(ROUNDS, 0, 0));
	while (!tally->received[ROUNDS][0])
		receive_number(1);
	reap();
	show_tally(ROUNDS);
}

// A copy changes what the descriptor's queue holds, under the hands of a receiver.
static void copied_in_calls(void)
{
	start_tally();
	pid_t receiver = start_receiver(1);
	start_sender(0, 2000, NULL);
	while (tally->all_received < 1000)
		usleep(100);
	must(dup(crowd_receiver));
	reap();
	await_all_received();
	end(receiver);
	show_tally(0);
}

// The rest run only with the library.

static void *wait_in_receive(void *fd) { return (void *)recv((intptr_t)fd, NULL, 0, 0); }

// stop_supervisor returns once that has stopped.
static void stop_supervisor(void)
{
	char path[32], state = 0;
	sprintf(path, "/proc/%d/stat", getppid());
	must(kill(getppid(), SIGSTOP));
	while (state != 'T') {
		FILE *stat = fopen(path, "r");
		fscanf(stat, "%*d %*s %c", &state);
		fclose(stat);
	}
}

static void without_the_supervisor(void)
{
	int a = bound(here), b = bound(there);
	address to = name_of(b);
	warm_up(a, b);
	queue_up(a, b, "queued");
	name_of(b); // which returns only after the supervisor has finished with that
	stop_supervisor();
	hear("receive", b, 0);
	hear("nothing", b, MSG_DONTWAIT);
	show("readable", ready(b, POLLIN, 0));
	show("send", send_to(a, to, "last words", 10, 0));
	close(a);
	must(kill(getppid(), SIGCONT));
	hear("then", b, 0);

	pthread_t thread;
	void *result;
	pthread_create(&thread, NULL, wait_in_receive, (void *)(intptr_t)b);
	usleep(20000);
	pthread_cancel(thread);
	pthread_join(thread, &result);
	show("a waiting thread is canceled", result == PTHREAD_CANCELED);
}

// dies_at forks a child that the first use of a system call kills, and reports whether this is it.
static int dies_at(int number)
{
	struct sock_filter code[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, number, 0, 1),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
	};
	int status;
	if (fork()) {
		must(wait(&status));
		show("killed", WIFSIGNALED(status));
		return 0;
	}
	must(prctl(PR_SET_DUMPABLE, 0)); // for no core file
	must(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){LENGTH(code), code}));
	return 1;
}

// One dies before it has woken the supervisor, and one before it has removed its token.
static void dying_half_way(void)
{
	int a = bound(here), b = bound(there);
	address to = name_of(b);
	warm_up(a, b);
	if (dies_at(SYS_shutdown))
		_exit(send_to(a, to, "of the dead", 11, 0));
	must(send_to(a, to, "next", 4, 0));
	hear("first", b, 0);
	hear("second", b, 0);

	queue_up(a, b, "for the dead");
	name_of(b);
	if (dies_at(SYS_recvmsg))
		_exit(recv(b, NULL, 0, 0));
	hear("left", b, MSG_DONTWAIT);
	show("readable", ready(b, POLLIN, 0));
	queue_up(a, b, "alive");
	hear("then", b, 0);
}

// stop_at_removal has a child receive a datagram, and holds it as it is about to remove the token.
static pid_t stop_at_removal(int a, int b)
{
	queue_up(a, b, "for the child");
	name_of(b);
	pid_t child = must(fork());
	if (!child) {
		must(ptrace(PTRACE_TRACEME, 0, NULL, NULL));
		raise(SIGSTOP);
		hear("child", b, 0);
		_exit(0);
	}
	must(waitpid(child, NULL, 0));
	must(ptrace(PTRACE_SETOPTIONS, child, NULL, PTRACE_O_TRACESYSGOOD));
	for (struct __ptrace_syscall_info call = {}; call.op != PTRACE_SYSCALL_INFO_ENTRY || call.entry.nr != SYS_recvmsg;) {
		must(ptrace(PTRACE_SYSCALL, child, NULL, NULL));
		must(waitpid(child, NULL, 0));
		must(ptrace(PTRACE_GET_SYSCALL_INFO, child, sizeof call, &call));
	}
	return child;
}

// The child goes on, or dies, only when the descriptor holds datagrams in place of its token.
static void copied_while_stopped(void)
{
	const char *firsts[] = {"first", "", "first"};
	for (size_t round = 0; round < LENGTH(firsts); round++) {
		int a = bound(here), b = bound(there);
		char text[64];
		warm_up(a, b);
		pid_t child = stop_at_removal(a, b);
		hear("meanwhile", b, MSG_DONTWAIT);
		int copy = must(dup(b));
		queue_up(a, b, firsts[round]);
		say(a, b, "second");
		must(ptrace(PTRACE_SYSCALL, child, NULL, NULL)); // which removes, and stops again
		must(waitpid(child, NULL, 0));
		show_text("read", text, read(copy, text, sizeof text));
		if (round < 2) {
			must(ptrace(PTRACE_DETACH, child, NULL, NULL));
			reap();
		} else {
			end(child);
		}
		show_text("read", text, read(copy, text, sizeof text));
		hear("left", b, MSG_DONTWAIT);
	}
}
