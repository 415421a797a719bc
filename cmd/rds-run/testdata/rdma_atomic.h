// Cases on atomic operations.

static uint64_t old_value;

static struct rds_atomic_args atomic_on(uint64_t cookie, uint64_t a, uint64_t b, uint64_t c, uint64_t d)
{
	return (struct rds_atomic_args){cookie, (uintptr_t)&old_value, 8, .m_cswp = {a, b, c, d}, RDS_RDMA_NOTIFY_ME, 42};
}

static void prepare_atomic(message *m, int type, struct rds_atomic_args args, const char *text)
{
	prepare(m, name_of(owner), text);
	attach(m, type, &args, sizeof args);
}

static long send_atomic(int type, struct rds_atomic_args args, const char *text)
{
	message m;
	prepare_atomic(&m, type, args, text);
	return sendmsg(user, &m.header, 0);
}

static void atomic_refusals(void)
{
	meet();
	struct rds_atomic_args good = atomic_on(1234, 1, 0, 0, 0), args = good;
	message m;
	prepare(&m, name_of(owner), "x");
	attach(&m, RDS_CMSG_ATOMIC_FADD, &good, 56);
	show("short", sendmsg(user, &m.header, 0));
	args.local_addr++;
	show("misaligned result", send_atomic(RDS_CMSG_ATOMIC_FADD, args, "x"));
	args.local_addr = (uintptr_t)BAD;
	show("result at a bad pointer", send_atomic(RDS_CMSG_ATOMIC_CSWP, args, "x"));
	args.local_addr = (uintptr_t)pages(1, PROT_READ);
	show("result in read-only memory", send_atomic(RDS_CMSG_MASKED_ATOMIC_FADD, args, "x"));
	prepare_atomic(&m, RDS_CMSG_ATOMIC_FADD, good, "x");
	attach(&m, RDS_CMSG_MASKED_ATOMIC_CSWP, &good, sizeof good);
	show("two", sendmsg(user, &m.header, 0));
	prepare_atomic(&m, RDS_CMSG_ATOMIC_FADD, good, "x");
	attach(&m, RDS_CMSG_RDMA_DEST, &good.cookie, sizeof good.cookie);
	show("with a cookie", sendmsg(user, &m.header, 0));
}

// show_outcome waits for an atomic's datagram and for its completion.
static void show_outcome(const char *what, long sent, const uint64_t *word)
{
	message m;
	must(sent);
	must(receive(owner, &m, 0));
	must(receive(user, &m, 0));
	struct rds_rdma_notify *done = find(&m, SOL_RDS, RDS_CMSG_RDMA_STATUS);
	printf("%s: status %d, was %#lx, is %#lx\n", what, done->status, old_value, *word);
}

static void atomics(void)
{
	meet();
	uint64_t words[2] = {0, 100}, *word = &words[1], cookie, written = 0x500;
	message m;
	must(send_map(words, sizeof words, &cookie, 0));
	must(receive(user, &m, 0));
#define TRY(what, type, a, b, c, d) show_outcome(what, send_atomic(RDS_CMSG_##type, atomic_on(cookie, a, b, c, d), "x"), word)
	TRY("add", ATOMIC_FADD, 5, 0, 0, 0);
	TRY("swap that misses", ATOMIC_CSWP, 100, 1, 0, 0);
	TRY("swap", ATOMIC_CSWP, 105, 0x01ff80ff, 0, 0);
	TRY("add in fields", MASKED_ATOMIC_FADD, 0x01018001, 0x80808080, 0, 0);
	TRY("masked swap that misses", MASKED_ATOMIC_CSWP, 0x03000011, 0xabcd, 0xff000000, 0xff);
	TRY("masked swap", MASKED_ATOMIC_CSWP, 0x02000011, 0xabcd, 0xff000000, 0xff);
	*word = 7;
	say(owner, user, "stored");
	must(receive(user, &m, 0));
	TRY("after the owner's store", ATOMIC_FADD, 1, 0, 0, 0);

	struct rds_atomic_args one = atomic_on(cookie, 1, 0, 0, 0);
	struct rds_iovec local = {(uintptr_t)&written, 8};
	prepare_atomic(&m, RDS_CMSG_ATOMIC_FADD, one, "x");
	attach(&m, RDS_CMSG_RDMA_ARGS, &(struct rds_rdma_args){cookie, {8, 8}, (uintptr_t)&local, 1, RDS_RDMA_READWRITE}, 56);
	show_outcome("after a write", sendmsg(user, &m.header, 0), word);

	one.flags = RDS_RDMA_SILENT;
	for (int i = 0; i < 100; i++)
		must(send_atomic(RDS_CMSG_ATOMIC_FADD, one, ""));
	say(user, owner, "plain");
	hear("after silent ones", owner, 0);
	show("sum", *word);

	must(send_atomic(RDS_CMSG_ATOMIC_FADD, atomic_on(cookie ^ 0x55555555, 1, 0, 0, 0), "x"));
	show_status("completion");
	hear("datagram of a refused one", owner, MSG_DONTWAIT);
}
