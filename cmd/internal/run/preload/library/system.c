// What the library asks of the kernel.
#include "library.h"

#include <pthread.h>
#include <sys/auxv.h>
#include <sys/mman.h>

#ifndef MADV_POPULATE_READ // Linux 5.14
#define MADV_POPULATE_READ 22
#define MADV_POPULATE_WRITE 23
#endif

// The kernel keeps other mappings this far from the first thread's stack.
enum { STACK_GAP = 1 << 20 };

static uintptr_t stack_top, page_mask;

// Constructors of other libraries may call us before this. The zeros are safe.
__attribute__((constructor)) static void learn_address_space(void)
{
	stack_top = getauxval(AT_RANDOM);
	page_mask = getauxval(AT_PAGESZ) - 1;
}

static long make(const struct call *call, uint64_t high_half)
{
	int type = PTHREAD_CANCEL_DEFERRED;
	if (call->may_wait)
		pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, &type);
	const long *args = call->args;
	long result = syscall(call->number, high_half << 32 | (uint32_t)call->fd, args[0], args[1], args[2], args[3], args[4]);
	if (call->may_wait)
		pthread_setcanceltype(type, &type);
	return result;
}

long call_kernel(struct call call) { return make(&call, EXEMPT); }

// A signal can end any trapped call before the supervisor has taken it. One that would
// not have waited on Linux is made again.
long call_supervisor(struct call call)
{
	for (int before = errno;; errno = before) {
		long result = make(&call, 0);
		if (result >= 0 || errno != EINTR || (call.may_wait && !is_nonblocking(call.fd, call.flags)))
			return result;
	}
}

bool is_nonblocking(int fd, int flags)
{
	if (flags & MSG_DONTWAIT)
		return true;
	long status = call_kernel((struct call){.number = SYS_fcntl, fd, {F_GETFL}});
	return status >= 0 && (status & O_NONBLOCK);
}

// The kernel is asked each time, since a descriptor can be closed or replaced in ways
// that no library sees.
bool identify(int fd, struct socket_id *id)
{
	static const char prefix[] = "\0" NAME_PREFIX;
	struct {
		sa_family_t family;
		char prefix[sizeof prefix - 1];
		struct socket_id id;
	} __attribute__((packed)) name = {0};
	socklen_t size = sizeof name;
	int before = errno;
	long result = call_kernel((struct call){.number = SYS_getpeername, fd, {(long)&name, (long)&size}});
	errno = before;
	*id = name.id;
	return result == 0 && size == sizeof name && name.family == AF_UNIX && !memcmp(name.prefix, prefix, sizeof name.prefix);
}

static bool is_accessible(uintptr_t start, size_t size, int advice)
{
	uintptr_t end = start + size, frame = (uintptr_t)__builtin_frame_address(0);
	if (size == 0)
		return true;
	if (end < start)
		return false;
	if (frame <= start && end <= stack_top && stack_top - frame < STACK_GAP)
		return true;
	start &= ~page_mask;
	int before = errno;
	bool populated = syscall(SYS_madvise, start, end - start, advice) == 0;
	errno = before;
	return populated;
}

bool can_read(const void *start, size_t size) { return is_accessible((uintptr_t)start, size, MADV_POPULATE_READ); }
bool can_write(void *start, size_t size) { return is_accessible((uintptr_t)start, size, MADV_POPULATE_WRITE); }
