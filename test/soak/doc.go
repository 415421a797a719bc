//go:build linux && !gords_portable

// Package soak holds the tests of endurance: many nodes, all to all, through
// link resets and dead, stopped or idle processes, two nodes on a damaged network, and
// a server whose clients come and go.
//
//	go test ./test/soak -v -run AllToAll -nodes 50 -duration 10m -timeout 0
//	go test ./test/soak -v -run AllToAll -nodes 200 -duration 0
//	go test ./test/soak -v -run Outages -nodes 200 -rate 4000 -duration 10m -timeout 0
//	go test ./test/soak -v -run Clients -clients 100000 -timeout 0
package soak
