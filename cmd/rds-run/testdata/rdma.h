// Cases on regions and RDMA. Linux needs a device for them.

enum { REGION = 5 * PAGE };

static int owner, user;

// filled returns memory that starts off a page boundary.
static char *filled(char with) { return memset(pages(6, PROT_READ | PROT_WRITE) + 100, with, REGION); }

// show_runs prints memory as its runs of equal bytes.
static void show_runs(const char *what, const char *memory)
{
	printf("%s:", what);
	for (int start = 0, end = 1; end <= REGION; end++)
		if (end == REGION || memory[end] != memory[start]) {
			printf(" %d%c", end - start, memory[start]);
			start = end;
		}
	puts("");
}

// Linux maps memory only once there is a connection.
static void meet(void)
{
	message m;
	say(owner = bound(here), user = bound(there), "");
	must(receive(user, &m, 0));
}

static long send_map(void *memory, size_t size, uint64_t *cookie, uint64_t flags)
{
	message m;
	prepare(&m, name_of(user), "request");
	attach(&m, RDS_CMSG_RDMA_MAP, &(struct rds_get_mr_args){{(uintptr_t)memory, size}, (uintptr_t)cookie, flags}, 32);
	return sendmsg(owner, &m.header, 0);
}

static uint64_t offer(char *memory, uint64_t flags)
{
	uint64_t cookie;
	message m;
	must(send_map(memory, REGION, &cookie, flags));
	show_message("offer", &m, receive(user, &m, 0));
	show("same cookie", *(uint64_t *)find(&m, SOL_RDS, RDS_CMSG_RDMA_DEST) == cookie);
	return cookie;
}

static long transfer(uint64_t cookie, size_t offset, char *local, size_t size, uint64_t flags, const char *text)
{
	message m;
	struct rds_iovec halves[] = {{(uintptr_t)local, size / 2}, {(uintptr_t)local + size / 2, size - size / 2}};
	prepare(&m, name_of(owner), text);
	attach(&m, RDS_CMSG_RDMA_ARGS, &(struct rds_rdma_args){cookie, {offset, size}, (uintptr_t)halves, 2, flags, 42}, 56);
	return sendmsg(user, &m.header, 0);
}

static void show_status(const char *what)
{
	message m;
	show_message(what, &m, receive(user, &m, 0));
	struct rds_rdma_notify *status = find(&m, SOL_RDS, RDS_CMSG_RDMA_STATUS);
	printf("token and status: %llu %d\n", status->user_token, status->status);
}

static long free_region(uint64_t cookie)
{
	return setsockopt(owner, SOL_RDS, RDS_FREE_MR, &(struct rds_free_mr_args){cookie, RDS_RDMA_INVALIDATE}, 16);
}

static void rdma_write(void)
{
	meet();
	char *region = filled('o');
	uint64_t cookie = offer(region, RDS_RDMA_USE_ONCE);
	show("write", transfer(cookie, 10, filled('u'), 9000, RDS_RDMA_READWRITE | RDS_RDMA_NOTIFY_ME, "written"));
	hear("announcement", owner, 0);
	show_runs("region", region);
	show_status("completion");
	show("free when spent", free_region(cookie));
}

static void rdma_read(void)
{
	meet();
	char *region = filled('o'), *local = filled('u');
	uint64_t cookie = offer(region, 0);
	show("read", transfer(cookie, 0, local + 5, 9000, RDS_RDMA_FENCE | RDS_RDMA_NOTIFY_ME, "read"));
	show_status("completion");
	show_runs("local", local);
	hear("announcement", owner, 0);

	memset(region + 100, 'n', 50);
	say(owner, user, "changed");
	hear("word", user, 0);
	show("read with no notification", transfer(cookie, 0, local, REGION, RDS_RDMA_FENCE, "again"));
	hear("its announcement", owner, 0);
	say(owner, user, "seen");
	hear("answer", user, 0);
	show_runs("local now", local);
	show("free", free_region(cookie));
	show("free again", free_region(cookie));
	show("flush", free_region(0));
}

static void rdma_reuse(void)
{
	meet();
	char *region = filled('o'), *local = filled('u');
	uint64_t cookie = offer(region, 0);
	message m;
	memset(region + 20, 'm', 10);
	show("silent write", transfer(cookie, 10, local, 10, RDS_RDMA_READWRITE | RDS_RDMA_SILENT, ""));
	show("another", transfer(cookie, 30, local, 10, RDS_RDMA_READWRITE | RDS_RDMA_SILENT, ""));
	say(user, owner, "plain");
	hear("next datagram", owner, 0);
	show_runs("both sides' bytes", region);

	memset(region, 'o', REGION);
	prepare(&m, name_of(user), "once more");
	attach(&m, RDS_CMSG_RDMA_DEST, &cookie, sizeof cookie);
	show("send the cookie", sendmsg(owner, &m.header, 0));
	show_message("it arrives", &m, receive(user, &m, 0));
	show("the same bytes again", transfer(cookie, 10, local, 10, RDS_RDMA_READWRITE, "done"));
	hear("announcement", owner, 0);
	show_runs("region", region);
	show("free", free_region(cookie));
}

// complete waits for an operation, and leaves its datagram unread.
static void complete(uint64_t cookie, char *local, size_t size, uint64_t flags)
{
	message m;
	must(transfer(cookie, 0, local, size, flags | RDS_RDMA_FENCE | RDS_RDMA_NOTIFY_ME, "x"));
	must(receive(user, &m, 0));
}

// The owner makes no call after its offer, and each operation still meets its memory as it is.
static void rdma_real_memory(void)
{
	meet();
	char *region = filled('o'), *local = filled('u');
	uint64_t cookie = offer(region, 0);
	complete(cookie, local, 100, RDS_RDMA_READWRITE);
	show_runs("written", region);
	memset(region, 'n', 200);
	complete(cookie, local, 100, RDS_RDMA_READWRITE);
	show_runs("the same bytes again", region);
	complete(cookie + (300ULL << 32), local, 10, RDS_RDMA_READWRITE);
	show_runs("with an offset in the cookie", region);
	memset(region, 'r', 50);
	complete(cookie, local, 150, 0);
	show_runs("read", local);
	show("free with an offset", free_region(cookie + (300ULL << 32)));
}

static void rdma_fork(void)
{
	meet();
	char *region = filled('o');
	uint64_t cookie = offer(region, RDS_RDMA_USE_ONCE);
	if (!fork()) {
		must(transfer(cookie, 0, filled('u'), PAGE, RDS_RDMA_READWRITE | RDS_RDMA_NOTIFY_ME, "written"));
		hear("the child receives", owner, 0);
		show_status("completion");
		show_runs("the child's copy", region);
		exit(0);
	}
	reap();
	show_runs("the parent's region", region);
}

// An operation's completion comes before the answer to its datagram.
static void rdma_completion_first(void)
{
	enum { ROUNDS = 40 };
	int first = 0;
	message m;
	meet();
	char *local = filled('u');
	uint64_t cookie = offer(filled('o'), 0);
	for (int i = 0; i < ROUNDS; i++) {
		must(transfer(cookie, 0, local, 10, (i % 2 ? RDS_RDMA_READWRITE : 0) | RDS_RDMA_FENCE | RDS_RDMA_NOTIFY_ME, "ask"));
		must(receive(owner, &m, 0));
		say(owner, user, "answer");
		first += must(receive(user, &m, 0)) == 0;
		must(receive(user, &m, 0));
	}
	show("nearly always first", first >= ROUNDS - 2);
}

static void rdma_refusals(void)
{
	meet();
	char *region = filled('o');
	uint64_t cookie = 1234;
	message m;
	show("map nothing", send_map(region, 0, NULL, 0));
	show("map a bad pointer", send_map(BAD, 10, NULL, 0));
	show("map read-only memory", send_map(pages(1, PROT_READ), 10, NULL, 0));
	char *holed = pages(3, PROT_READ | PROT_WRITE);
	must(mprotect(holed + PAGE, PAGE, PROT_READ));
	show("map memory that is read-only in the middle", send_map(holed, 3 * PAGE, NULL, 0));
	show("map too much", send_map(pages(300, PROT_READ | PROT_WRITE), 300 * PAGE, NULL, 0));
	show("short free", setsockopt(owner, SOL_RDS, RDS_FREE_MR, &cookie, 8));
	show("short get", setsockopt(owner, SOL_RDS, RDS_GET_MR, &cookie, 8));
	struct rds_get_mr_args args = {{(uintptr_t)region, REGION}};
	show("get unbound", setsockopt(open_rds(), SOL_RDS, RDS_GET_MR, &args, sizeof args));
	prepare(&m, name_of(user), "x");
	attach(&m, RDS_CMSG_RDMA_DEST, &cookie, sizeof cookie);
	show("send a stranger's cookie", sendmsg(owner, &m.header, 0));
	prepare(&m, name_of(user), "x");
	attach(&m, RDS_CMSG_RDMA_ARGS, &cookie, sizeof cookie);
	show("short operation", sendmsg(owner, &m.header, 0));
	show("from a bad pointer", transfer(cookie, 0, BAD, 10, RDS_RDMA_READWRITE, "x"));
	show("into read-only memory", transfer(cookie, 0, pages(1, PROT_READ), 10, 0, "x"));
	show("empty segment", transfer(cookie, 0, region, 1, 0, "x"));
	show("over 1 MiB", transfer(cookie, 0, region, 2 << 20, 0, "x"));
}

static void rdma_get_region(void)
{
	meet();
	char *region = filled('o'), *local = filled('u');
	uint64_t cookie, second;
	struct rds_get_mr_args args = {{(uintptr_t)region, REGION}, (uintptr_t)&cookie, RDS_RDMA_USE_ONCE};
	struct rds_get_mr_for_dest_args for_dest = {.vec = args.vec, .cookie_addr = (uintptr_t)&second};
	show("get for a destination", setsockopt(owner, SOL_RDS, RDS_GET_MR_FOR_DEST, &for_dest, sizeof for_dest));
	if (show("get", setsockopt(owner, SOL_RDS, RDS_GET_MR, &args, sizeof args)) < 0)
		return;
	memset(region, 'n', 7);
	say(owner, user, "filled later");
	hear("word", user, 0);
	must(transfer(cookie, 0, local, REGION, RDS_RDMA_FENCE | RDS_RDMA_NOTIFY_ME, "read"));
	show_status("completion");
	show_runs("local", local);
	show("free the other", free_region(second));
}

static void rdma_bad_key(void)
{
	meet();
	show("write", transfer(0x7654321, 0, filled('u'), 10, RDS_RDMA_READWRITE | RDS_RDMA_NOTIFY_ME, "x"));
	show_status("completion");
}
