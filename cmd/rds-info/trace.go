//go:build linux && !gords_portable

package main

import (
	"context"
	"fmt"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/cmd/internal/info"
	"github.com/gords/gords/cmd/internal/trace"
	"github.com/gords/gords/internal/control"
	"github.com/gords/gords/rds"
)

// rdmaPort is where IPv4 links on RDMA meet. IPv6 ones use TCP's number.
const rdmaPort = 18634

func (c *command) runTrace(ctx context.Context) error {
	nodes, err := control.Discover()
	if err != nil {
		return err
	}
	config := trace.Config{Ports: []uint16{rds.DefaultPort, rdmaPort, c.nodePort}}
	for _, node := range nodes {
		if node.Client == 0 {
			config.Ports = append(config.Ports, node.Addr.Port())
		}
	}
	slices.Sort(config.Ports)
	config.Ports = slices.Compact(config.Ports)
	if !c.allNetns {
		var namespace unix.Stat_t
		if err := unix.Stat("/proc/self/ns/net", &namespace); err != nil {
			return fmt.Errorf("identify this network namespace: %w", err)
		}
		config.Netns = uint32(namespace.Ino)
	}
	return trace.Run(ctx, config, c.printEvent)
}

func (c *command) printEvent(e trace.Event) error {
	if c.json {
		return info.WriteJSONLine(c.Stdout, e)
	}
	if e.Kind == trace.Note {
		c.Warn(e.Detail)
		return nil
	}
	if c.allNetns {
		e.Detail += fmt.Sprintf(" [netns %d]", e.Netns)
	}
	_, err := fmt.Fprintf(c.Stdout, "%s %-10s %-6s %-4s %-21s %-21s %s\n", e.Time.Format("15:04:05.000000"),
		e.Kind, e.Stack, e.Transport, endpoint(e.Local), endpoint(e.Remote), control.Printable(e.Detail))
	return err
}

func endpoint(a netip.AddrPort) string {
	if a.Port() == 0 {
		return a.Addr().String()
	}
	return a.String()
}
