// Sends and receives on RDS sockets: through the shared memory if they can, and else trapped.
#include "library.h"

#include <pthread.h>
#include <stdatomic.h>
#include <sys/mman.h>

// The memory of the socket that last had a reserved number. It stays mapped until another has it.
struct mapping {
	// The other fields change only while this has REPLACING. If a fork or a longjmp leaves
	// it too high, later sockets of that number are only slower.
	_Atomic uint64_t users;
	struct socket_id id;
	// It is NULL if the supervisor has given none.
	struct memory *shared;
};

#define REPLACING (1ULL << 63)

static struct mapping mappings[LAST_RESERVED - FIRST_RESERVED + 1];

static struct memory *map_memory(int fd)
{
	long file = call_supervisor((struct call){.number = SYS_ioctl, fd, {REQUEST_QUEUES, VERSION}});
	if (file < 0)
		return NULL;
	void *shared = mmap(NULL, sizeof(struct memory), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
	call_kernel((struct call){.number = SYS_close, file});
	return shared == MAP_FAILED ? NULL : shared;
}

static void leave(int fd) { mappings[fd - FIRST_RESERVED].users--; }

// enter returns a socket's memory, which stays mapped until leave, or NULL.
static struct memory *enter(int fd, const struct socket_id *id)
{
	if (!is_reserved(fd))
		return NULL;
	struct mapping *m = &mappings[fd - FIRST_RESERVED];
	uint64_t others = m->users++;
	if (others >= REPLACING || memcmp(&m->id, id, sizeof *id)) {
		uint64_t alone = 1;
		if (!atomic_compare_exchange_strong(&m->users, &alone, REPLACING + 1)) {
			leave(fd);
			return NULL;
		}
		if (m->shared)
			munmap(m->shared, sizeof *m->shared);
		m->shared = map_memory(fd);
		m->id = *id;
		m->users -= REPLACING;
	}
	struct memory *shared = m->shared;
	if (!shared)
		leave(fd);
	return shared;
}

ssize_t send_rds(struct call call, const struct socket_id *id, const struct msghdr *message)
{
	pthread_testcancel();
	int before = errno;
	uint64_t approval = 0;
	ssize_t result = DECLINED;
	struct memory *shared = enter(call.fd, id);
	if (shared) {
		if (can_read(message, sizeof *message))
			result = send_queued(shared, call.fd, message, call.flags, &approval);
		leave(call.fd);
	}
	errno = before;
	if (result != DECLINED)
		return result;

	result = call_supervisor(call);
	shared = result >= 0 && approval ? enter(call.fd, id) : NULL;
	if (shared) {
		approve(shared, approval);
		leave(call.fd);
	}
	return result;
}

ssize_t receive_rds(struct call call, const struct socket_id *id, struct msghdr *message, socklen_t *name_size)
{
	pthread_testcancel();
	int before = errno;
	ssize_t result = DECLINED;
	struct memory *shared = enter(call.fd, id);
	if (shared) {
		if (can_write(message, sizeof *message))
			result = receive_queued(shared, call.fd, message, call.flags);
		leave(call.fd);
	}
	if (result >= 0 && name_size)
		*name_size = message->msg_namelen;
	errno = result == EMPTY ? EAGAIN : before;
	return result == DECLINED ? call_supervisor(call) : result;
}
