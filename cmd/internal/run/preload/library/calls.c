// The functions of libc that the library replaces: those whose calls the filter traps.
#include "library.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdarg.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/uio.h>

#define EXPORT __attribute__((visibility("default")))
#define CALL(name, fd, ...) ((struct call){.number = SYS_##name, fd, {__VA_ARGS__}})
#define WAITING_CALL(name, flags, fd, ...) ((struct call){.number = SYS_##name, fd, {__VA_ARGS__}, true, flags})

static bool is_rds(int fd) { return identify(fd, &(struct socket_id){0}); }

static long route(struct call call) { return is_rds(call.fd) ? call_supervisor(call) : call_kernel(call); }

// For the calls that are trapped only on reserved numbers.
static long route_reserved(struct call call) { return is_reserved(call.fd) ? route(call) : call_kernel(call); }

// A program built with AddressSanitizer would refuse to start behind a preloaded library.
EXPORT const char *__asan_default_options(void) { return "verify_asan_link_order=0"; }

// Calls on sockets.

EXPORT int socket(int family, int type, int protocol) { return call_supervisor(CALL(socket, family, type, protocol)); }
EXPORT int bind(int fd, const struct sockaddr *name, socklen_t size) { return route(CALL(bind, fd, (long)name, size)); }
EXPORT int listen(int fd, int backlog) { return route_reserved(CALL(listen, fd, backlog)); }
EXPORT int shutdown(int fd, int how) { return route(CALL(shutdown, fd, how)); }
EXPORT int getsockname(int fd, struct sockaddr *name, socklen_t *size) { return route(CALL(getsockname, fd, (long)name, (long)size)); }
EXPORT int getpeername(int fd, struct sockaddr *name, socklen_t *size) { return route(CALL(getpeername, fd, (long)name, (long)size)); }

EXPORT int connect(int fd, const struct sockaddr *name, socklen_t size)
{
	return route(WAITING_CALL(connect, MSG_DONTWAIT, fd, (long)name, size)); // on RDS it never waits
}

EXPORT int accept4(int fd, struct sockaddr *name, socklen_t *size, int flags)
{
	return route_reserved(WAITING_CALL(accept4, MSG_DONTWAIT, fd, (long)name, (long)size, flags));
}

EXPORT int accept(int fd, struct sockaddr *name, socklen_t *size)
{
	return route_reserved(WAITING_CALL(accept, MSG_DONTWAIT, fd, (long)name, (long)size));
}

EXPORT int setsockopt(int fd, int level, int option, const void *value, socklen_t size)
{
	return route(CALL(setsockopt, fd, level, option, (long)value, size));
}

EXPORT int getsockopt(int fd, int level, int option, void *value, socklen_t *size)
{
	return route(CALL(getsockopt, fd, level, option, (long)value, (long)size));
}

// Sending.

// announce_passed tells the supervisor of the RDS sockets that a message passes on, since
// it will not see the send. It takes any attempt to copy one as such news.
static void announce_passed(const struct msghdr *message)
{
	if (!can_read(message, sizeof *message) || !can_read(message->msg_control, message->msg_controllen))
		return;
	int before = errno;
	struct cmsghdr header;
	const char *part = message->msg_control;
	for (size_t left = message->msg_controllen; left >= sizeof header;) {
		memcpy(&header, part, sizeof header);
		if (header.cmsg_len < sizeof header || header.cmsg_len > left)
			break;
		bool has_descriptors = header.cmsg_level == SOL_SOCKET && header.cmsg_type == SCM_RIGHTS;
		for (size_t at = sizeof header; has_descriptors && at + sizeof(int) <= header.cmsg_len; at += sizeof(int)) {
			int fd;
			memcpy(&fd, part + at, sizeof fd);
			if (is_reserved(fd) && is_rds(fd))
				call_supervisor(CALL(fcntl, fd, F_DUPFD, INT_MAX)); // no process may have that number
		}
		size_t step = CMSG_ALIGN(header.cmsg_len) < left ? CMSG_ALIGN(header.cmsg_len) : left;
		part += step;
		left -= step;
	}
	errno = before;
}

static ssize_t send_to(int fd, const void *data, size_t size, int flags, const struct sockaddr *name, socklen_t name_size)
{
	struct call call = WAITING_CALL(sendto, flags, fd, (long)data, size, flags, (long)name, name_size);
	struct socket_id id;
	if (!identify(fd, &id))
		return call_kernel(call);
	struct iovec part = {(void *)data, size};
	return send_rds(call, &id, &(struct msghdr){.msg_name = (void *)name, .msg_namelen = name_size, .msg_iov = &part, .msg_iovlen = 1});
}

EXPORT ssize_t send(int fd, const void *data, size_t size, int flags) { return send_to(fd, data, size, flags, NULL, 0); }

EXPORT ssize_t sendto(int fd, const void *data, size_t size, int flags, const struct sockaddr *name, socklen_t name_size)
{
	return send_to(fd, data, size, flags, name, name_size);
}

EXPORT ssize_t sendmsg(int fd, const struct msghdr *message, int flags)
{
	struct call call = WAITING_CALL(sendmsg, flags, fd, (long)message, flags);
	struct socket_id id;
	if (identify(fd, &id))
		return send_rds(call, &id, message);
	announce_passed(message);
	return call_kernel(call);
}

EXPORT int sendmmsg(int fd, struct mmsghdr *batch, unsigned count, int flags)
{
	struct call call = WAITING_CALL(sendmmsg, flags, fd, (long)batch, count, flags);
	if (is_rds(fd))
		return call_supervisor(call);
	size_t taken = count < UIO_MAXIOV ? count : UIO_MAXIOV;
	bool readable = can_read(batch, taken * sizeof *batch);
	for (size_t i = 0; i < taken; i++)
		if (!readable || batch[i].msg_hdr.msg_controllen > 0)
			announce_passed(&batch[i].msg_hdr);
	return call_kernel(call);
}

// Receiving.

static ssize_t receive_plain(struct call call, void *data, size_t size, struct sockaddr *name, socklen_t *name_size)
{
	struct socket_id id;
	if (!identify(call.fd, &id))
		return call_kernel(call);
	if (name && !can_write(name_size, sizeof *name_size))
		return call_supervisor(call);
	struct iovec part = {data, size};
	struct msghdr message = {.msg_name = name, .msg_namelen = name ? *name_size : 0, .msg_iov = &part, .msg_iovlen = 1};
	return receive_rds(call, &id, &message, name ? name_size : NULL);
}

static ssize_t receive_from(int fd, void *data, size_t size, int flags, struct sockaddr *name, socklen_t *name_size)
{
	return receive_plain(WAITING_CALL(recvfrom, flags, fd, (long)data, size, flags, (long)name, (long)name_size), data, size, name, name_size);
}

EXPORT ssize_t recv(int fd, void *data, size_t size, int flags) { return receive_from(fd, data, size, flags, NULL, NULL); }

EXPORT ssize_t recvfrom(int fd, void *data, size_t size, int flags, struct sockaddr *name, socklen_t *name_size)
{
	return receive_from(fd, data, size, flags, name, name_size);
}

EXPORT ssize_t recvmsg(int fd, struct msghdr *message, int flags)
{
	struct call call = WAITING_CALL(recvmsg, flags, fd, (long)message, flags);
	struct socket_id id;
	return identify(fd, &id) ? receive_rds(call, &id, message, NULL) : call_kernel(call);
}

EXPORT int recvmmsg(int fd, struct mmsghdr *batch, unsigned count, int flags, struct timespec *timeout)
{
	return route(WAITING_CALL(recvmmsg, flags, fd, (long)batch, count, flags, (long)timeout));
}

// Calls that files take too. On other numbers than the reserved ones, the next library has them.

#define NEXT(name) ((__typeof__(&name))find_next(&next_##name, #name))
#define HAS_NEXT(name) \
	static void *_Atomic next_##name; \
	__attribute__((constructor)) static void find_##name(void) { (void)NEXT(name); }

// Constructors look each one up, since dlsym is not safe in a signal handler.
static void *find_next(void *_Atomic *next, const char *name)
{
	if (!*next)
		*next = dlsym(RTLD_NEXT, name);
	return *next;
}

// was_misread is for a read on another number that has returned 0. A copy of an RDS socket
// does that where the input is too large for its queue, and a receive then gets the input.
static bool was_misread(int fd) { return is_rds(fd) && call_supervisor(CALL(ioctl, fd, REQUEST_MISREAD, VERSION)) > 0; }

// These two take the result of a call on another number. A copy of an RDS socket fails
// there as a Unix socket does, and they put in the errno of RDS.

static ssize_t end_read(int fd, ssize_t result)
{
	if (result < 0 && errno == EAGAIN && is_rds(fd) && !is_nonblocking(fd, 0))
		errno = ETIMEDOUT;
	return result;
}

static ssize_t end_write(int fd, ssize_t result)
{
	if (result < 0 && errno == EPIPE && is_rds(fd))
		errno = EOPNOTSUPP;
	return result;
}

HAS_NEXT(read)
EXPORT ssize_t read(int fd, void *data, size_t size)
{
	if (!is_reserved(fd)) {
		ssize_t result = NEXT(read)(fd, data, size);
		return result == 0 && size > 0 && was_misread(fd) ? receive_from(fd, data, size, 0, NULL, NULL) : end_read(fd, result);
	}
	struct call call = WAITING_CALL(read, 0, fd, (long)data, size);
	return size > 0 ? receive_plain(call, data, size, NULL, NULL) : route(call); // a read of nothing takes no datagram
}

HAS_NEXT(readv)
EXPORT ssize_t readv(int fd, const struct iovec *parts, int count)
{
	if (is_reserved(fd))
		return route(WAITING_CALL(readv, 0, fd, (long)parts, count));
	ssize_t result = NEXT(readv)(fd, parts, count);
	bool asked = false;
	for (int i = 0; result == 0 && i < count; i++)
		asked |= parts[i].iov_len > 0;
	if (!asked || !was_misread(fd))
		return end_read(fd, result);
	struct msghdr message = {.msg_iov = (struct iovec *)parts, .msg_iovlen = count};
	return call_supervisor(WAITING_CALL(recvmsg, 0, fd, (long)&message));
}

HAS_NEXT(write)
EXPORT ssize_t write(int fd, const void *data, size_t size)
{
	return is_reserved(fd) ? route(WAITING_CALL(write, MSG_DONTWAIT, fd, (long)data, size)) : end_write(fd, NEXT(write)(fd, data, size));
}

HAS_NEXT(writev)
EXPORT ssize_t writev(int fd, const struct iovec *parts, int count)
{
	return is_reserved(fd) ? route(WAITING_CALL(writev, MSG_DONTWAIT, fd, (long)parts, count)) : end_write(fd, NEXT(writev)(fd, parts, count));
}

EXPORT ssize_t preadv2(int fd, const struct iovec *parts, int count, off_t offset, int flags)
{
	return route_reserved(WAITING_CALL(preadv2, 0, fd, (long)parts, count, offset, 0, flags));
}
EXPORT ssize_t preadv64v2(int fd, const struct iovec *parts, int count, off_t offset, int flags) __attribute__((alias("preadv2")));

EXPORT ssize_t splice(int fd, off_t *offset, int to, off_t *to_offset, size_t size, unsigned flags)
{
	return route_reserved(WAITING_CALL(splice, 0, fd, (long)offset, to, (long)to_offset, size, flags));
}

HAS_NEXT(dup)
EXPORT int dup(int fd) { return is_reserved(fd) ? route(CALL(dup, fd, 0)) : NEXT(dup)(fd); }

HAS_NEXT(dup3)
EXPORT int dup3(int fd, int to, int flags) { return is_reserved(fd) ? route(CALL(dup3, fd, to, flags)) : NEXT(dup3)(fd, to, flags); }

HAS_NEXT(dup2)
EXPORT int dup2(int fd, int to) { return is_reserved(fd) && fd != to ? route(CALL(dup3, fd, to, 0)) : NEXT(dup2)(fd, to); }

// As libc does, these two take a third argument whether or not there is one.

HAS_NEXT(fcntl)
EXPORT int fcntl(int fd, int command, ...)
{
	va_list rest;
	va_start(rest, command);
	long argument = va_arg(rest, long);
	va_end(rest);
	bool copies = command == F_DUPFD || command == F_DUPFD_CLOEXEC;
	return is_reserved(fd) && copies ? route(CALL(fcntl, fd, command, argument)) : NEXT(fcntl)(fd, command, argument);
}
EXPORT int fcntl64(int fd, int command, ...) __attribute__((alias("fcntl")));

HAS_NEXT(ioctl)
EXPORT int ioctl(int fd, unsigned long request, ...)
{
	va_list rest;
	va_start(rest, request);
	long argument = va_arg(rest, long);
	va_end(rest);
	bool is_private = (request & ~0xfUL) == SIOCPROTOPRIVATE, counts = request == FIONREAD || request == TIOCOUTQ;
	return is_private || (is_reserved(fd) && counts) ? route(CALL(ioctl, fd, request, argument)) : NEXT(ioctl)(fd, request, argument);
}

// What _FORTIFY_SOURCE turns receives into.

static size_t checked(size_t size, size_t room)
{
	if (size > room)
		abort();
	return size;
}

EXPORT ssize_t __read_chk(int fd, void *data, size_t size, size_t room) { return read(fd, data, checked(size, room)); }
EXPORT ssize_t __recv_chk(int fd, void *data, size_t size, size_t room, int flags) { return recv(fd, data, checked(size, room), flags); }

EXPORT ssize_t __recvfrom_chk(int fd, void *data, size_t size, size_t room, int flags, struct sockaddr *name, socklen_t *name_size)
{
	return recvfrom(fd, data, checked(size, room), flags, name, name_size);
}
