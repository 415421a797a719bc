// Cases that are aimed at the preloaded library.

// No call that does not wait may fail with EINTR, whatever its descriptor.
static void calls_under_signals(void)
{
	int rds = bound(here), udp = must(socket(AF_INET, SOCK_DGRAM | SOCK_NONBLOCK, 0)), interrupted = 0;
	int file = must(fcntl(must(memfd_create("file", 0)), F_DUPFD, 900));
	char byte;
	must(bind_to(udp, at(here, 0)));
	must(fcntl(rds, F_SETFL, O_NONBLOCK));
	interrupt_every(500, ignore, 0);
#define TRY(call) interrupted += (call) < 0 && errno == EINTR
	for (int i = 0; i < 2000; i++) {
		TRY(write(file, "x", 1));
		TRY(dup2(file, 901));
		TRY(send_to(udp, name_of(udp), "x", 1, 0));
		TRY(recv(udp, &byte, 1, 0));
		TRY(get(rds, SOL_RDS, RDS_RECVERR));
		TRY(recv(rds, &byte, 1, MSG_PEEK));
	}
	interrupt_every(0, ignore, 0);
	show("interrupted", interrupted);
}
