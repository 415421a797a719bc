// Package examples holds small programs that use gords. With no arguments, each
// runs all its ends on this machine:
//
//	go run ./examples/hello        one datagram, and proof that it arrived
//	go run ./examples/echo         a server written for UDP, moved to RDS
//	go run ./examples/batch        many datagrams for each call
//	go run ./examples/kv           a key-value store, with calls
//	go run ./examples/counter      a shared counter, with remote atomics
//
// Those five also run on two hosts:
//
//	go run ./examples/echo -listen :4000        on 10.0.0.1
//	go run ./examples/echo -to 10.0.0.1:4000    on the other
//
// A server runs until you stop it, except that of batch, which exits after one client.
//
// The next three stage faults among several nodes, so they stay on one machine.
// They use 127.0.0.1 to 127.0.0.3, unless you choose other addresses (see -h).
// macOS has only the first, so add aliases there:
//
//	go run ./examples/blockserver  RDMA with use-once keys
//	go run ./examples/publisher    a server whose clients leave or stop reading
//	go run ./examples/replicas     calls that go on while replicas stop, die and restart
package examples
