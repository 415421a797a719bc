// Package sim tests the engine on a simulated network, in virtual time. It holds
// tests only; docs/testing.md says how to run them.
//
// One goroutine, the driver, makes all choices from a seed: which call starts,
// which bytes cross which link, which fault strikes and how much time passes.
// The checker sees only what programs can: results of calls, memory, counters
// and state snapshots.
//
// The driver and the checker serve two simulations, which differ in their scheduler.
// One runs whole engines on Go's. In the other the driver also gives every turn, to
// the engine's parts from its peers down, so that a seed repeats (loop*_test.go).
package sim
