// One side of a one-way trial, on the transport that it is linked with. It follows the protocol of job.go.
//
//   PROGRAM server|client IP PORT SIZE WARM_UP_SECONDS SECONDS
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "trial.h"

enum { PAGE = 4096 };

static char *buffer;
static int message_size;

void ready(void) { puts("ready"); }

static double now(void) {
	struct timespec t;
	clock_gettime(CLOCK_MONOTONIC, &t);
	return t.tv_sec + t.tv_nsec / 1e9;
}

static void serve(void) {
	for (char kind = SWALLOW; kind != FINISHED;) {
		const char *message = receive_message(buffer, message_size);
		kind = message[0];
		if (kind != SWALLOW)
			send_message(message, message_size);
	}
	puts("{}");
}

// pour sends for a while, then waits for the echo of a message of the kind last.
static long pour(double seconds, char last) {
	long count = 0, run = 65536 / message_size > 4 ? 65536 / message_size : 4;
	buffer[0] = SWALLOW;
	double start = now();
	do {
		for (long i = 0; i < run; i++)
			send_message(buffer, message_size);
		count += run;
	} while (now() - start < seconds);
	buffer[0] = last;
	send_message(buffer, message_size);
	receive_message(buffer, message_size);
	return count;
}

int main(int argc, char **argv) {
	if (argc != 7)
		return 2;
	bool server = strcmp(argv[1], "server") == 0;
	message_size = atoi(argv[4]);
	// Some processors copy several times as slowly to a buffer that starts just beyond a page's start.
	buffer = aligned_alloc(PAGE, (message_size + PAGE - 1) / PAGE * PAGE);
	if (!buffer)
		return 1;
	memset(buffer, 1, message_size); // untouched pages would all be one page of zeros
	setlinebuf(stdout);
	open_channel(server, argv[2], atoi(argv[3]), message_size);
	if (server) {
		serve();
	} else {
		pour(atof(argv[5]), WARMED_UP);
		double start = now();
		long count = pour(atof(argv[6]), FINISHED);
		printf("{\"Rate\":%f}\n", count / (now() - start));
	}
	while (getchar() != EOF) {
	}
	return 0;
}
