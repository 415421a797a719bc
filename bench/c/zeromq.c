// A pair of ZeroMQ sockets.
#include <stdio.h>
#include <stdlib.h>
#define ZMQ_BUILD_DRAFT_API
#include <zmq.h>

#include "trial.h"

static void *pair;
static zmq_msg_t received;

static void check(int result) {
	if (result < 0) {
		fprintf(stderr, "%s\n", zmq_strerror(zmq_errno()));
		exit(1);
	}
}

static void set(int option, int value) { zmq_setsockopt(pair, option, &value, sizeof value); }

void open_channel(bool server, const char *ip, int port, int size) {
	pair = zmq_socket(zmq_ctx_new(), ZMQ_PAIR);
	zmq_msg_init(&received);

	// Queues of at least 4 MiB, and no shorter than the default.
	int depth = (4 << 20) / size > 1000 ? (4 << 20) / size : 1000;
	set(ZMQ_SNDHWM, depth);
	set(ZMQ_RCVHWM, depth);
	// A library built without the draft API refuses these, and keeps 8 KiB.
	set(ZMQ_IN_BATCH_SIZE, 256 << 10);
	set(ZMQ_OUT_BATCH_SIZE, 256 << 10);

	char endpoint[64];
	snprintf(endpoint, sizeof endpoint, "tcp://%s:%d", ip, port);
	check(server ? zmq_bind(pair, endpoint) : zmq_connect(pair, endpoint));
	ready();
}

void send_message(const char *message, int size) { check(zmq_send(pair, message, size, 0)); }

// The message stays where ZeroMQ put it, with no copy.
const char *receive_message(char *buf, int size) {
	(void)buf;
	(void)size;
	check(zmq_msg_recv(&received, pair, 0));
	return zmq_msg_data(&received);
}
