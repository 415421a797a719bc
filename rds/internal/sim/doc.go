// Package sim tests the real engine on a simulated network, in virtual time. It
// holds tests only; docs/testing.md says how to run them.
//
// One goroutine, the driver, makes all choices from a seed: which call starts,
// which bytes cross which link, which fault strikes and how much time passes.
// The checker sees only what programs can: results of calls, memory, counters
// and state snapshots.
package sim
