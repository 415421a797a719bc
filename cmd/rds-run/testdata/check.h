// What the conformance cases share. A case asserts nothing: it prints what each
// call gave, and the test compares that with what it gives on Linux.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/rds.h>
#include <linux/sockios.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/select.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { PATIENCE_MS = 60000, PAGE = 4096 };

#define BAD ((void *)8)
#define LENGTH(array) (sizeof(array) / sizeof *(array))

typedef union {
	struct sockaddr any;
	struct sockaddr_in v4;
	struct sockaddr_in6 v6;
} address;

// Two addresses of this host, one at which nobody answers, and one of IPv6.
static const char *here, *there, *nowhere, *here6;
static char *program;

static long show(const char *what, long result)
{
	if (result < 0)
		printf("%s: %s\n", what, strerrorname_np(errno));
	else
		printf("%s: %ld\n", what, result);
	return result;
}

static void show_text(const char *what, const char *text, long length)
{
	if (length < 0)
		show(what, length);
	else
		printf("%s: \"%.*s\"\n", what, (int)length, text);
}

// must is for the steps that only set a case up.
#define must(call) must_succeed(#call, call)
static long must_succeed(const char *what, long result)
{
	if (result < 0) {
		show(what, result);
		exit(1);
	}
	return result;
}

static address at(const char *ip, int port)
{
	address a = {.v6 = {.sin6_family = AF_INET6, .sin6_port = htons(port)}};
	if (inet_pton(AF_INET, ip, &a.v4.sin_addr))
		a.v4.sin_family = AF_INET;
	else
		inet_pton(AF_INET6, ip, &a.v6.sin6_addr);
	return a;
}

static socklen_t size_of(address a) { return a.any.sa_family == AF_INET ? sizeof a.v4 : sizeof a.v6; }
static int same(address a, address b) { return !memcmp(&a, &b, size_of(a)); }
static int open_rds(void) { return must(socket(AF_RDS, SOCK_SEQPACKET, 0)); }
static int bind_to(int fd, address a) { return bind(fd, &a.any, size_of(a)); }
static int connect_to(int fd, address a) { return connect(fd, &a.any, size_of(a)); }
static int set(int fd, int level, int option, int value) { return setsockopt(fd, level, option, &value, sizeof value); }

static int get(int fd, int level, int option)
{
	int value;
	socklen_t size = sizeof value;
	return getsockopt(fd, level, option, &value, &size) < 0 ? -1 : value;
}

static int bound(const char *ip)
{
	int fd = open_rds();
	must(bind_to(fd, at(ip, 0)));
	return fd;
}

static address name_of(int fd)
{
	address a = {};
	socklen_t size = sizeof a;
	must(getsockname(fd, &a.any, &size));
	return a;
}

static long send_to(int fd, address to, const void *data, size_t size, int flags)
{
	return sendto(fd, data, size, flags, &to.any, size_of(to));
}

static void say(int from, int to, const char *text) { must(send_to(from, name_of(to), text, strlen(text), 0)); }

static void hear(const char *what, int fd, int flags)
{
	char text[64];
	show_text(what, text, recv(fd, text, sizeof text, flags));
}

static int ready(int fd, int events, int ms)
{
	struct pollfd p = {fd, events};
	must(poll(&p, 1, ms));
	return p.revents;
}

// stays_ready asks twice, since Linux reports input once after any congestion map has come.
static int stays_ready(int fd, int events)
{
	int first = ready(fd, events, 0);
	return first & ready(fd, events, 0);
}

// await_input peeks too, since Linux may report input when there is none.
static void await_input(int fd)
{
	do
		ready(fd, POLLIN, PATIENCE_MS);
	while (recv(fd, NULL, 0, MSG_PEEK | MSG_DONTWAIT) < 0);
}

static void reap(void)
{
	int status;
	must(wait(&status));
	show("child's status", status);
}

// message is a msghdr with all that it points to.
typedef struct {
	struct msghdr header;
	address name;
	struct iovec vector;
	char data[64];
	_Alignas(struct cmsghdr) char control[512];
} message;

static void prepare(message *m, address to, const char *text)
{
	*m = (message){.name = to, .vector = {m->data, strlen(text)}};
	m->header = (struct msghdr){&m->name, size_of(to), &m->vector, 1, m->control};
	strcpy(m->data, text);
}

static void attach(message *m, int type, const void *body, size_t size)
{
	struct cmsghdr *c = (void *)(m->control + m->header.msg_controllen);
	*c = (struct cmsghdr){CMSG_LEN(size), SOL_RDS, type};
	memcpy(CMSG_DATA(c), body, size);
	m->header.msg_controllen += CMSG_SPACE(size);
}

static void prepare_to_receive(message *m)
{
	*m = (message){.vector = {m->data, sizeof m->data}};
	m->header = (struct msghdr){&m->name, sizeof m->name, &m->vector, 1, m->control, sizeof m->control};
}

static long receive(int fd, message *m, int flags)
{
	prepare_to_receive(m);
	return recvmsg(fd, &m->header, flags);
}

static void *find(message *m, int level, int type)
{
	for (struct cmsghdr *c = CMSG_FIRSTHDR(&m->header); c; c = CMSG_NXTHDR(&m->header, c))
		if (c->cmsg_level == level && c->cmsg_type == type)
			return CMSG_DATA(c);
	return NULL;
}

static void show_message(const char *what, message *m, long result)
{
	if (result < 0) {
		show(what, result);
		return;
	}
	printf("%s: %ld, name %u, flags %#x, control %zu", what, result, m->header.msg_namelen, m->header.msg_flags,
	       m->header.msg_controllen);
	for (struct cmsghdr *c = CMSG_FIRSTHDR(&m->header); c; c = CMSG_NXTHDR(&m->header, c))
		printf(" [%d %d %zu]", c->cmsg_level, c->cmsg_type, c->cmsg_len);
	puts("");
}

static void *pages(int count, int protection) { return mmap(NULL, count * PAGE, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0); }

static void ignore(int number) {}

// interrupt_every sends this process SIGALRM at an interval, or with 0 stops that.
static void interrupt_every(int microseconds, void (*handler)(int), int flags)
{
	must(sigaction(SIGALRM, &(struct sigaction){.sa_handler = handler, .sa_flags = flags}, NULL));
	must(setitimer(ITIMER_REAL, &(struct itimerval){{0, microseconds}, {0, microseconds}}, NULL));
}
