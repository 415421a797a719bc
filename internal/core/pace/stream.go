package pace

import "time"

const (
	// A stream is at least streamLen records that are closer than streamGap, which
	// no exchange of requests and replies is.
	streamLen = 32
	streamGap = 500 * time.Nanosecond
	// headStart is about what a system call's wake-up would give the writer.
	headStart = 4 * time.Microsecond
)

// Stream keeps the reader of a ring from following a fast writer record by record,
// which would move the same cache lines between their cores for each.
type Stream struct {
	read uint64
	at   time.Duration
}

// CaughtUp is called when the reader has taken all that it knows of, which makes so
// many records in all. In a stream it gives the writer a head start.
func (s *Stream) CaughtUp(read uint64) {
	count := read - s.read
	if count < streamLen {
		return
	}
	now := time.Since(epoch)
	if now-s.at < time.Duration(count)*streamGap {
		for time.Since(epoch) < now+headStart { // far too short to sleep
		}
	}
	s.read, s.at = read, now
}
