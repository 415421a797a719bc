package sequence

import (
	"slices"

	"github.com/gords/gords/cong"
)

// Reason is why a datagram was acknowledged but not queued.
type Reason uint8

// The reasons, as they go on the wire.
const (
	Refused      Reason = iota + 1 // no socket takes it
	Deferred                       // its socket is full; the sender keeps it
	RemoteError                    // its RDMA operation was refused
	Answered                       // it is an atomic operation that found Value, or a write refused at that range
	Postponed                      // its operation was not carried out; the sender keeps it
	Unanswerable                   // its socket has no room for the ID of its sender
)

// Verdict gives the reason for a run of datagrams.
type Verdict struct {
	First, Last uint64
	Reason      Reason
	Value       uint64
}

// MaxVerdicts is how many runs a [Receiver] keeps for its peer.
const MaxVerdicts = 1 << 16

// Receiver is the receiving half of a connection. The zero value has seen nothing.
//
// An acknowledgement says that all up to its number was queued, except what a
// verdict before it on the same link excluded. So verdicts are kept, and told
// again on each link, until the sender confirms an acknowledgement past them.
type Receiver struct {
	// Deferred is the ports that take nothing from the connection until it resumes.
	Deferred cong.Map
	// Generation names the sender's process, if its probes do.
	Generation uint32

	last     uint64
	verdicts []Verdict
	told     int // how many of verdicts went out on this link
}

// Last returns the number of the newest accepted frame.
func (r *Receiver) Last() uint64 { return r.last }

// Accept reports whether a frame is new, and records it if so. Only one that
// mayRepeat is filtered: any other sets the number, even backwards.
func (r *Receiver) Accept(seq uint64, mayRepeat bool) bool {
	if seq <= r.last && mayRepeat {
		return false
	}
	r.last = seq
	return true
}

// Saturated reports whether there may be no room for another verdict.
func (r *Receiver) Saturated() bool { return len(r.verdicts) >= MaxVerdicts }

// Reject passes a verdict on the frame that was accepted last. A run never spans
// a gap, whose number may be that of a silent read that succeeded.
func (r *Receiver) Reject(reason Reason) {
	if n := len(r.verdicts); n > r.told {
		if v := &r.verdicts[n-1]; v.Reason == reason && v.Last+1 == r.last {
			v.Last = r.last
			return
		}
	}
	r.verdicts = append(r.verdicts, Verdict{First: r.last, Last: r.last, Reason: reason})
}

// Answer keeps the result of the frame that was accepted last as it would a
// verdict, so that the sender gets it whatever becomes of the link.
func (r *Receiver) Answer(value uint64) {
	r.verdicts = append(r.verdicts, Verdict{r.last, r.last, Answered, value})
}

// Tell returns the verdicts that must go out before the next acknowledgement.
func (r *Receiver) Tell() []Verdict {
	untold := r.verdicts[r.told:]
	r.told = len(r.verdicts)
	return untold
}

// Relink makes all verdicts untold.
func (r *Receiver) Relink() { r.told = 0 }

// Confirm forgets the verdicts that the sender has acted on, given the highest
// acknowledgement that it has seen.
func (r *Receiver) Confirm(ack uint64) {
	n := 0
	for n < len(r.verdicts) && r.verdicts[n].Last <= ack {
		n++
	}
	r.verdicts = slices.Delete(r.verdicts, 0, n)
	r.told = max(0, r.told-n)
}
