//go:build linux && !gords_portable

package stack

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"syscall"

	"github.com/gords/gords/internal/afrds"
	"github.com/gords/gords/rds"
)

type kernelStack struct{ ip netip.Addr }

func openKernel(ip netip.Addr) (Stack, error) {
	if !afrds.Available() {
		return nil, afrds.ErrNotLoaded
	}
	return kernelStack{ip}, nil
}

func (k kernelStack) Listen(port uint16, settings Settings) (Socket, error) {
	// The kernel gets buffers as large as gords has, for a fair comparison.
	s, err := afrds.Listen(netip.AddrPortFrom(k.ip, port), afrds.Config{
		TOS:               settings.TOS,
		SendBuffer:        max(settings.Buffer, defaultWriteBuffer),
		ReceiveBuffer:     max(settings.Buffer, defaultReadBuffer),
		CongestionMonitor: settings.CongestionMonitor,
	})
	if err != nil {
		return nil, err
	}
	return &kernelSocket{socket: s}, nil
}

func (k kernelStack) State() (State, error) {
	counters, err := afrds.Counters()
	if err != nil {
		return State{}, err
	}
	connections, err := afrds.Connections()
	if err != nil {
		return State{}, err
	}
	state := State{Counters: make(map[string]uint64, len(counters))}
	for _, counter := range counters {
		state.Counters[counter.Name] = counter.Value
	}
	for _, c := range connections {
		if c.Local == k.ip.WithZone("") {
			transport := "kernel-" + strings.Replace(c.Transport, "infiniband", "rdma", 1)
			state.Links = append(state.Links, Link{Peer: c.Remote, TOS: c.TOS, Transport: transport})
		}
	}
	return state, nil
}

func (kernelStack) Close() error { return nil }

type kernelSocket struct {
	socket  *afrds.Socket
	out, in afrds.Message
	op      afrds.RDMA
	// notifications came with receives. Those before taken have been handed out.
	notifications []rds.Notification
	taken         int
}

func (s *kernelSocket) SendBatch(ctx context.Context, batch []rds.Message) (int, error) {
	for i := range batch {
		m := &batch[i]
		s.out = afrds.Message{Addr: m.Addr.AddrPort(), Data: m.Data, DontWait: m.Flags&rds.DontWait != 0, Cookie: afrds.Cookie(m.Cookie)}
		if m.Map != nil {
			s.out.Map, s.out.MapFlags = m.Map.Data, regionFlags(m.Map)
		}
		if m.RDMA != nil {
			s.op = afrds.RDMA{Cookie: afrds.Cookie(m.RDMA.Cookie), Offset: m.RDMA.Offset, Local: m.RDMA.Local, Flags: operationFlags(m), Token: m.Token}
			s.out.RDMA = &s.op
		}
		if err := s.socket.Send(ctx, &s.out); err != nil {
			if errors.Is(err, syscall.EOPNOTSUPP) {
				err = fmt.Errorf("the kernel does RDMA only with rds_rdma and a device: %w", err)
			}
			return i, err
		}
		m.Cookie = rds.Cookie(s.out.Cookie)
	}
	return len(batch), nil
}

func regionFlags(region *rds.Region) afrds.Flags {
	if region.UseOnce {
		return afrds.Write | afrds.UseOnce
	}
	return afrds.Write
}

func operationFlags(m *rds.Message) (flags afrds.Flags) {
	if m.RDMA.Op == rds.RemoteWrite {
		flags = afrds.Write
	} else if !m.RDMA.NoFence {
		flags = afrds.Fence
	}
	if m.Flags&rds.Notify != 0 {
		flags |= afrds.Notify
	}
	return flags
}

func (s *kernelSocket) RecvBatch(ctx context.Context, batch []rds.Message) (int, error) {
	s.in.DontWait = batch[0].Flags&rds.DontWait != 0
	filled := 0
	for first := true; filled < len(batch); first = false {
		m := &batch[filled]
		s.in.Data = m.Data
		if err := s.socket.Recv(ctx, &s.in); err != nil {
			if first {
				return 0, err
			}
			break
		}
		s.in.DontWait = true
		switch s.in.Kind {
		case afrds.KindDatagram:
			m.Addr = rds.Addr{IP: s.in.Addr.Addr(), Port: s.in.Addr.Port()}
			m.N, m.Size, m.Cookie = s.in.N, s.in.N, rds.Cookie(s.in.Cookie)
			if s.in.Truncated {
				m.Size++
			}
			filled++
		case afrds.KindCompletions:
			for _, c := range s.in.Completions {
				s.notifications = append(s.notifications, rds.Notification{Kind: rds.Completed, Token: c.Token, Err: statusError(c.Status)})
			}
		case afrds.KindUncongested:
			s.notifications = append(s.notifications, rds.Notification{Kind: rds.Uncongested})
		}
	}
	return filled, nil
}

func statusError(status afrds.Status) error {
	if status == afrds.Success {
		return nil
	}
	return fmt.Errorf("the kernel reports: %v", status)
}

func (s *kernelSocket) Await(ctx context.Context, batch []rds.Message) (int, error) {
	if s.taken < len(s.notifications) {
		return 0, nil
	}
	return s.RecvBatch(ctx, batch)
}

func (s *kernelSocket) Notification() (rds.Notification, bool) {
	if s.taken == len(s.notifications) {
		s.notifications, s.taken = s.notifications[:0], 0
		return rds.Notification{}, false
	}
	s.taken++
	return s.notifications[s.taken-1], true
}

func (s *kernelSocket) Register(region rds.Region) (rds.Cookie, error) {
	cookie, err := s.socket.GetMR(region.Data, regionFlags(&region))
	if err != nil {
		return 0, fmt.Errorf("mainline Linux registers memory only during a send, so leave out --rdma-use-get-mr: %w", err)
	}
	return rds.Cookie(cookie), nil
}

func (s *kernelSocket) Unregister(cookie rds.Cookie) error {
	return s.socket.FreeMR(afrds.Cookie(cookie), 0)
}

func (s *kernelSocket) CancelSentTo(to rds.Addr) error { return s.socket.CancelSentTo(to.AddrPort()) }

func (s *kernelSocket) Close() error { return s.socket.Close() }

var errOnlyGords = errors.New("atomics and ranges are not driven on the kernel's RDS; choose another transport")

func (*kernelSocket) FetchAdd(context.Context, rds.Addr, rds.Cookie, uint64, uint64) (uint64, error) {
	return 0, errOnlyGords
}

func (*kernelSocket) CompareSwap(context.Context, rds.Addr, rds.Cookie, uint64, uint64, uint64) (uint64, error) {
	return 0, errOnlyGords
}

func (*kernelSocket) ReadRemote(context.Context, rds.Addr, ...rds.Range) error { return errOnlyGords }

func (*kernelSocket) WriteRemote(context.Context, rds.Addr, ...rds.Range) error { return errOnlyGords }
