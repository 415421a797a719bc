//go:build linux && !gords_portable

package vm

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

const (
	cards           = 2
	bootTimeout     = 3 * time.Minute
	kvmTrialTimeout = 8 * time.Second
)

// Options describes the guests to boot.
type Options struct {
	Kernel   Kernel
	Pair     bool     // boot two guests instead of one
	Programs string   // a host folder to put first on the guests' PATH
	Folders  []string // host folders to show at the same absolute paths
	Emulate  bool     // do not use KVM
	// OneThread has an emulated guest's CPUs take turns. In parallel, QEMU before 8.1
	// can run code that the kernel has just patched away, which ends in "Oops: int3".
	OneThread bool
	CPUs      int
}

// Cluster is one guest, or a pair that is wired together.
type Cluster struct {
	Guests []*Guest
	dir    string
}

type share struct{ source, target string }

// KVMWorks reports whether k boots under KVM. Having /dev/kvm is no proof:
// under some hypervisors it opens, and guests then hang. A failure is
// remembered until the host restarts, because finding out takes some seconds.
func KVMWorks(ctx context.Context, k Kernel) bool {
	if unix.Access("/dev/kvm", unix.R_OK|unix.W_OK) != nil {
		return false
	}
	bootID, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	memo := filepath.Join(filepath.Dir(k.dir), "kvm-failed")
	if failedOn, err := os.ReadFile(memo); err == nil && bytes.Equal(failedOn, bootID) {
		return false
	}
	trial, cancel := context.WithTimeout(ctx, kvmTrialTimeout)
	defer cancel()
	// With no root file system, a kernel that boots ends in a panic.
	console, _ := output(trial, "", "qemu-system-x86_64", "-nodefaults", "-no-user-config", "-no-reboot", "-display", "none",
		"-accel", "kvm", "-cpu", "max", "-m", "512M", "-serial", "stdio",
		"-kernel", k.image(), "-append", "console=ttyS0 quiet panic=-1")
	works := strings.Contains(console, "Unable to mount root fs")
	if !works && ctx.Err() == nil {
		_ = os.WriteFile(memo, bootID, 0o644) // without it, the next run tries again
	}
	return works
}

// Boot returns once every guest is ready for scripts.
func Boot(ctx context.Context, opts Options) (*Cluster, error) {
	dir, err := os.MkdirTemp("", "gords-guests-")
	if err != nil {
		return nil, err
	}
	c := &Cluster{dir: dir}
	if err := c.boot(ctx, opts); err != nil {
		c.Close()
		return nil, fmt.Errorf("boot Linux %s: %w", opts.Kernel.Release, err)
	}
	return c, nil
}

func (c *Cluster) boot(ctx context.Context, opts Options) error {
	ctx, cancel := context.WithTimeout(ctx, bootTimeout)
	defer cancel()
	shares := []share{{"/usr", "/usr"}, {"/etc", "/etc"}, {opts.Kernel.modules(), "/usr/lib/modules"}, {opts.Programs, "/opt/gords"}}
	for _, folder := range opts.Folders {
		shares = append(shares, share{folder, folder})
	}
	archive, err := initramfs(ctx, opts.Kernel, shares)
	if err != nil {
		return err
	}
	initrd := filepath.Join(c.dir, "initramfs")
	if err := os.WriteFile(initrd, archive, 0o644); err != nil {
		return err
	}

	var ends [2][]*os.File
	for range cards {
		fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
		if err != nil {
			return fmt.Errorf("make a cable: %w", err)
		}
		near, far := os.NewFile(uintptr(fds[0]), "cable"), os.NewFile(uintptr(fds[1]), "cable")
		ends[0], ends[1] = append(ends[0], near), append(ends[1], far)
		defer near.Close()
		if opts.Pair {
			defer far.Close()
		} else {
			go discard(far)
		}
	}
	for i, cables := range ends {
		if i > 0 && !opts.Pair {
			break
		}
		g, err := startGuest(qemuArgs(opts, i+1, initrd, shares), cables, filepath.Join(c.dir, fmt.Sprint("console", i+1)))
		if err != nil {
			return err
		}
		c.Guests = append(c.Guests, g)
	}
	for _, g := range c.Guests {
		_, bootErr := g.await(ctx)
		err = errors.Join(err, bootErr)
	}
	return err
}

// discard swallows a lone guest's frames, so that its card never backs up.
func discard(cable *os.File) {
	_, _ = io.Copy(io.Discard, cable)
	cable.Close()
}

func qemuArgs(opts Options, number int, initrd string, shares []share) []string {
	accel := "kvm"
	if opts.Emulate && opts.OneThread {
		accel = "tcg,thread=single"
	} else if opts.Emulate {
		accel = "tcg,thread=multi"
	}
	args := []string{
		"-nodefaults", "-no-user-config", "-no-reboot", "-display", "none",
		"-accel", accel, "-cpu", "max", "-smp", fmt.Sprint(opts.CPUs), "-m", "2G",
		"-kernel", opts.Kernel.image(), "-initrd", initrd,
		"-append", fmt.Sprint("console=ttyS0 loglevel=3 panic=-1 mitigations=off no_timer_check cryptomgr.notests GORDS_GUEST=", number),
	}
	for i, s := range shares {
		args = append(args, "-virtfs",
			fmt.Sprintf("local,path=%s,mount_tag=share%d,readonly=on,security_model=none,multidevs=remap", escape(s.source), i))
	}
	for i := range cards {
		args = append(args, "-netdev", fmt.Sprintf("socket,id=cable%d,fd=%d", i, 3+i),
			"-device", fmt.Sprintf("virtio-net-pci,netdev=cable%d,mac=02:00:00:00:%02x:%02x,romfile=", i, i, number))
	}
	return args
}

// Close ends the guests.
func (c *Cluster) Close() {
	for _, g := range c.Guests {
		g.stop()
	}
	_ = os.RemoveAll(c.dir) // only a few temporary files
}
