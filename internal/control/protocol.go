// Package control is the socket through which other processes reach a node: to
// read its state, reset a link, or attach a socket.
//
// It is an abstract Unix socket named after the node's address, so it needs no
// configuration, leaves no file behind and is private to its network namespace.
// A conversation is three lines of JSON: the node's greeting, one request, and
// the reply. docs/control-socket.md is the reference.
package control

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"strconv"
	"strings"
	"syscall"
	"unicode/utf8"
)

// version is the highest protocol version that this build speaks, and so far the only one.
const version = 1

const (
	maxRequest = 4 << 10
	// maxReply has room for several million regions.
	maxReply = 512 << 20
)

// The operations.
const (
	opState  = "state"
	opReset  = "reset"
	opReload = "reload"
	opAttach = "attach"
)

type request struct {
	Version int    `json:"version"`
	Op      string `json:"op"`

	Query json.RawMessage `json:"query,omitempty"`

	Peer netip.Addr `json:"peer,omitzero"`
	TOS  uint8      `json:"tos,omitempty"`

	Port    uint16  `json:"port,omitempty"`
	Layout  int     `json:"layout,omitempty"`
	Process Process `json:"process,omitzero"`
}

// reply is also the greeting, which has no result.
type reply[T any] struct {
	Version  int      `json:"version"`
	Error    *Error   `json:"error,omitempty"`
	Result   T        `json:"result,omitzero"`
	Owners   Owners   `json:"owners,omitempty"`
	Settings Settings `json:"settings,omitempty"` // only in the greeting
}

// Settings are those of a node, as short texts by name. A caller compares them with
// what it needs before it attaches.
type Settings map[string]string

func greeting(refusal *Error, settings Settings) []byte {
	if refusal != nil {
		settings = nil
	}
	line, _ := json.Marshal(reply[nothing]{Version: version, Error: refusal, Settings: settings}) // it holds nothing that could fail
	return append(line, '\n')
}

type nothing struct{}

type attached struct {
	Port uint16 `json:"port"`
}

// Error is a node's refusal. It matches its errno.
type Error struct {
	Errno syscall.Errno `json:"errno"`
	Text  string        `json:"text"`
}

func errorf(errno syscall.Errno, format string, args ...any) *Error {
	return &Error{errno, fmt.Sprintf(format, args...)}
}

// Error returns the text without anything that a terminal would act on.
func (e *Error) Error() string { return Printable(e.Text) }

// Unwrap returns the errno.
func (e *Error) Unwrap() error { return e.Errno }

func asError(err error) *Error {
	if err == nil {
		return nil
	}
	e := &Error{syscall.EIO, err.Error()}
	errors.As(err, &e.Errno)
	return e
}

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

// readLine returns io.EOF only if the stream ends before the line's first byte.
func readLine(r *bufio.Reader, limit int) ([]byte, error) {
	var line []byte
	for {
		part, err := r.ReadSlice('\n')
		line = append(line, part...)
		switch {
		case len(line) > limit:
			return nil, errorf(syscall.EMSGSIZE, "a control message is longer than %d bytes", limit)
		case errors.Is(err, io.EOF) && len(line) > 0:
			return nil, io.ErrUnexpectedEOF
		case !errors.Is(err, bufio.ErrBufferFull):
			return line, err
		}
	}
}

func parseRequest(line []byte) (request, *Error) {
	var r request
	if err := json.Unmarshal(line, &r); err != nil {
		return r, errorf(syscall.EINVAL, "the request is not one line of valid JSON: %v", err)
	}
	if r.Version != version {
		return r, errorf(syscall.EPROTONOSUPPORT, "the request has version %d and this node speaks %d; use tools of its release",
			r.Version, version)
	}
	return r, nil
}
