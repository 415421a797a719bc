//go:build linux && !gords_portable

// Package trace streams what happens to RDS links, as the kernel sees it: the
// TCP streams and rdma_cm connections of gords and of the kernel's own RDS, and
// the drops of the kernel's RDS connections.
//
// Its eBPF programs are assembled at run time, with the offsets in the running
// kernel's BTF, so neither users nor builds need clang or kernel headers. It
// needs Linux 5.13 or later. It never loads a kernel module: probes that need
// one wait until somebody else has loaded it.
package trace

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/btf"
	"github.com/cilium/ebpf/link"
	"github.com/cilium/ebpf/ringbuf"
	"golang.org/x/sys/unix"
)

const (
	// The kernel lets only programs with a GPL-compatible licence read its memory.
	programLicense = "Dual BSD/GPL"
	ringSize       = 1 << 20
	callersFormat  = "%ps %ps %ps\x00"
	// upkeepInterval is how often we look for lost records and for modules.
	upkeepInterval = time.Second
)

// Config selects the links to trace.
type Config struct {
	// Ports lists the TCP and rdma_cm ports on which nodes and kernels listen.
	Ports []uint16
	// Netns is the inode number of a network namespace, or 0 for all.
	Netns uint32
}

// Run calls report with each event until ctx ends, which is no error, or until
// report fails. A [Note] tells when probes have been attached.
func Run(ctx context.Context, config Config, report func(Event) error) error {
	held, err := effectiveCapabilities()
	if err != nil {
		return err
	}
	if err := held.check(); err != nil {
		return err
	}
	t := &tracer{config: config, held: held, report: report}
	if t.kernel, err = btf.LoadKernelSpec(); err != nil {
		return fmt.Errorf("tracing needs a kernel built with CONFIG_DEBUG_INFO_BTF, and /sys mounted: %w", err)
	}
	defer t.maps.close()
	if err := t.maps.create(); err != nil {
		return held.explain(err)
	}
	tcp, err := t.attach(&tcpGroup)
	if err != nil {
		return err
	}
	defer tcp.close()
	return t.stream(ctx)
}

type tracer struct {
	config Config
	held   capabilities
	report func(Event) error
	kernel *btf.Spec
	maps   maps

	interpreter
	lost uint64 // as last reported
}

// watcher keeps a group attached while its module is loaded.
type watcher struct {
	group *group
	// instance tells one loading of the module from the next, and is 0 for none.
	instance uint64
	attached attachment
}

func (t *tracer) stream(ctx context.Context) error {
	reader, err := ringbuf.NewReader(t.maps.records)
	if err != nil {
		return fmt.Errorf("map the ring of events: %w", err)
	}
	defer reader.Close()
	defer context.AfterFunc(ctx, func() { _ = reader.Flush() })()

	t.drops = map[uint64]record{}
	watchers := []watcher{{group: &rdmaGroup}, {group: &rdsGroup}}
	defer func() {
		for _, w := range watchers {
			w.attached.close()
		}
	}()
	if err := t.upkeep(watchers); err != nil {
		return err
	}
	if err := t.note("tracing %s on ports %v", tcpGroup.shows, t.config.Ports); err != nil {
		return err
	}
	for {
		if err := t.readUntil(reader, time.Now().Add(upkeepInterval)); err != nil || ctx.Err() != nil {
			return err
		}
		if err := t.upkeep(watchers); err != nil {
			return err
		}
	}
}

func (t *tracer) readUntil(reader *ringbuf.Reader, deadline time.Time) error {
	reader.SetDeadline(deadline)
	var sample ringbuf.Record
	for time.Now().Before(deadline) { // the reader heeds it only while the ring is empty
		err := reader.ReadInto(&sample)
		if errors.Is(err, os.ErrDeadlineExceeded) || errors.Is(err, ringbuf.ErrFlushed) {
			break
		}
		var r record
		if err == nil {
			_, err = binary.Decode(sample.RawSample, binary.NativeEndian, &r)
		}
		if err != nil {
			return fmt.Errorf("read an event: %w", err)
		}
		if e, ok := t.event(&r); ok {
			if err := t.report(e); err != nil {
				return err
			}
		}
	}
	return nil
}

func (t *tracer) upkeep(watchers []watcher) error {
	var now unix.Timespec
	if err := unix.ClockGettime(unix.CLOCK_MONOTONIC, &now); err != nil {
		return fmt.Errorf("read the clock: %w", err)
	}
	t.boot = time.Now().Round(0).Add(-time.Duration(now.Nano()))
	for i := range watchers {
		if err := t.followModule(&watchers[i]); err != nil {
			return err
		}
	}
	var lost uint64
	if err := t.maps.lost.Lookup(uint32(0), &lost); err != nil {
		return fmt.Errorf("count lost events: %w", err)
	}
	if lost == t.lost {
		return nil
	}
	clear(t.drops) // their shutdowns may be among the lost
	lost, t.lost = lost-t.lost, lost
	return t.note("%d events were lost, because they came faster than they were read", lost)
}

// followModule attaches a group anew if its module has come, gone or both. A
// group that cannot be attached costs a note, and the others go on.
func (t *tracer) followModule(w *watcher) error {
	instance := moduleInstance(w.group.module)
	if instance == w.instance {
		return nil
	}
	w.attached.close()
	w.instance, w.attached = instance, nil
	if instance == 0 {
		return t.note("the module %s was unloaded", w.group.module)
	}
	var err error
	if w.attached, err = t.attach(w.group); err != nil {
		return t.note("%v", err)
	}
	return t.note("tracing %s", w.group.shows)
}

// moduleInstance returns the inode number of a module's folder in sysfs, or 0
// while the module is absent, coming or going. Built-in code has no state.
func moduleInstance(name string) uint64 {
	var folder unix.Stat_t
	state, err := os.ReadFile("/sys/module/" + name + "/initstate")
	if err == nil && string(state) != "live\n" || unix.Stat("/sys/module/"+name, &folder) != nil {
		return 0
	}
	return folder.Ino
}

func (t *tracer) note(format string, args ...any) error {
	return t.report(Event{Time: time.Now(), Kind: Note, Detail: fmt.Sprintf(format, args...)})
}

// attachment holds the links of a group, which keep their programs alive.
type attachment []io.Closer

func (a attachment) close() {
	for _, l := range a {
		l.Close()
	}
}

func (t *tracer) attach(g *group) (attachment, error) {
	types := layouts{t.kernel}
	if g.module != "" {
		// Built-in code has no BTF of its own; the kernel's covers it.
		module, err := btf.LoadKernelModuleSpec(g.module)
		if err == nil {
			types = layouts{module, t.kernel}
		} else if !errors.Is(err, os.ErrNotExist) {
			return nil, fmt.Errorf("cannot trace %s: %w", g.shows, err)
		}
	}
	var attached attachment
	for _, p := range g.probes {
		l, err := t.attachProbe(types, &p)
		if err != nil {
			attached.close()
			return nil, fmt.Errorf("cannot trace %s: %s%s: %w", g.shows, p.tracepoint, p.function, t.held.explain(err))
		}
		attached = append(attached, l)
	}
	return attached, nil
}

func (t *tracer) attachProbe(types layouts, p *probe) (link.Link, error) {
	a := newAssembler(types, &t.maps, p)
	p.body(a, t.config.Ports)
	if t.config.Netns != 0 {
		a.require("Netns", t.config.Netns)
	}
	code, err := a.finish()
	if err != nil {
		return nil, err
	}
	spec := &ebpf.ProgramSpec{Name: "rds_info", Type: ebpf.RawTracepoint, Instructions: code, License: programLicense}
	if p.function != "" {
		spec.Type = ebpf.Kprobe
	}
	program, err := ebpf.NewProgram(spec)
	if err != nil {
		return nil, err
	}
	defer program.Close()
	if p.function != "" {
		return link.Kprobe(p.function, program, nil)
	}
	return link.AttachRawTracepoint(link.RawTracepointOptions{Name: p.tracepoint, Program: program})
}

// maps is what all programs share.
type maps struct {
	records *ebpf.Map // the ring to user space
	lost    *ebpf.Map // counts the records that did not fit in it
	format  *ebpf.Map // holds callersFormat, which the verifier wants read-only
}

func (m *maps) create() (err error) {
	if m.records, err = ebpf.NewMap(&ebpf.MapSpec{Type: ebpf.RingBuf, MaxEntries: ringSize}); err != nil {
		return err
	}
	if m.lost, err = ebpf.NewMap(&ebpf.MapSpec{Type: ebpf.Array, KeySize: 4, ValueSize: 8, MaxEntries: 1}); err != nil {
		return err
	}
	m.format, err = ebpf.NewMap(&ebpf.MapSpec{
		Type: ebpf.Array, KeySize: 4, ValueSize: uint32(len(callersFormat)), MaxEntries: 1,
		Flags: unix.BPF_F_RDONLY_PROG, Contents: []ebpf.MapKV{{Key: uint32(0), Value: []byte(callersFormat)}},
	})
	if err != nil {
		return err
	}
	return m.format.Freeze()
}

// close also undoes a create that failed half-way.
func (m *maps) close() {
	m.records.Close()
	m.lost.Close()
	m.format.Close()
}
