// Package soak holds the tests of endurance: many nodes, all to all, through
// link resets and dead, stopped or idle processes, and two nodes on a damaged network.
//
//	go test ./test/soak -v -run AllToAll -nodes 50 -duration 10m -timeout 0
//	go test ./test/soak -v -run AllToAll -nodes 200 -duration 0
//	go test ./test/soak -v -run Outages -nodes 200 -rate 4000 -duration 10m -timeout 0
package soak
