//go:build linux && !gords_portable

package soak

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"time"
)

const (
	stampLen = 24 // with the time of sending
	maxSize  = 256 << 10
)

// filler is what datagrams are cut from.
var filler = func() []byte {
	data := make([]byte, 2*maxSize)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data) // it cannot fail
	return data
}()

// stamp is a datagram's place: the life of its sender, and its number among
// those from that life to the destination. It decides the content but for the time.
type stamp struct{ Life, Number uint64 }

func (s stamp) body() []byte {
	hash := (s.Life<<32 + s.Number + 1) * 0x9e3779b97f4a7c15 >> 24
	size := hash % 200
	if hash%1000 == 0 {
		size = hash >> 10 % (maxSize - stampLen)
	}
	return filler[hash%maxSize:][:size]
}

func (s stamp) append(buf []byte) []byte {
	for _, field := range []uint64{s.Life, s.Number, uint64(time.Now().UnixNano())} {
		buf = binary.BigEndian.AppendUint64(buf, field)
	}
	return append(buf, s.body()...)
}

func age(datagram []byte) time.Duration {
	return time.Since(time.Unix(0, int64(binary.BigEndian.Uint64(datagram[16:]))))
}

func parse(datagram []byte) (stamp, error) {
	if len(datagram) < stampLen {
		return stamp{}, fmt.Errorf("a datagram has only %d bytes", len(datagram))
	}
	s := stamp{binary.BigEndian.Uint64(datagram), binary.BigEndian.Uint64(datagram[8:])}
	if !bytes.Equal(datagram[stampLen:], s.body()) {
		return s, fmt.Errorf("datagram %+v is damaged", s)
	}
	return s, nil
}
