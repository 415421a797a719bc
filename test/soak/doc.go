// Package soak holds the tests of endurance: many nodes, all to all, through
// link resets and killed processes, and two nodes on a damaged network.
//
//	go test ./test/soak -v -run AllToAll -nodes 50 -duration 10m -timeout 0
//	go test ./test/soak -v -run AllToAll -nodes 200 -duration 0
package soak
