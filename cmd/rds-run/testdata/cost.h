// Cases for benchmarks, which repeat a call on something that is not RDS. Each
// prints how many nanoseconds its $CALLS calls took.

static long nanoseconds(void)
{
	struct timespec now;
	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000000000 + now.tv_nsec;
}

// repeat holds an RDS socket if there are any, since a trap then costs the most.
#define repeat(call) \
	socket(AF_RDS, SOCK_SEQPACKET, 0); \
	long start = nanoseconds(); \
	for (long left = atol(getenv("CALLS")); left > 0; left--) \
		call; \
	printf("%ld\n", nanoseconds() - start)

static int empty_udp(void) { return must(socket(AF_INET, SOCK_DGRAM | SOCK_NONBLOCK, 0)); }

static void repeat_read(void)
{
	int fd = empty_udp();
	repeat(read(fd, &(char){0}, 1));
}

static void repeat_recv(void)
{
	int fd = empty_udp();
	repeat(recv(fd, &(char){0}, 1, 0));
}
