package main

import (
	"context"
	"net"
	"net/netip"
	"slices"
	"sync/atomic"
	"time"
)

// incastSettling is for the senders' shares to even out once the last has started.
const incastSettling = 10 * time.Second

func (r *runner) measureIncast(ctx context.Context, j job) (sample, error) {
	j.Time = max(10*j.Time, 4*time.Second)
	reader, err := r.start(ctx, j, roleServer)
	if err != nil {
		return sample{}, err
	}
	defer reader.stop()
	var senders []*process
	for j.Host = 1; j.Host <= manyPeers; j.Host++ {
		sender, err := r.start(ctx, j, roleClient)
		if err != nil {
			return sample{}, err
		}
		defer sender.stop()
		senders = append(senders, sender)
	}
	for _, sender := range senders {
		defer sender.input.Close() // all stop before any is waited for
		if _, err := sender.input.Write([]byte{0}); err != nil {
			return sample{}, err
		}
	}
	return reader.result()
}

// tally counts the bytes that have been read from each sender.
type tally [manyPeers]atomic.Int64

func (t *tally) add(from netip.Addr, bytes int) {
	t[from.As4()[3]-hostAddress(1).As4()[3]].Add(int64(bytes))
}

func (t *tally) take() (counts []int64, total int64) {
	for i := range t {
		counts = append(counts, t[i].Swap(0))
		total += counts[i]
	}
	return counts, total
}

func (j job) readIncast() (sample, error) {
	var t tally
	read, failed := j.readDatagrams, make(chan error, 1)
	if j.Trial.Peer == plainTCP {
		read = j.readConnections
	}
	go func() { failed <- read(&t) }()
	for i := range t {
		for t[i].Load() == 0 && len(failed) == 0 {
			time.Sleep(10 * time.Millisecond)
		}
	}
	time.Sleep(incastSettling)
	t.take()
	start := time.Now()
	select {
	case err := <-failed:
		return sample{}, err
	case <-time.After(j.Time):
	}
	counts, total := t.take()
	return sample{
		Rate:       float64(total) / float64(j.Trial.Size) / time.Since(start).Seconds(),
		LeastShare: float64(slices.Min(counts)) * manyPeers / float64(total),
	}, nil
}

func (j job) readDatagrams(t *tally) error {
	c, err := listenGords(j, j.Server)
	ready()
	for buf := make([]byte, j.Trial.Size); err == nil; {
		if _, err = c.recv(buf); err == nil {
			t.add(c.in.Addr.IP, c.in.N)
		}
	}
	return err
}

func (j job) readConnections(t *tally) error {
	listener, err := net.Listen("tcp", j.serverAddress())
	ready()
	for err == nil {
		var conn net.Conn
		if conn, err = listener.Accept(); err == nil {
			go func() {
				from, buf := conn.RemoteAddr().(*net.TCPAddr).AddrPort().Addr(), make([]byte, 64<<10)
				for n, err := conn.Read(buf); err == nil; n, err = conn.Read(buf) {
					t.add(from, n)
				}
			}()
		}
	}
	return err
}
