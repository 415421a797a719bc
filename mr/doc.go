// Package mr keeps the memory regions that a node has opened to its peers.
package mr
