//go:build !base

package main

import (
	"context"
	"encoding/binary"
	"math/rand/v2"
	"time"

	"github.com/gords/gords/rds"
)

// runRanges moves the server's whole region again and again: as one range, or as pages
// that come in a random order on both sides.
func (j job) runRanges() (sample, error) {
	c, err := listenGords(j, j.address())
	if err != nil {
		return sample{}, err
	}
	memory, err := rds.Alloc(j.Trial.Size)
	if err != nil {
		return sample{}, err
	}
	clear(memory) // untouched pages would all be one page of zeros
	if j.Role == roleServer {
		return serveRegion(c, memory)
	}
	message, err := c.recv(make([]byte, 8))
	if err != nil {
		return sample{}, err
	}
	cookie := rds.Cookie(binary.BigEndian.Uint64(message))
	ranges := []rds.Range{{Cookie: cookie, Local: memory}}
	if j.Trial.Peer != gordsOneRange {
		ranges = ranges[:0]
		remote := rand.Perm(manyRanges)
		for i, local := range rand.Perm(manyRanges) {
			ranges = append(ranges, rds.Range{Cookie: cookie, Offset: uint64(remote[i] * rangeSize), Local: memory[local*rangeSize:][:rangeSize]})
		}
	}
	move := c.socket.ReadRemote
	if j.Trial.Work == rangeWrites {
		move = c.socket.WriteRemote
	}
	var s sample
	for _, limit := range []time.Duration{j.warmUp(), j.Time} {
		start := time.Now()
		for s.Count = 0; time.Since(start) < limit; s.Count++ {
			if err := move(context.Background(), c.out.Addr, ranges...); err != nil {
				return sample{}, err
			}
		}
		s.Rate = float64(s.Count) / time.Since(start).Seconds()
	}
	return s, exchange(c, message, finished)
}

func serveRegion(c *msgChannel, memory []byte) (sample, error) {
	cookie, err := c.socket.Register(rds.Region{Data: memory, Access: rds.RemoteRead | rds.RemoteWrite})
	if err != nil {
		return sample{}, err
	}
	ready()
	message := binary.BigEndian.AppendUint64(nil, uint64(cookie))
	if err := c.send(message); err != nil {
		return sample{}, err
	}
	return serve(c, message, new(usage))
}
