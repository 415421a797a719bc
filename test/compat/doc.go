//go:build linux && !gords_portable

// Package compat runs the commands of the last release against today's: as
// peers, as tools, and as programs that the other's rdsd refuses. It builds them from the repository's
// history, so it runs only when asked:
//
//	go test ./test/compat -compat
package compat
