// Package examples holds small programs that use gords. Each runs as it is,
// with all its nodes in one process on loopback addresses:
//
//	go run ./examples/hello        one datagram, and proof that it arrived
//	go run ./examples/echo         a server written for UDP, moved to RDS
//	go run ./examples/batch        many datagrams for each call
//	go run ./examples/blockserver  RDMA with use-once keys
//	go run ./examples/counter      a shared counter, with remote atomics
//	go run ./examples/kv           a key-value store, with calls
//	go run ./examples/publisher    a server whose clients leave or stop reading
//
// This one starts processes of its own:
//
//	go run ./examples/replicas     calls that go on while replicas stop, die and restart
package examples
