// Sends and receives through a socket's shared memory, which layout.go in the folder above
// explains. A call takes effect in one atomic step. Until then it may be declined.
#include "library.h"

#include <limits.h>
#include <netinet/in.h>
#include <stdatomic.h>
#include <sys/uio.h>

enum { MAX_PARTS = 16, WAYS = 4 };

static uint64_t unit(uint64_t field) { return field & -field; }
static uint64_t get(uint64_t word, uint64_t field) { return (word & field) >> __builtin_ctzll(field); }
static size_t least(size_t a, size_t b) { return a < b ? a : b; }

static void wake_supervisor(struct memory *shared, int fd)
{
	uint32_t asleep = shared->asleep;
	if (asleep) {
		// The descriptor is shut down for writing already. Doing it again only wakes the other end.
		call_kernel((struct call){.number = SYS_shutdown, fd, {SHUT_WR}});
		atomic_compare_exchange_strong(&shared->asleep, &asleep, 0);
	}
}

static int take_slot(struct pool *pool)
{
	for (int i = 0; i < SLOTS / 64; i++)
		for (uint64_t used = pool->used[i]; ~used;) {
			int bit = __builtin_ctzll(~used);
			if (atomic_compare_exchange_weak(&pool->used[i], &used, used | 1ULL << bit))
				return 64 * i + bit;
		}
	return -1;
}

static void release_slot(struct pool *pool, unsigned index) { pool->used[index / 64] &= ~(1ULL << index % 64); }

// total_size returns that of a message's parts, or -1 if they are not for the library.
static ssize_t total_size(const struct msghdr *message)
{
	size_t count = message->msg_iovlen, total = 0;
	if (count > MAX_PARTS || !can_read(message->msg_iov, count * sizeof *message->msg_iov))
		return -1;
	for (size_t i = 0; i < count; i++) {
		if (message->msg_iov[i].iov_len > INT_MAX)
			return -1;
		total += message->msg_iov[i].iov_len;
	}
	return total;
}

// Sending. The library judges no address. It goes by those that the supervisor has taken.

struct destination {
	union {
		struct sockaddr_in6 v6;
		uint64_t words[4];
	};
	socklen_t size;
};

static bool read_destination(const struct msghdr *message, struct destination *to)
{
	size_t size = message->msg_name ? message->msg_namelen : 0;
	memset(to, 0, sizeof *to);
	if (size == 0)
		return true;
	if (size < sizeof(struct sockaddr_in) || size > sizeof(struct sockaddr_storage) || !can_read(message->msg_name, size))
		return false;
	memcpy(to->words, message->msg_name, sizeof *to->words);
	if (to->v6.sin6_family == AF_INET) { // the rest is padding
		to->size = sizeof(struct sockaddr_in);
		return true;
	}
	to->size = sizeof to->v6;
	memcpy(&to->v6, message->msg_name, least(size, sizeof to->v6));
	return to->v6.sin6_family == AF_INET6 && size >= sizeof to->v6;
}

// An approval is a hash of a destination, with the epoch where the outbox has it.
static uint64_t approval_of(const struct destination *to, uint64_t outbox)
{
	uint64_t hash = 1;
	for (size_t i = 0; i < sizeof to->words / sizeof *to->words; i++) {
		hash = (hash ^ to->words[i]) * 0x9e3779b97f4a7c15;
		hash ^= hash >> 32;
	}
	return (hash & ~OUT_EPOCH) | (outbox & OUT_EPOCH) | 1;
}

static _Atomic uint64_t *places_of(struct memory *shared, uint64_t approval)
{
	return &shared->approved[(approval >> 8) % (APPROVALS / WAYS) * WAYS];
}

static bool is_approved(struct memory *shared, uint64_t approval)
{
	const _Atomic uint64_t *places = places_of(shared, approval);
	for (int i = 0; i < WAYS; i++)
		if (places[i] == approval)
			return true;
	return false;
}

void approve(struct memory *shared, uint64_t approval)
{
	_Atomic uint64_t *places = places_of(shared, approval);
	int way = (approval >> 1) % WAYS;
	for (int i = 0; i < WAYS; i++)
		if (!places[i] || ((places[i] ^ approval) & OUT_EPOCH))
			way = i;
	places[way] = approval;
}

ssize_t send_queued(struct memory *shared, int fd, const struct msghdr *message, int flags, uint64_t *approval)
{
	struct destination to;
	ssize_t size = total_size(message);
	if (size < 0 || size > SLOT_SIZE || (flags & ~MSG_DONTWAIT) || message->msg_controllen || !read_destination(message, &to))
		return DECLINED;
	uint64_t word = shared->outbox, cost = OVERHEAD + size, needed = approval_of(&to, word);
	if (!is_approved(shared, needed)) {
		*approval = needed;
		return DECLINED;
	}
	for (size_t i = 0; i < message->msg_iovlen; i++)
		if (!can_read(message->msg_iov[i].iov_base, message->msg_iov[i].iov_len))
			return DECLINED;
	int index = get(word, OUT_CREDIT) < cost ? -1 : take_slot(&shared->sends);
	if (index < 0)
		return DECLINED;

	struct slot *slot = &shared->sends.slots[index];
	slot->size = size;
	slot->name_size = to.size;
	memcpy(slot->name, &to.v6, sizeof slot->name);
	for (size_t i = 0, done = 0; done < (size_t)size && i < message->msg_iovlen; i++) {
		size_t step = least(message->msg_iov[i].iov_len, size - done);
		if (step > 0)
			memcpy(slot->data + done, message->msg_iov[i].iov_base, step);
		done += step;
	}
	for (bool queued = false; !queued;) {
		if (get(word, OUT_CREDIT) < cost || ((word ^ needed) & OUT_EPOCH)) {
			release_slot(&shared->sends, index);
			return DECLINED;
		}
		slot->older = get(word, OUT_NEWEST);
		uint64_t next = (word & ~OUT_NEWEST) + (index + 1) * unit(OUT_NEWEST) - cost * unit(OUT_CREDIT);
		queued = atomic_compare_exchange_weak(&shared->outbox, &word, next);
	}
	wake_supervisor(shared, fd);
	return size;
}

// Receiving.

static bool remove_token(struct memory *shared, int fd, uint64_t word)
{
	struct msghdr removal = {.msg_control = shared->receipt, .msg_controllen = sizeof shared->receipt};
	shared->removing++;
	bool is_ours = !((shared->inbox ^ word) & (IN_EPOCH | IN_OPEN));
	bool removed = is_ours && call_kernel((struct call){.number = SYS_recvmsg, fd, {(long)&removal, MSG_DONTWAIT}}) == 0;
	shared->removing--;
	return removed;
}

// remove_tokens makes the descriptor unreadable, for a receiver that has counted itself
// among the removers in word.
static void remove_tokens(struct memory *shared, int fd, uint64_t word)
{
	uint64_t left = get(word, IN_TOKENS);
	while (left > 0 && remove_token(shared, fd, word))
		left--;
	for (uint64_t now = shared->inbox; left == 0 && !((now ^ word) & IN_EPOCH) && (now & IN_REMOVERS);)
		if (atomic_compare_exchange_weak(&shared->inbox, &now, now - unit(IN_REMOVERS)))
			return;
	// A token has not been posted yet, or the supervisor has taken over.
	call_supervisor((struct call){.number = SYS_ioctl, fd, {REQUEST_REPAIR, VERSION}});
}

static bool can_store(const struct msghdr *message, const struct slot *slot)
{
	for (size_t i = 0, left = slot->size; left > 0 && i < message->msg_iovlen; i++) {
		size_t step = least(message->msg_iov[i].iov_len, left);
		if (!can_write(message->msg_iov[i].iov_base, step))
			return false;
		left -= step;
	}
	return !message->msg_name || can_write(message->msg_name, least(message->msg_namelen, sizeof slot->name));
}

static size_t store(struct msghdr *message, const struct slot *slot, int flags)
{
	// The payload may land on the header or the parts, which Linux has read by then.
	const struct msghdr asked = *message;
	struct iovec parts[MAX_PARTS];
	size_t count = least(asked.msg_iovlen, MAX_PARTS), size = least(slot->size, SLOT_SIZE), done = 0;
	for (size_t i = 0; i < count; i++)
		parts[i] = asked.msg_iov[i];
	for (size_t i = 0; i < count; i++) {
		size_t step = least(parts[i].iov_len, size - done);
		if (step > 0)
			memcpy(parts[i].iov_base, slot->data + done, step);
		done += step;
	}
	if (asked.msg_name) {
		message->msg_namelen = least(slot->name_size, sizeof slot->name);
		memcpy(asked.msg_name, slot->name, least(asked.msg_namelen, message->msg_namelen));
	}
	message->msg_controllen = 0;
	message->msg_flags = done < size ? MSG_TRUNC : 0;
	return (flags & MSG_TRUNC) ? size : done;
}

// A receive that has to wait is declined. No call of the kernel's both keeps the socket
// open and ends as Linux's does on a signal.
ssize_t receive_queued(struct memory *shared, int fd, struct msghdr *message, int flags)
{
	if ((flags & ~(MSG_DONTWAIT | MSG_TRUNC | MSG_WAITALL)) || total_size(message) < 0 || message->msg_namelen > INT_MAX)
		return DECLINED;
	uint64_t word = shared->inbox;
	unsigned index = 0;
	bool is_last = false;
	for (bool taken = false; !taken;) {
		if (!(word & IN_OPEN) || (word & IN_REMOVERS) == IN_REMOVERS)
			return DECLINED;
		if (!(word & IN_COUNT))
			return (word & (IN_MORE | IN_TOKENS | IN_REMOVERS)) || !is_nonblocking(fd, flags) ? DECLINED : EMPTY;
		index = shared->order[get(word, IN_POSITION) % SLOTS] % SLOTS;
		if (!can_store(message, &shared->arrivals.slots[index]))
			return DECLINED;
		uint64_t next = word + unit(IN_POSITION) - unit(IN_COUNT);
		is_last = !(next & (IN_COUNT | IN_MORE));
		if (is_last)
			next = (next & ~IN_TOKENS) + unit(IN_REMOVERS);
		taken = atomic_compare_exchange_weak(&shared->inbox, &word, next);
	}
	size_t size = store(message, &shared->arrivals.slots[index], flags);
	release_slot(&shared->arrivals, index);
	if (is_last)
		remove_tokens(shared, fd, word);
	else if ((word & IN_MORE) && get(word, IN_COUNT) - 1 <= shared->low_water)
		wake_supervisor(shared, fd);
	return size;
}
