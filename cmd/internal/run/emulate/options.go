//go:build linux && !gords_portable

package emulate

import (
	"cmp"
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/cmd/internal/run/preload"
	"github.com/gords/gords/rds"
)

// Options and ioctls of linux/rds.h.
const (
	optCancelSentTo = 1
	optGetMR        = 2
	optFreeMR       = 3
	optRecvErr      = 5
	optCongMonitor  = 6
	optGetMRForDest = 7
	optTransport    = 8
	optLatency      = 10

	ioctlSetTOS      = unix.SIOCPROTOPRIVATE
	ioctlGetTOS      = unix.SIOCPROTOPRIVATE + 1
	ioctlLastPrivate = unix.SIOCPROTOPRIVATE + 15
)

// The values of SO_RDS_TRANSPORT.
const (
	transportNone     = -1
	transportRDMA     = 0
	transportTCP      = 2
	transportLoopback = 3
)

// maxPortBuffer is the most that a port takes as the size of a buffer.
const maxPortBuffer = 1 << 30

// options are the settings of a socket.
type options struct {
	// The buffers are limits in bytes, which is half of what the program reads back.
	sendBuffer, receiveBuffer   int
	sendTimeout, receiveTimeout time.Duration
	// deducted is the part of the receive buffer that the library's queue takes up.
	deducted int
	// timestamp is the option that turned timestamps on, or 0.
	timestamp int
	// trace is struct rds_rx_trace_so.
	trace     [4]byte
	transport int
	tos       uint8

	monitor, reportErrors, zeroCopy bool
	// timed says that the port must record when datagrams arrive.
	timed bool
}

// newOptions takes the host's defaults from the program's end of a new descriptor.
func newOptions(theirs int) options {
	return options{sendBuffer: bufferOf(theirs, unix.SO_SNDBUF), receiveBuffer: bufferOf(theirs, unix.SO_RCVBUF), transport: transportNone}
}

func bufferOf(fd, option int) int {
	doubled, _ := unix.GetsockoptInt(fd, unix.SOL_SOCKET, option) // cannot fail on a socket
	return doubled / 2
}

// apply passes the options on to a port, if there is one yet.
func (o *options) apply(port *rds.Socket) error {
	if port == nil {
		return nil
	}
	return cmp.Or(
		port.SetWriteBuffer(min(2*o.sendBuffer, maxPortBuffer)), // one destination gets half
		port.SetReadBuffer(o.portReadBuffer()),
		port.SetTimestamps(o.timed),
		port.SetTOS(o.tos),
	)
}

func (o *options) portReadBuffer() int { return min(max(o.receiveBuffer-o.deducted, 1), maxPortBuffer) }

// optionValue is the argument of setsockopt.
type optionValue struct {
	*call
	addr uint64
	size int
}

// exactly reads a value that must have the given size.
func (v optionValue) exactly(size int) ([]byte, error) {
	if v.size != size {
		return nil, unix.EINVAL
	}
	return v.argument(v.addr, size)
}

// integer reads an int from the start of the value.
func (v optionValue) integer() (int, error) {
	if v.size < 4 {
		return 0, unix.EINVAL
	}
	b, err := v.argument(v.addr, 4)
	return int(int32(native.Uint32(b))), err
}

func (v optionValue) storeIn(flag *bool) error {
	n, err := v.integer()
	if err == nil {
		*flag = n != 0
	}
	return err
}

func (s *socket) setsockopt(c *call) (int, error) {
	switch level, option, v := c.Int(1), c.Int(2), (optionValue{c, c.Arg(3), c.Int(4)}); {
	case v.size < 0:
		return 0, unix.EINVAL
	case level == unix.SOL_SOCKET:
		return 0, s.setGeneral(option, v)
	case level == unix.SOL_RDS:
		return 0, s.setRDS(option, v)
	}
	return 0, s.unknownOption(c)
}

func (s *socket) unknownOption(c *call) error {
	return s.emulator.unsupported(unix.ENOPROTOOPT, fmt.Sprintf("option %d of level %d", c.Int(2), c.Int(1)))
}

// setGeneral leaves it to the kernel to judge and to keep the options of all
// sockets, and records those that matter to RDS.
func (s *socket) setGeneral(option int, v optionValue) error {
	switch option {
	case unix.SO_ZEROCOPY:
		if n, err := v.integer(); err != nil || n>>1 != 0 {
			return cmp.Or(err, error(unix.EINVAL))
		}
		return v.storeIn(&s.zeroCopy)
	case unix.SO_SNDBUFFORCE, unix.SO_RCVBUFFORCE:
		caller, err := v.Identity()
		if shared, _ := v.SharesNamespace("user"); err != nil || !shared || caller.Capabilities&(1<<unix.CAP_NET_ADMIN) == 0 {
			return unix.EPERM
		}
	case unix.SO_SNDBUF, unix.SO_RCVBUF, unix.SO_TIMESTAMP_OLD, unix.SO_TIMESTAMP_NEW,
		unix.SO_SNDTIMEO_OLD, unix.SO_SNDTIMEO_NEW, unix.SO_RCVTIMEO_OLD, unix.SO_RCVTIMEO_NEW:
	default:
		return errPass
	}
	value, err := v.argument(v.addr, min(v.size, 16))
	if err != nil {
		return err
	}
	theirs, err := v.borrow(&s.descriptor)
	if err != nil { // any socket can judge the value
		if theirs, err = unix.Socket(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0); err != nil {
			return err
		}
		defer unix.Close(theirs)
	}
	if err := unix.SetsockoptString(theirs, unix.SOL_SOCKET, option, string(value)); err != nil {
		return err
	}
	switch option {
	case unix.SO_SNDBUF, unix.SO_SNDBUFFORCE:
		s.sendBuffer = bufferOf(theirs, unix.SO_SNDBUF)
		if v.borrowed >= 0 {
			s.setWritable(theirs, !s.unwritable)
		}
	case unix.SO_RCVBUF, unix.SO_RCVBUFFORCE:
		s.receiveBuffer = bufferOf(theirs, unix.SO_RCVBUF)
	case unix.SO_SNDTIMEO_OLD, unix.SO_SNDTIMEO_NEW:
		s.sendTimeout = parseTimeout(value)
	case unix.SO_RCVTIMEO_OLD, unix.SO_RCVTIMEO_NEW:
		s.receiveTimeout = parseTimeout(value)
	default:
		if s.timestamp = 0; native.Uint32(value) != 0 {
			s.timestamp, s.timed = option, true
		}
	}
	return s.apply(s.port)
}

// parseTimeout reads a valid timeval. A negative one ends a wait at once.
func parseTimeout(b []byte) time.Duration {
	seconds, microseconds := int64(native.Uint64(b)), int64(native.Uint64(b[8:]))
	if seconds < 0 {
		return time.Nanosecond
	}
	return duration(seconds, microseconds*int64(time.Microsecond))
}

func (s *socket) setRDS(option int, v optionValue) error {
	switch option {
	case optCancelSentTo:
		if s.port == nil {
			return unix.ENOTCONN
		}
		to, err := v.address(v.addr, min(v.size, maxName), usualErrors)
		if err != nil {
			return err
		}
		return s.cancel(to)
	case optGetMR:
		return s.getRegion(v, 0)
	case optGetMRForDest:
		return s.getRegion(v, maxName)
	case optFreeMR:
		return s.freeRegion(v)
	case optRecvErr:
		return v.storeIn(&s.reportErrors)
	case optCongMonitor:
		err := v.storeIn(&s.monitor)
		if !s.monitor {
			s.cleared = 0
		}
		return err
	case optTransport:
		return s.setTransport(v)
	case optLatency:
		return s.setTrace(v)
	case unix.SO_TIMESTAMP_OLD, unix.SO_TIMESTAMP_NEW:
		if v.size != 4 {
			return unix.EFAULT
		}
		return s.setGeneral(option, v)
	}
	return s.unknownOption(v.call)
}

// setTransport only records the choice: a node chooses the transport for each peer.
func (s *socket) setTransport(v optionValue) error {
	if s.transportInUse() != transportNone {
		return unix.EOPNOTSUPP
	}
	b, err := v.exactly(4)
	if err != nil {
		return err
	}
	switch transport := int(native.Uint32(b)); {
	case transport == transportRDMA || transport == transportTCP:
		s.transport = transport
		return nil
	case transport < transportLoopback:
		return unix.ENOPROTOOPT
	}
	return unix.EINVAL
}

func (s *socket) transportInUse() int {
	switch {
	case s.transport != transportNone || s.port == nil:
		return s.transport
	case s.port.Addr().IP.IsLoopback():
		return transportLoopback
	}
	return transportTCP
}

func (s *socket) setTrace(v optionValue) error {
	const points = 3
	b, err := v.exactly(len(s.trace))
	if err != nil || b[0] > points {
		return unix.EFAULT
	}
	for _, point := range b[1 : 1+b[0]] {
		if point >= points {
			return unix.EFAULT
		}
	}
	s.trace, s.timed = [4]byte(b), true
	return s.apply(s.port)
}

func (s *socket) getsockopt(c *call) (int, error) {
	var value int
	switch level, option := c.Int(1), c.Int(2); [2]int{level, option} {
	case [2]int{unix.SOL_SOCKET, unix.SO_DOMAIN}:
		value = unix.AF_RDS
	case [2]int{unix.SOL_SOCKET, unix.SO_SNDBUF}:
		value = 2 * s.sendBuffer
	case [2]int{unix.SOL_SOCKET, unix.SO_ZEROCOPY}:
		value = number(s.zeroCopy)
	case [2]int{unix.SOL_RDS, optRecvErr}:
		value = number(s.reportErrors)
	case [2]int{unix.SOL_RDS, optTransport}:
		value = s.transportInUse()
	default:
		if level == unix.SOL_SOCKET {
			return 0, errPass
		}
		if table, ok := tables[option]; ok && level == unix.SOL_RDS {
			return s.getTable(c, table)
		}
		return 0, s.unknownOption(c)
	}
	room, err := c.length(c.Arg(4))
	if err != nil {
		return 0, err
	}
	if room < 4 && c.Int(1) == unix.SOL_RDS {
		return 0, unix.EINVAL
	}
	return 0, c.storeName(c.Arg(3), c.Arg(4), native.AppendUint32(nil, uint32(value))[:min(room, 4)])
}

func number(flag bool) int {
	if flag {
		return 1
	}
	return 0
}

func (s *socket) ioctl(c *call) (int, error) {
	switch c.Int(1) {
	case preload.RequestQueues, preload.RequestRepair, preload.RequestMisread:
		if c.Arg(2) == preload.Version {
			return s.serveLibrary(c)
		}
	case ioctlGetTOS:
		return 0, c.store(c.Arg(2), []byte{s.tos})
	case ioctlSetTOS:
		tos, err := c.argument(c.Arg(2), 1)
		switch {
		case err != nil:
			return 0, err
		case s.transportInUse() == transportNone:
			return 0, unix.ENOTTY
		case s.tos != 0 || s.accepted > 0:
			return 0, unix.EINVAL
		}
		s.tos = tos[0]
		return 0, s.apply(s.port)
	}
	return 0, s.emulator.unsupported(unix.ENOTTY, fmt.Sprintf("ioctl %#x", c.Int(1)))
}
