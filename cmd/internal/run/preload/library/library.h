// The library that rds-run preloads. It keeps calls on files and other sockets away
// from the supervisor, and moves plain datagrams through memory that it shares with that.
//
// It takes no lock, allocates nothing and holds no descriptor. So it is safe in threads,
// in signal handlers and across fork, and a process may stop or die anywhere in it.
#pragma once
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "layout.h"

// A system call whose first argument is a descriptor.
struct call {
	long number;
	int fd;
	long args[5];
	// A call that may wait is a point at which pthread_cancel acts.
	bool may_wait;
	// The MSG_ flags of a send or a receive.
	int flags;
};

struct socket_id {
	char text[ID_SIZE];
};

static inline bool is_reserved(int fd) { return fd >= FIRST_RESERVED && fd <= LAST_RESERVED; }

// These two make a call and return as libc does. The filter lets the first through.
long call_kernel(struct call call);
long call_supervisor(struct call call);

// identify reports whether fd is an RDS socket, and which. It keeps errno.
bool identify(int fd, struct socket_id *id);

bool is_nonblocking(int fd, int flags);

// These report whether memory can be touched without a fault, and keep errno. They may
// refuse good memory, so what they refuse is left to the kernel or the supervisor.
bool can_read(const void *start, size_t size);
bool can_write(void *start, size_t size);

// These make a send or a receive on an RDS socket, which message describes too. A receive
// also stores the size of the source's name in name_size, unless that is NULL.
ssize_t send_rds(struct call call, const struct socket_id *id, const struct msghdr *message);
ssize_t receive_rds(struct call call, const struct socket_id *id, struct msghdr *message, socklen_t *name_size);

// These return a size or one of the following, and spoil errno. A send that lacks only an
// approval stores it, for approve to record once the supervisor has taken the datagram.
enum { EMPTY = -1, DECLINED = -2 };
ssize_t send_queued(struct memory *shared, int fd, const struct msghdr *message, int flags, uint64_t *approval);
ssize_t receive_queued(struct memory *shared, int fd, struct msghdr *message, int flags);
void approve(struct memory *shared, uint64_t approval);
