package session

import (
	"syscall"

	"github.com/gords/gords/internal/syserr"
	"github.com/gords/gords/rds"
)

var (
	// ErrNotOpened fails an exchange that the peer surely never took up, because its
	// session had ended. It may be opened again on a new session.
	ErrNotOpened = syserr.New(syscall.ECONNRESET, "the peer closed its socket")
	// ErrStillSending ends the wait for a [Delivery], but not the delivery.
	ErrStillSending = syserr.New(syscall.ETIMEDOUT,
		"the peer is silent, and has not confirmed all that was sent; delivery goes on for as long as this process lives")

	errRefused     = syserr.New(syscall.ECONNREFUSED, "connection refused: no socket is bound to that port")
	errForeign     = syserr.New(syscall.ECONNREFUSED, "connection refused: the socket there speaks another protocol or version")
	errClosing     = syserr.New(syscall.ECONNREFUSED, "connection refused: the endpoint there is closing or restarting")
	errCrowded     = syserr.New(syscall.ECONNREFUSED, "connection refused: the endpoint there has its limit of peers")
	errReset       = syserr.New(syscall.ECONNRESET, "connection reset: the peer closed its socket, restarted or gave up on us")
	errLost        = syserr.New(syscall.ECONNRESET, "connection reset: datagrams were lost when a node restarted")
	errRestarted   = syserr.New(syscall.ECONNRESET, "connection reset: this host's rdsd has restarted")
	errOtherHolder = syserr.New(syscall.ECONNRESET, "connection reset: the peer now has a certificate with other names")
	errSilent      = syserr.New(syscall.ETIMEDOUT, "the peer has been silent for the whole of Config.Timeout; check that it runs")
	errNotRead     = syserr.New(syscall.ENOBUFS, "the peer keeps sending but does not read its socket")
)

// aliasError ends a dial of an address that the node spells otherwise.
type aliasError struct{ addr rds.Addr }

func (e aliasError) Error() string { return "the peer is known as " + e.addr.String() }
