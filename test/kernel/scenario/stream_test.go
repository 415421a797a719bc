//go:build linux && !gords_portable

package scenario

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/netip"
	"syscall"
	"time"

	"github.com/gords/gords/rds"
)

// Sizes is a rule for the sizes of numbered datagrams and transfers.
type Sizes int

const (
	// Small ones all have room for their number, so that gaps can be seen.
	Small Sizes = iota
	// Edges go through edgeSizes, and then on like Small.
	Edges
)

const numberLen = 8

// edgeSizes surround the header, the RDMA fragment, the congestion map and the limit.
var edgeSizes = []int{0, 1, 0, 47, 48, 49, 4095, 4096, 4097, 8191, 8192, 8193, 65536, rds.MaxDatagram - 1, 0, rds.MaxDatagram, 7}

// content derives the bytes of every datagram from its number, cheaply enough
// for an emulated CPU.
type content struct {
	seed  uint64
	noise []byte
}

func newContent(seed uint64) *content {
	c := &content{seed, make([]byte, 0, rds.MaxDatagram+1<<16)}
	for source := rand.NewPCG(seed, 0); len(c.noise) < cap(c.noise); {
		c.noise = binary.LittleEndian.AppendUint64(c.noise, source.Uint64())
	}
	return c
}

func (c *content) hash(number int) uint64 { return rand.NewPCG(c.seed, uint64(number)).Uint64() }

func (c *content) size(sizes Sizes, number int) int {
	if sizes == Edges && number < len(edgeSizes) {
		return edgeSizes[number]
	}
	hash := c.hash(number)
	return numberLen + int(hash>>16)%(32<<(hash>>60%10))
}

// pattern returns bytes that the caller must not change.
func (c *content) pattern(number, size int) []byte { return c.noise[uint16(c.hash(number)):][:size] }

func (c *content) datagram(buffer []byte, sizes Sizes, number int) []byte {
	data := buffer[:copy(buffer, c.pattern(number, c.size(sizes, number)))]
	if len(data) >= numberLen {
		binary.BigEndian.PutUint64(data, uint64(number))
	}
	return data
}

// Stream is a run of numbered datagrams from a party's main port.
type Stream struct {
	From, To netip.AddrPort
	Sizes    Sizes
	First    int
	Count    int // 0 means until Stop
}

// Progress is how far a party's streams have come.
type Progress struct {
	Next    int // the number after the last one sent
	Sending bool
	Arrived map[uint16][]int // by port, in order of arrival
	Err     string           // the first failure
}

func (p *Party) update(change func(*Progress)) {
	p.mu.Lock()
	defer p.mu.Unlock()
	change(&p.progress)
}

func (p *Party) background(work func() error) {
	p.working.Go(func() {
		err := work()
		p.update(func(progress *Progress) {
			if err != nil && progress.Err == "" {
				progress.Err = err.Error()
			}
		})
	})
}

// Progress returns the progress so far.
func (p *Party) Progress(_ None, snapshot *Progress) error {
	p.update(func(progress *Progress) {
		*snapshot = *progress
		snapshot.Arrived = maps.Clone(progress.Arrived)
	})
	return nil
}

// Send starts to send a stream. An endless one pauses now and then, so that it
// cannot build a backlog that takes long to drain.
func (p *Party) Send(s Stream, _ *None) error {
	p.update(func(progress *Progress) { progress.Next, progress.Sending, p.stopping = s.First, true, false })
	p.background(func() error {
		buffer := newBuffer()
		for number, more := s.First, true; more; number++ {
			if err := p.sockets[mainPort].send(p.life, s.To, p.content.datagram(buffer, s.Sizes, number), true); err != nil {
				return err
			}
			p.update(func(progress *Progress) {
				more = !p.stopping && number+1 != s.First+s.Count
				progress.Next, progress.Sending = number+1, more
			})
			if s.Count == 0 && number%16 == 0 {
				time.Sleep(20 * time.Millisecond)
			}
		}
		return nil
	})
	return nil
}

// Stop makes the datagram being sent the last of its stream.
func (p *Party) Stop(None, *None) error {
	p.update(func(*Progress) { p.stopping = true })
	return nil
}

// Fill sends until the destination is congested, and returns the next number.
func (p *Party) Fill(s Stream, next *int) error {
	ctx, cancel := p.patient()
	defer cancel()
	buffer := newBuffer()
	for *next = s.First; ctx.Err() == nil; time.Sleep(2 * time.Millisecond) {
		switch err := p.sockets[mainPort].send(ctx, s.To, p.content.datagram(buffer, s.Sizes, *next), false); {
		case err == nil:
			*next++
		case errors.Is(err, syscall.ENOBUFS):
			return nil
		case !errors.Is(err, syscall.EAGAIN):
			return err
		}
	}
	return fmt.Errorf("%v is not congested after %d datagrams", s.To, *next-s.First)
}

// Collect starts to receive a stream, and checks each datagram's source and bytes.
// A stream from port 0 is a crowd's, whose datagrams are listed by their source port.
func (p *Party) Collect(s Stream, _ *None) error {
	p.background(func() error {
		port, buffer := s.To.Port(), newBuffer()
		for number := s.First; ; number++ {
			d, err := p.sockets[port].receive(p.life)
			if err != nil {
				return err
			}
			if len(d.data) >= numberLen {
				number = int(binary.BigEndian.Uint32(d.data[4:]))
			}
			from, list := s.From, port
			if from.Port() == 0 {
				from, list = netip.AddrPortFrom(from.Addr(), d.from.Port()), d.from.Port()
			}
			if want := p.content.datagram(buffer, s.Sizes, number); !sameAddr(d.from, from) || !bytes.Equal(d.data, want) {
				return fmt.Errorf("datagram %d is wrong: %d bytes from %v, want %d from %v", number, len(d.data), d.from, len(want), from)
			}
			p.update(func(progress *Progress) { progress.Arrived[list] = append(progress.Arrived[list], number) })
		}
	})
	return nil
}
