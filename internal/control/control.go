// Package control is the socket through which other processes reach a node: to
// read its state, reset a link, or attach a socket.
//
// It is an abstract Unix socket named after the node's address, so it needs no
// configuration, leaves no file behind and is private to its network namespace.
// A conversation is three lines of JSON: the node's greeting, one request, and
// the reply. docs/control-socket.md is the reference.
package control

import (
	"strconv"
	"strings"
	"unicode/utf8"
)

// DirEnv names a directory with the sockets of an rdsd. The operator chose it,
// so whoever listens there is trusted.
const DirEnv = "GORDS_CONTROL_DIR"

// Settings are those of a node, as short texts by name. A caller compares them with
// what it needs before it attaches.
type Settings map[string]string

// Printable replaces with '?' whatever in another process's text is not a
// visible character or a space.
func Printable(text string) string {
	return strings.Map(func(r rune) rune {
		if strconv.IsPrint(r) && r != utf8.RuneError {
			return r
		}
		return '?'
	}, text)
}
