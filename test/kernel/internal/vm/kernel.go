//go:build linux && !gords_portable

// Package vm boots Debian's kernels under QEMU and runs shell scripts in them.
//
// A guest needs no disk image: it sees the host's /usr and /etc, and the
// folders that the caller names, through overlays that vanish with it. Its
// network cards are wired to the other guest of a pair and to nothing else.
package vm

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"runtime"
	"strings"
)

// Kernel is an unpacked kernel package.
type Kernel struct {
	Series  string // "6.12", or Newest
	Release string // what uname -r prints
	dir     string
}

func (k Kernel) image() string   { return filepath.Join(k.dir, "boot", "vmlinuz-"+k.Release) }
func (k Kernel) modules() string { return filepath.Join(k.dir, "lib", "modules") }

// needs lists the host files that the launcher or its guests use.
var needs = []struct{ pattern, debianPackage string }{
	{"/usr/bin/qemu-system-x86_64", "qemu-system-x86"},
	{"/var/lib/dpkg/info/busybox-static.md5sums", "busybox-static"},
	{"/usr/sbin/depmod", "kmod"},
	{"/usr/bin/rdma", "iproute2"},
	{"/usr/lib/*/librdmacm.so.1", "librdmacm1"},
	{"/usr/lib/*/libibverbs/librxe-*.so", "ibverbs-providers"},
}

// CheckHost names the Debian packages that are missing.
func CheckHost() error {
	if _, err := exec.LookPath("apt-get"); err != nil || runtime.GOARCH != "amd64" {
		return errors.New("guests need a Debian 12 host on amd64; a container will do")
	}
	var missing []string
	for _, need := range needs {
		if found, _ := filepath.Glob(need.pattern); len(found) == 0 {
			missing = append(missing, need.debianPackage)
		}
	}
	if len(missing) > 0 {
		return fmt.Errorf("packages are missing; as root, run: apt-get install --no-install-recommends %s",
			strings.Join(missing, " "))
	}
	return nil
}

// Fetch returns the latest kernel of a series, and downloads it into the user's
// cache if it is not there yet. It installs nothing.
func Fetch(ctx context.Context, series string, progress io.Writer) (Kernel, error) {
	cache, err := os.UserCacheDir()
	if err != nil {
		return Kernel{}, err
	}
	cache = filepath.Join(cache, "gords")
	if err := os.MkdirAll(cache, 0o755); err != nil {
		return Kernel{}, err
	}
	// Filling a scratch folder and renaming it keeps an interrupted or a simultaneous
	// run from seeing half a kernel.
	scratch, err := os.MkdirTemp(cache, "partial-")
	if err != nil {
		return Kernel{}, err
	}
	defer func() { _ = os.RemoveAll(scratch) }()
	from, err := findSource(ctx, series, scratch)
	if err != nil {
		return Kernel{}, err
	}
	release, err := from.latest(ctx)
	if err != nil {
		return Kernel{}, err
	}
	k := Kernel{series, release, filepath.Join(cache, "linux-"+release+"-"+selection)}
	if _, err := os.Stat(k.image()); err == nil {
		return k, nil
	}
	fmt.Fprintf(progress, "fetching Linux %s into %s\n", k.Release, k.dir)
	if err := k.download(ctx, from, scratch); err != nil {
		return Kernel{}, fmt.Errorf("fetch Linux %s: %w", k.Release, err)
	}
	return k, nil
}

func (k Kernel) download(ctx context.Context, from source, scratch string) error {
	archives, err := from.download(ctx, k.Release, scratch)
	if err != nil {
		return err
	}
	tree := filepath.Join(scratch, "tree")
	for _, archive := range archives {
		if err := unpack(ctx, archive, tree); err != nil {
			return err
		}
	}
	if _, err := output(ctx, "", "/usr/sbin/depmod", "--basedir", tree, k.Release); err != nil {
		return err
	}
	if err := os.Rename(tree, k.dir); err != nil && !errors.Is(err, os.ErrExist) {
		return err
	}
	return nil
}

func unpack(ctx context.Context, archive, tree string) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	cmd := exec.CommandContext(ctx, "dpkg-deb", "--fsys-tarfile", archive)
	cmd.Stderr = os.Stderr
	stream, err := cmd.StdoutPipe()
	if err != nil {
		return err
	}
	if err := cmd.Start(); err != nil {
		return err
	}
	if err = extract(tar.NewReader(stream), tree); err == nil {
		_, err = io.Copy(io.Discard, stream)
	}
	if err != nil {
		cancel()
	}
	return errors.Join(err, cmd.Wait())
}

func extract(files *tar.Reader, tree string) error {
	for {
		header, err := files.Next()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		name := path.Clean(header.Name)
		if header.Typeflag != tar.TypeReg || !filepath.IsLocal(name) || !wanted(name) {
			continue
		}
		content, err := io.ReadAll(files)
		target := filepath.Join(tree, classicName(name))
		if err := errors.Join(err, os.MkdirAll(filepath.Dir(target), 0o755), os.WriteFile(target, content, 0o644)); err != nil {
			return err
		}
	}
}

// classicName returns where Debian 12 has a file of a newer kernel package.
func classicName(name string) string {
	if folder, file := path.Split(name); file == "vmlinuz" {
		return "boot/vmlinuz-" + path.Base(folder)
	}
	return strings.TrimPrefix(name, "usr/")
}

// selection names what wanted takes. Change both, or cached kernels would lack the new.
const selection = "2"

// wanted leaves out the drivers of hardware that a guest lacks, which are most
// of the package.
func wanted(name string) bool {
	if _, driver, ok := strings.Cut(path.Dir(name), "/kernel/drivers/"); ok {
		switch driver {
		case "char", "net", "net/bonding", "virtio", "infiniband/core", "infiniband/sw/rxe", "infiniband/sw/siw":
			return true
		}
		return false
	}
	return !strings.HasPrefix(name, "usr/share/") && !strings.Contains(name, "/kernel/sound/")
}

// output runs a host program. Its error carries what the program said.
func output(ctx context.Context, dir, program string, args ...string) (string, error) {
	var stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Dir, cmd.Stderr = dir, &stderr
	stdout, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("%s %s: %w: %s", program, strings.Join(args, " "), err, bytes.TrimSpace(stderr.Bytes()))
	}
	return string(stdout), nil
}
