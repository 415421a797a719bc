//go:build linux && !gords_portable

package control

import (
	"bufio"
	"encoding/json"
	"errors"
	"io"
	"net/netip"
	"syscall"

	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/syserr"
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

	Binding
}

// Binding is what a process asks for when it attaches. [Attach] sets IP and Process.
type Binding struct {
	IP netip.Addr `json:"ip,omitzero"`
	// Port is 0 for a free one.
	Port uint16 `json:"port,omitempty"`
	// RefuseIDs keeps datagrams whose source has an ID from the port.
	RefuseIDs bool `json:"refuse_ids,omitempty"`
	// Layout is the version of the shared memory.
	Layout  int     `json:"layout,omitempty"`
	Process Process `json:"process,omitzero"`
}

// reply is also the greeting, which has no result.
type reply[T any] struct {
	Version  int           `json:"version"`
	Error    *syserr.Error `json:"error,omitempty"`
	Result   T             `json:"result,omitzero"`
	Owners   Owners        `json:"owners,omitempty"`
	Settings Settings      `json:"settings,omitempty"` // only in the greeting
}

func greeting(refusal error, settings Settings) []byte {
	if refusal != nil {
		settings = nil
	}
	line, _ := json.Marshal(reply[nothing]{Version: version, Error: asError(refusal), Settings: settings}) // it holds nothing that could fail
	return append(line, '\n')
}

type nothing struct{}

type attached struct {
	Port uint16     `json:"port"`
	ID   address.ID `json:"id,omitzero"`
}

// asError returns the form in which err travels.
func asError(err error) *syserr.Error {
	if err == nil {
		return nil
	}
	e := &syserr.Error{Errno: syscall.EIO, Text: err.Error()}
	errors.As(err, &e.Errno)
	return e
}

// readLine returns io.EOF only if the stream ends before the line's first byte.
func readLine(r *bufio.Reader, limit int) ([]byte, error) {
	var line []byte
	for {
		part, err := r.ReadSlice('\n')
		line = append(line, part...)
		switch {
		case len(line) > limit:
			return nil, syserr.Errorf(syscall.EMSGSIZE, "a control message is longer than %d bytes", limit)
		case errors.Is(err, io.EOF) && len(line) > 0:
			return nil, io.ErrUnexpectedEOF
		case !errors.Is(err, bufio.ErrBufferFull):
			return line, err
		}
	}
}

func parseRequest(line []byte) (request, error) {
	var r request
	if err := json.Unmarshal(line, &r); err != nil {
		return r, syserr.Errorf(syscall.EINVAL, "the request is not one line of valid JSON: %v", err)
	}
	if r.Version != version {
		return r, syserr.Errorf(syscall.EPROTONOSUPPORT, "the request has version %d and this node speaks %d; use tools of its release",
			r.Version, version)
	}
	return r, nil
}
