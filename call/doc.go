// Package call provides requests and replies over one RDS socket, to and from any
// number of peers.
//
//	server := call.New(socket, call.Config{Handler: handle})
//	...
//	client := call.New(other, call.Config{})
//	reply, err := client.Call(ctx, server.Addr(), "get", key)
//
// A request runs at most once, however often links break. If the error of a call
// matches [ErrNotRun], it did not run and never will. With a [HandlerError] it ran.
// With any other it may have.
//
// A call to a server that is known to be down fails at once, with the cause.
// [Endpoint.Do] has the options.
//
// Large bodies travel by RDMA, on use-once keys of the caller's memory.
package call
