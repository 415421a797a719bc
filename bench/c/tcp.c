// A bare loop of blocking calls on one TCP connection, with no framing.
#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>

#include "trial.h"

static int connection;

static long check(long result) {
	if (result < 0) {
		perror("TCP");
		exit(1);
	}
	return result;
}

void open_channel(bool server, const char *ip, int port, int size) {
	(void)size;
	const struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {inet_addr(ip)}};
	connection = check(socket(AF_INET, SOCK_STREAM, 0));
	const int on = 1;
	check(setsockopt(connection, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on));
	if (server) {
		check(bind(connection, (const struct sockaddr *)&address, sizeof address));
		check(listen(connection, 1));
		ready();
		connection = check(accept(connection, NULL, NULL));
	} else {
		check(connect(connection, (const struct sockaddr *)&address, sizeof address));
		ready();
	}
}

void send_message(const char *message, int size) {
	for (long sent = 0; sent < size;)
		sent += check(send(connection, message + sent, size - sent, 0));
}

const char *receive_message(char *buf, int size) {
	for (long received = 0; received < size;) {
		long n = check(recv(connection, buf + received, size - received, 0));
		if (n == 0)
			exit(1); // the other side has failed, and says why
		received += n;
	}
	return buf;
}
