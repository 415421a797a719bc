package sim

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"math"
	"runtime"
	"testing"
	"time"

	"github.com/gords/gords/cong"
	"github.com/gords/gords/ext"
	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/protocol/gords"
	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/mr"
)

// The bits of a fuzz input's mode.
const (
	asKernel    = 1 << iota // greet as a kernel does
	deaf                    // read nothing
	verbatim                // send the input as it is, rather than as a script
	furtherPath             // name the second path in the greeting
)

// A script is a run of headers, each of which is sent with a payload of its
// length. Their padding says what else happens.
const (
	offEvent   = 26
	offRepeat  = 27 // the frame is sent 1<<n times, with rising numbers, if n is up to maxRepeat
	offOperand = 28 // two bytes, for the offset and the operand of a frame that has those

	maxRepeat = 19
)

// The events, which come before the frame.
const (
	relink = 1 + iota
	restart
	pause
	freeRegion
	cancelSends
	closePort
	verbatimNumbers
)

const (
	// idlePort is bound and not read. It has a region, and has sent to the rogue.
	idlePort   = 5000
	regionSize = 8 << 10
	guardSize  = 64
	// budget is how much one input may send, and maxGrowth how much of that a node may keep.
	budget    = 24 << 20
	maxGrowth = 12 << 20
)

// bounds is the read buffer of the victim's sockets, and how much its heap may then grow.
type bounds struct{ readBuffer, growth int }

// fuzzBounds keeps a full socket under maxGrowth, whatever the size of its datagrams.
var fuzzBounds = bounds{256 << 10, maxGrowth}

// rogue is a peer that sends what it is told to. Its address is the lowest, so
// that it is the one to open links.
type rogue struct {
	w           *world
	mode        uint8
	bounds      bounds
	station     *station
	link        transport.Link
	incarnation uint64
	sent        int

	victim *process
	port   port
	memory []byte // the region, between guards
	cookie mr.Cookie
	base   uint64 // the victim's numbers start after it
}

func FuzzFramesFromPeer(f *testing.F) {
	for _, script := range scripts() {
		for _, mode := range []uint8{0, asKernel, deaf, asKernel | deaf, verbatim} {
			f.Add(mode, script)
		}
	}
	for _, script := range extendedScripts() {
		for _, mode := range []uint8{0, deaf, furtherPath} {
			f.Add(mode, script)
		}
	}
	f.Fuzz(func(t *testing.T, mode uint8, input []byte) {
		checkSiege(t, mode, fuzzBounds, input)
	})
}

func TestAFullSocketTakesAtMostTwoAndAHalfTimesItsLimitInHeap(t *testing.T) {
	const defaultBuffer, limit = 4 << 20, 10 << 20
	for _, size := range []uint32{17000, 60 << 10} { // the first is the worst for rounding
		flood := (&wire.Header{Seq: 1, Len: size, SrcPort: 7, DstPort: firstPort + 1}).Append(nil)
		flood[offRepeat] = 11
		for _, mode := range []uint8{0, asKernel} {
			checkSiege(t, mode, bounds{defaultBuffer, limit * 5 / 2}, flood)
		}
	}
}

func checkSiege(t *testing.T, mode uint8, b bounds, input []byte) {
	h := inBubble(t, t.Name(), true, func(h *history) { newWorld(h, 1, true, map[string]uint64{}).besiege(mode, b, input) })
	if h.failed() {
		t.Fatal(h.report())
	}
}

func frame(h wire.Header, event, repeat byte) []byte {
	b := h.Append(nil)
	b[offEvent], b[offRepeat] = event, repeat
	return b
}

func control(c wire.Control, event, repeat byte) []byte { return frame(c.Header(), event, repeat) }

func script(frames ...[]byte) []byte { return bytes.Join(frames, nil) }

func extendedScripts() [][]byte {
	withOperand := func(c wire.Control, operand uint16, repeat byte) []byte {
		b := control(c, 0, repeat)
		binary.BigEndian.PutUint16(b[offOperand:], operand)
		return b
	}
	synced := control(wire.Control{Op: wire.OpSync}, 0, 0)
	fragment := wire.Control{Op: wire.OpFragment, Value: 100 << 10, Length: 64 << 10}
	tail := wire.Header{Seq: 1, Len: 36 << 10, SrcPort: 7, DstPort: firstPort, Flags: wire.FlagTail}
	atomic := wire.Control{Op: wire.OpAtomic, Seq: 1, Port: idlePort}
	return [][]byte{
		script(synced, control(fragment, 0, 0), frame(tail, 0, 0), control(fragment, 0, 0), control(wire.Control{Op: wire.OpFragment}, 0, 0),
			control(fragment, 0, 0), frame(tail, relink, 0), control(fragment, relink, 1)),
		script(synced, control(wire.Control{Op: wire.OpWritePiece, Seq: 1, Port: idlePort, Length: 100, End: regionSize, Code: wire.Silent}, 0, 0),
			withOperand(wire.Control{Op: wire.OpReadPiece, Seq: 2, Port: idlePort, Offset: regionSize - 8, End: regionSize}, 8, 2),
			control(wire.Control{Op: wire.OpWritePiece, Seq: 9, Port: idlePort, Offset: regionSize - 8, Length: 16, End: regionSize}, 0, 0)),
		script(synced, withOperand(atomic, regionSize-8, 0), withOperand(atomic, regionSize, 1), withOperand(atomic, 3, 2), withOperand(atomic, 8, 17)),
		script(synced, control(wire.Control{Op: wire.OpGrant, Port: 7, Value: idlePort, Length: 100}, 0, 1),
			control(wire.Control{Op: wire.OpResult, Seq: 1, Value: 5}, 0, 0), control(wire.Control{Op: wire.OpAck, Ack: 1}, 0, 0),
			frame(wire.Header{Seq: 1, Len: 8000, SrcPort: 7, DstPort: idlePort}, 0, 0),
			control(wire.Control{Op: wire.OpRequest, Port: idlePort, Value: 7, Length: 1000}, 0, 13)),
	}
}

func scripts() [][]byte {
	synced := control(wire.Control{Op: wire.OpSync}, 0, 0)
	return [][]byte{
		script(synced, frame(wire.Header{Seq: 1, Ack: 1, Len: 100, SrcPort: 7, DstPort: firstPort, Flags: wire.FlagAckRequired}, 0, 2),
			frame(wire.Header{Seq: 2, Len: 60 << 10, SrcPort: 7, DstPort: firstPort + 1, Flags: wire.FlagRetransmitted}, relink, 2),
			frame(wire.Header{Len: cong.Size, Flags: wire.FlagMap}, restart, 0), frame(wire.Header{Seq: 9, Len: math.MaxUint32}, pause, 0)),
		script(synced, control(wire.Control{Op: wire.OpWrite, Seq: 1, Port: idlePort, Length: regionSize, Code: wire.Silent}, 0, 0),
			control(wire.Control{Op: wire.OpRead, Seq: 2, Port: idlePort, Offset: 1, Length: 100}, 0, 3),
			control(wire.Control{Op: wire.OpWrite, Seq: 20, Port: idlePort, Length: 10}, freeRegion, 0)),
		script(synced, control(wire.Control{Op: wire.OpVerdict, Seq: 1, Value: 2, Code: 2}, 0, 0),
			control(wire.Control{Op: wire.OpAck, Ack: 2}, 0, 0), control(wire.Control{Op: wire.OpReadReply, Seq: 4, Length: 100}, 0, 0),
			control(wire.Control{Op: wire.OpResume, Seq: 1, Port: idlePort}, cancelSends, 0),
			control(wire.Control{Op: wire.OpAck, Ack: 4}, closePort, 0)),
		frame(wire.Header{Seq: 1, SrcPort: wire.ProbePort, Ext: ext.Area{byte(ext.TypeGeneration), 1}}, 0, 1),
		frame(wire.Header{Seq: 1, SrcPort: 7}, 0, 14),
		frame(wire.Header{Seq: 1, Len: wire.MaxPayload, SrcPort: 7, DstPort: idlePort}, 0, 5),
		frame(wire.Header{Seq: 1, Len: 17000, SrcPort: 7, DstPort: firstPort + 1}, 0, 10), // the worst size for rounding
	}
}

// besiege has two honest nodes talk while a rogue works on one of them.
func (w *world) besiege(mode uint8, b bounds, input []byte) {
	w.mu.Lock()
	defer w.mu.Unlock()
	r := w.generator(0)
	w.network, w.services = newNetwork(w.history, w.scheduler, w.seed, []int{256 << 10}), []uint8{0}
	for i := range 2 {
		w.addHost().destinations = []address.Socket{{IP: hostAddr(1 - i), Port: firstPort}}
	}
	for _, h := range w.hosts {
		w.launch(r, h, nil)
		for slot := range portCount {
			w.bind(r, h.process, slot)
		}
	}
	converse := func() {
		for _, h := range w.hosts {
			sendDatagrams(w, r, h.process.sockets[0])
		}
	}
	converse()
	w.pass(time.Millisecond)

	g := w.newRogue(mode, b)
	converse()
	g.attack(input)
	converse()
	w.pass(time.Millisecond)
	g.leaveAlone()
	w.drain(r)
	for _, c := range w.hosts[1].process.node.State(false).Connections {
		if c.DropReason != "" {
			w.failf("isolation: the honest peer lost its link: %s", c.DropReason)
		}
	}
	_ = g.link.Close() // it cannot fail
	w.shutDown()
}

func (w *world) newRogue(mode uint8, b bounds) *rogue {
	w.rogue = hostAddr(-1)
	g := &rogue{
		w: w, mode: mode, bounds: b, station: &station{stationName: stationName{addr: w.rogue}, network: w.network}, incarnation: 1,
		victim: w.hosts[0].process, memory: make([]byte, regionSize+2*guardSize), base: uint64(time.Now().UnixMicro()),
	}
	for _, s := range g.victim.sockets {
		w.expect(s.port.Set(endpoint.ReadBuffer, int64(b.readBuffer)))
	}
	var err error
	g.port, err = g.victim.node.bind(idlePort)
	w.expect(err)
	w.expect(g.port.Set(endpoint.ReadBuffer, 4<<10))
	w.expect(g.port.Set(endpoint.Linger, 0))
	g.cookie, err = g.port.Register(g.memory[guardSize:][:regionSize], mr.RemoteRead|mr.RemoteWrite|mr.RemoteAtomic, true)
	w.expect(err)
	for _, op := range []mr.Access{0, 0, mr.RemoteWrite, mr.RemoteRead, 0} {
		m := endpoint.Outgoing{Payload: endpoint.Payload{Data: noise[:100]}, To: address.Socket{IP: w.rogue, Port: 7}}
		if op != 0 {
			m.Transfer = &endpoint.Transfer{Op: op, Cookie: 1, Local: [][]byte{make([]byte, 100)}, NoFence: true}
		}
		w.expect(g.port.Send(context.Background(), m))
	}
	g.connect()
	return g
}

func (g *rogue) connect() {
	if g.link != nil {
		_ = g.link.Close() // it cannot fail
	}
	n := g.w.network
	n.mu.Lock()
	victim := n.stations[stationName{addr: g.victim.host.addr}]
	n.mu.Unlock()
	var far transport.Link
	g.link, far = n.link(&dial{from: g.station, to: victim.addr}, victim)
	victim.handler.Accept(far)
	hello := wire.Header{Len: cong.Size, Flags: wire.FlagMap}
	if g.mode&asKernel == 0 {
		offer := gords.Offer
		offer.Features &^= ext.FeatureTokens // or its frames would not get past the challenge
		hello.Seq, hello.Ext = g.incarnation, offer.Encode()
	}
	if g.mode&furtherPath != 0 {
		hello.SrcPort = 1
	}
	g.write(new(cong.Map).Append(hello.Append(nil)))
}

// write sends data, or as much as the victim takes, and reports whether that was all.
func (g *rogue) write(data []byte) bool {
	sink := takeBuffer()
	defer returnBuffer(sink)
	for stuck := 0; stuck < 4; stuck++ {
		n, err := g.link.Write([][]byte{data})
		data, g.sent = data[n:], g.sent+n
		g.w.pass(2 * time.Millisecond)
		if g.mode&deaf == 0 {
			_, _ = g.link.Read([][]byte{sink}) // the next write meets the same error
		}
		if !errors.Is(err, transport.ErrFull) {
			return err == nil
		}
		if n > 0 {
			stuck = 0
		}
	}
	return false
}

func (g *rogue) attack(input []byte) {
	if g.mode&verbatim != 0 {
		g.write(input)
		return
	}
	const maxFrames = 64
	for i := 0; i < maxFrames && len(input) >= wire.HeaderLen; i++ {
		g.play(input[:wire.HeaderLen])
		input = input[wire.HeaderLen:]
	}
}

// play acts out one header of a script.
func (g *rogue) play(raw []byte) {
	var h wire.Header
	h.Parse(raw)
	if raw[offEvent] != verbatimNumbers {
		g.aim(&h)
	}
	// The calls fail once the port is closed.
	switch raw[offEvent] {
	case restart:
		g.incarnation++
		fallthrough
	case relink:
		g.connect()
	case pause:
		g.w.pass(peerTimeout / 2)
	case freeRegion:
		_ = g.port.Unregister(g.cookie)
	case cancelSends:
		_ = g.port.Cancel(address.Socket{IP: g.w.rogue, Port: 7})
	case closePort:
		_, _ = g.port.Close()
	}
	times, size := 1, 0
	if raw[offRepeat] <= maxRepeat {
		times <<= raw[offRepeat]
	}
	if h.Len <= wire.MaxPayload {
		size = int(h.Len)
	}
	times = min(times, (budget-g.sent)/(wire.HeaderLen+size))
	if times*(wire.HeaderLen+size) > maxGrowth {
		defer g.checkGrowth(liveHeap())
	}
	var data []byte
	payload := noise[:size]
	if size == wire.OperandsLen {
		operand := uint64(binary.BigEndian.Uint16(raw[offOperand:]))
		payload = wire.Operands{Offset: operand, Operand: operand}.Append(nil)
	}
	for i := range times {
		data = append(h.Append(data), payload...)
		if h.Seq++; i == times-1 || len(data) > 128<<10 {
			if !g.write(data) {
				return
			}
			data = data[:0]
		}
	}
}

// aim replaces small numbers by those that no fuzzer would guess: the victim's
// sequence numbers, and its cookie.
func (g *rogue) aim(h *wire.Header) {
	shift := func(n *uint64) {
		if *n > 0 && *n < 256 {
			*n += g.base
		}
	}
	shift(&h.Ack)
	if h.Flags != wire.FlagMap {
		if x := ext.Parse(&h.Ext); x.Present.Has(ext.TypeRDMA) && x.RDMAKey < 256 {
			x.RDMAKey = g.cookie.Key()
			h.Ext, _ = x.Encode() // it fitted before
		}
		return
	}
	c := wire.ParseControl(h)
	switch c.Op {
	case wire.OpVerdict, wire.OpResult, wire.OpReadReply:
		shift(&c.Seq)
		shift(&c.Value)
	case wire.OpRead, wire.OpWrite, wire.OpReadPiece, wire.OpWritePiece, wire.OpAtomic:
		if c.Value < 256 {
			c.Value = uint64(g.cookie)
		}
	default:
		return
	}
	aimed := c.Header()
	h.Seq, h.Ext = aimed.Seq, aimed.Ext
}

func liveHeap() int {
	runtime.GC()
	runtime.GC() // pools last for one
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc)
}

func (g *rogue) checkGrowth(before int) {
	if growth := liveHeap() - before; growth > g.bounds.growth {
		g.w.failf("bounds: the heap grew by %d bytes", growth)
	}
}

// leaveAlone checks what the attack left, and closes the port that it was aimed at.
func (g *rogue) leaveAlone() {
	// One more datagram, or the rest of one read, may land on a port at its limit.
	const slack = 2 * wire.MaxPayload
	for _, s := range g.victim.node.State(false).Sockets {
		if s.Unread > 2*s.ReadBuffer+2*wire.MaxPayload+slack {
			g.w.failf("bounds: the victim holds %+v", s)
		}
	}
	_, _ = g.port.Close() // the script may have closed it
	if bytes.Count(g.memory[:guardSize], []byte{0})+bytes.Count(g.memory[guardSize+regionSize:], []byte{0}) != 2*guardSize {
		g.w.failf("memory: the rogue wrote outside the region")
	}
}
