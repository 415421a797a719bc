//go:build linux && !gords_portable

package verbs

import "fmt"

// Event is something that a device reports unasked: a value of enum
// ibv_event_type. Those of a queue pair end its endpoint, and are its error.
type Event uint32

// The events that callers tell apart.
const (
	CQOverrun    Event = 0
	QPFatal      Event = 1
	QPBadRequest Event = 2
	QPBadAccess  Event = 3
	DeviceFatal  Event = 8
	PortUp       Event = 9
	PortDown     Event = 10
)

var eventText = map[Event]string{
	CQOverrun:    "a completion queue overran",
	QPFatal:      "the device stopped the queue pair",
	QPBadRequest: "the peer sent an invalid request",
	QPBadAccess:  "the peer used a key, range or right that is not valid here",
	DeviceFatal:  "the device failed",
	PortUp:       "a port came up",
	PortDown:     "a port went down",
}

func (e Event) Error() string {
	if text, ok := eventText[e]; ok {
		return text
	}
	return fmt.Sprintf("device event %d", uint32(e))
}

// IsFault tells failures from changes that need no attention, such as a new GID.
func (e Event) IsFault() bool { return e <= QPBadAccess || e == DeviceFatal || e == PortDown }
