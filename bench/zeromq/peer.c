// One side of a ZeroMQ trial. It follows the protocol of job.go.
//
//   peer server|client ENDPOINT "round trip"|"one way" SIZE WARM_UP_SECONDS SECONDS
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#define ZMQ_BUILD_DRAFT_API
#include <zmq.h>

enum { SWALLOW, ECHO, WARMED_UP, FINISHED };

static void *pair;
static char *buf;
static int size;

static void check(int result) {
	if (result < 0) {
		fprintf(stderr, "%s\n", zmq_strerror(zmq_errno()));
		exit(1);
	}
}

static double now(void) {
	struct timespec t;
	clock_gettime(CLOCK_MONOTONIC, &t);
	return t.tv_sec + t.tv_nsec / 1e9;
}

static void exchange(char kind) {
	buf[0] = kind;
	check(zmq_send(pair, buf, size, 0));
	check(zmq_recv(pair, buf, size, 0));
	buf[0] = SWALLOW;
}

// The server looks at each message where ZeroMQ put it, with no copy.
static void serve(void) {
	zmq_msg_t message;
	zmq_msg_init(&message);
	for (char kind = SWALLOW; kind != FINISHED;) {
		check(zmq_msg_recv(&message, pair, 0));
		kind = *(char *)zmq_msg_data(&message);
		if (kind != SWALLOW)
			check(zmq_msg_send(&message, pair, 0));
	}
	puts("{}");
}

static int ascending(const void *a, const void *b) {
	double x = *(const double *)a, y = *(const double *)b;
	return (x > y) - (x < y);
}

static void time_round_trips(double warm_up, double seconds) {
	for (double start = now(); now() - start < warm_up;)
		exchange(ECHO);
	size_t count = 0, room = seconds * 1e6 + 1;
	double *times = calloc(room, sizeof *times), start = now(), last = start;
	while (last - start < seconds && count < room) {
		exchange(ECHO);
		double t = now();
		times[count++] = t - last;
		last = t;
	}
	exchange(FINISHED);
	qsort(times, count, sizeof *times, ascending);
	printf("{\"Micros\":%f,\"P99\":%f}\n", (last - start) / count * 1e6, times[count * 99 / 100] * 1e6);
}

static long pour(double seconds, char last) {
	long count = 0, run = 65536 / size > 4 ? 65536 / size : 4;
	for (double start = now(); now() - start < seconds; count += run)
		for (long i = 0; i < run; i++)
			check(zmq_send(pair, buf, size, 0));
	exchange(last);
	return count;
}

static void set(int option, int value) { zmq_setsockopt(pair, option, &value, sizeof value); }

int main(int argc, char **argv) {
	if (argc != 7)
		return 2;
	int server = strcmp(argv[1], "server") == 0;
	double warm_up = atof(argv[5]), seconds = atof(argv[6]);
	size = atoi(argv[4]);
	buf = calloc(1, size);
	pair = zmq_socket(zmq_ctx_new(), ZMQ_PAIR);

	// Queues of at least 4 MiB, and no shorter than the default.
	int depth = (4 << 20) / size > 1000 ? (4 << 20) / size : 1000;
	set(ZMQ_SNDHWM, depth);
	set(ZMQ_RCVHWM, depth);
	// A library built without the draft API refuses these, and keeps 8 KiB.
	set(ZMQ_IN_BATCH_SIZE, 256 << 10);
	set(ZMQ_OUT_BATCH_SIZE, 256 << 10);

	check(server ? zmq_bind(pair, argv[2]) : zmq_connect(pair, argv[2]));
	setlinebuf(stdout);
	puts("ready");
	if (server) {
		serve();
	} else if (strcmp(argv[3], "round trip") == 0) {
		time_round_trips(warm_up, seconds);
	} else {
		pour(warm_up, WARMED_UP);
		double start = now();
		long count = pour(seconds, FINISHED);
		printf("{\"Rate\":%f}\n", count / (now() - start));
	}
	while (getchar() != EOF) {
	}
	return 0;
}
