// A program for the kernel's AF_RDS, which runs one conformance case:
//
//	conformance CASE HERE THERE NOWHERE HERE6
#include "check.h"
#include "cost.h"
#include "library.h"
#include "rdma.h"
#include "rdma_atomic.h"
#include "sharing.h"
#include "sockets.h"
#include "waiting.h"

#define CASE(name) {#name, name}

static const struct {
	const char *name;
	void (*run)(void);
} cases[] = {
	CASE(opening), CASE(binding), CASE(connecting), CASE(datagrams), CASE(bad_arguments), CASE(batches),
	CASE(read_and_write), CASE(ipv6), CASE(options), CASE(timestamps), CASE(zero_copy), CASE(info),
	CASE(readiness), CASE(full_buffer), CASE(congestion), CASE(edges), CASE(poll_for_congestion),
	CASE(blocking), CASE(files_under_signals),
	CASE(duplicates), CASE(burst_on_a_copy), CASE(fork_and_exec), CASE(inherited), CASE(passing), CASE(threads), CASE(many_sockets),
	CASE(fetching), CASE(other_sockets), CASE(first_thread_ends),
	CASE(rdma_write), CASE(rdma_read), CASE(rdma_reuse), CASE(rdma_fork), CASE(rdma_refusals), CASE(rdma_get_region),
	CASE(rdma_real_memory), CASE(rdma_completion_first), CASE(rdma_bad_key), CASE(atomic_refusals), CASE(atomics),
	CASE(send_under_signals), CASE(receive_under_signals), CASE(repeat_read), CASE(repeat_recv),
	CASE(calls_under_signals), CASE(queued_forms), CASE(queued_congestion), CASE(crowd), CASE(killed_in_calls),
	CASE(copied_in_calls), CASE(without_the_supervisor), CASE(dying_half_way), CASE(copied_while_stopped),
};

int main(int argc, char **argv)
{
	setlinebuf(stdout);
	for (size_t i = 0; argc == 6 && i < LENGTH(cases); i++)
		if (!strcmp(argv[1], cases[i].name)) {
			program = argv[0], here = argv[2], there = argv[3], nowhere = argv[4], here6 = argv[5];
			cases[i].run();
			return 0;
		}
	fputs("usage: conformance CASE HERE THERE NOWHERE HERE6\n", stderr);
	return 2;
}
