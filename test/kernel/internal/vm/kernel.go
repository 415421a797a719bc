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
	"regexp"
	"runtime"
	"strings"
)

// metaPackages maps a kernel series to the Debian 12 package that depends on
// its latest build.
var metaPackages = map[string]string{"6.1": "linux-image-amd64", "6.12": "linux-image-6.12-amd64"}

// Kernel is an unpacked kernel package.
type Kernel struct {
	Series  string // "6.12"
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

// Fetch returns the latest kernel of a series that apt knows, and downloads it
// into the user's cache if it is not there yet. It installs nothing.
func Fetch(ctx context.Context, series string, progress io.Writer) (Kernel, error) {
	meta, ok := metaPackages[series]
	if !ok {
		return Kernel{}, fmt.Errorf("no kernel series %q; choose 6.1 or 6.12", series)
	}
	depends, _ := output(ctx, "", "apt-cache", "depends", meta)
	match := regexp.MustCompile(`: linux-image-(` + regexp.QuoteMeta(series) + `\.\S+)`).FindStringSubmatch(depends)
	if match == nil {
		return Kernel{}, fmt.Errorf("apt knows no %s of series %s; on Debian 12, run apt-get update", meta, series)
	}
	cache, err := os.UserCacheDir()
	if err != nil {
		return Kernel{}, err
	}
	k := Kernel{series, match[1], filepath.Join(cache, "gords", "linux-"+match[1]+"-"+selection)}
	if _, err := os.Stat(k.image()); err == nil {
		return k, nil
	}
	fmt.Fprintf(progress, "fetching Linux %s into %s\n", k.Release, k.dir)
	if err := k.download(ctx); err != nil {
		return Kernel{}, fmt.Errorf("fetch Linux %s: %w", k.Release, err)
	}
	return k, nil
}

// download fills a scratch folder and renames it, so that an interrupted or a
// simultaneous run never sees half a kernel.
func (k Kernel) download(ctx context.Context) error {
	if err := os.MkdirAll(filepath.Dir(k.dir), 0o755); err != nil {
		return err
	}
	scratch, err := os.MkdirTemp(filepath.Dir(k.dir), "partial-")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(scratch) }()
	if _, err := output(ctx, scratch, "apt-get", "download", "linux-image-"+k.Release); err != nil {
		return fmt.Errorf("%w\nif the package lists are old, run apt-get update", err)
	}
	archives, _ := filepath.Glob(filepath.Join(scratch, "*.deb"))
	if len(archives) != 1 {
		return fmt.Errorf("apt-get download left %d packages, want 1", len(archives))
	}
	tree := filepath.Join(scratch, "tree")
	if err := unpack(ctx, archives[0], tree); err != nil {
		return err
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
		target := filepath.Join(tree, name)
		if err := errors.Join(err, os.MkdirAll(filepath.Dir(target), 0o755), os.WriteFile(target, content, 0o644)); err != nil {
			return err
		}
	}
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
