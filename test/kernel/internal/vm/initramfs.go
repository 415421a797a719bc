//go:build linux && !gords_portable

package vm

import (
	"bytes"
	"context"
	_ "embed"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

var (
	//go:embed init.sh
	initScript []byte
	//go:embed serve.sh
	serveScript []byte
)

// initramfs returns the archive that takes a guest as far as serve.sh. The
// shares are mounted in order, each at its target.
func initramfs(ctx context.Context, k Kernel, shares []share) ([]byte, error) {
	busybox, err := os.ReadFile("/usr/bin/busybox")
	if err != nil {
		return nil, err
	}
	var a cpio
	a.add("busybox", unix.S_IFREG|0o755, busybox)
	a.add("init", unix.S_IFREG|0o755, initScript)
	a.add("serve.sh", unix.S_IFREG|0o755, serveScript)

	var targets bytes.Buffer
	for _, s := range shares {
		fmt.Fprintln(&targets, s.target)
	}
	a.add("shares", unix.S_IFREG|0o644, targets.Bytes())

	plan, err := output(ctx, "", "/usr/sbin/modprobe", "--config", os.DevNull, "--dirname", k.dir, "--set-version", k.Release,
		"--show-depends", "--all", "virtio_pci", "virtio_console", "virtio_net", "9pnet_virtio", "9p", "overlay")
	if err != nil {
		return nil, err
	}
	a.add("modules", unix.S_IFDIR|0o755, nil)
	added := map[string]bool{}
	for line := range strings.Lines(plan) {
		file, ok := strings.CutPrefix(strings.TrimSpace(line), "insmod ")
		if !ok || added[file] {
			continue
		}
		module, err := os.ReadFile(file)
		if err != nil {
			return nil, err
		}
		a.add(fmt.Sprintf("modules/%02d-%s", len(added), filepath.Base(file)), unix.S_IFREG|0o644, module)
		added[file] = true
	}
	a.add("TRAILER!!!", 0, nil)
	return a.Bytes(), nil
}

// cpio builds an archive in the "newc" format, the one that the kernel reads.
type cpio struct{ bytes.Buffer }

func (a *cpio) add(name string, mode int, content []byte) {
	a.WriteString("070701")
	// Inode, mode, owner, group, links, time, size, four device numbers, name size, checksum.
	for _, field := range []int{a.Len(), mode, 0, 0, 1, 0, len(content), 0, 0, 0, 0, len(name) + 1, 0} {
		fmt.Fprintf(a, "%08x", field)
	}
	for _, part := range [][]byte{append([]byte(name), 0), content} {
		a.Write(part)
		a.Write(make([]byte, -a.Len()&3))
	}
}
