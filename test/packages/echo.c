// A program for the kernel's RDS. It fails unless the library of rds-run has
// its calls, and 1,000 datagrams arrive unchanged.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <dlfcn.h>
#include <err.h>
#include <string.h>
#include <sys/socket.h>

static int bound(const struct sockaddr_in *address)
{
	int fd = socket(AF_RDS, SOCK_SEQPACKET, 0);
	if (fd < 0 || bind(fd, (const struct sockaddr *)address, sizeof *address) < 0)
		err(1, "bind");
	return fd;
}

int main(void)
{
	Dl_info library;
	if (!dladdr(dlsym(RTLD_DEFAULT, "sendto"), &library) || strcmp(library.dli_fname, "/usr/lib/gords/librds-run.so") != 0)
		errx(1, "sendto is not that of the package's library");

	const struct sockaddr_in from = {AF_INET, htons(4001), {htonl(INADDR_LOOPBACK)}, {0}};
	const struct sockaddr_in to = {AF_INET, htons(4002), {htonl(INADDR_LOOPBACK + 1)}, {0}};
	int sender = bound(&from), receiver = bound(&to);
	for (int sent = 0; sent < 1000; sent++) {
		int received;
		if (sendto(sender, &sent, sizeof sent, 0, (const struct sockaddr *)&to, sizeof to) < 0)
			err(1, "send");
		if (recv(receiver, &received, sizeof received, 0) != sizeof received || received != sent)
			errx(1, "datagram %d is wrong", sent);
	}
	return 0;
}
