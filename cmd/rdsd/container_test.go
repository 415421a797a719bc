//go:build linux && !gords_portable

package main

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"github.com/gords/gords/cmd/internal/info"
	"github.com/gords/gords/internal/report"
	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/testnet"
)

// attachOnce is a client that fails unless it gets a socket of rdsd.
func attachOnce(args []string) error {
	s, err := rds.Listen(args[0])
	if err != nil {
		return err
	}
	defer s.Close()
	found, err := info.Collect(context.Background(), report.Query{Only: []netip.Addr{s.Addr().IP}})
	if err == nil && (len(found.Nodes) != 1 || found.Nodes[0].Kind != "rdsd" || len(found.Sockets) == 0) {
		err = fmt.Errorf("it is not attached: %+v", found.Nodes)
	}
	return err
}

// place is where and as whom a process runs.
type place struct {
	uid, gid uint32
	// namespaces are its own. In a user namespace it is root, and alone.
	namespaces uintptr
	env        string
}

func (p place) apply(cmd *exec.Cmd) {
	cmd.Path, cmd.Dir = "/proc/self/exe", "/" // other users may not reach the build directory
	cmd.Env = append(cmd.Env, strings.Fields(p.env)...)
	attr := cmd.SysProcAttr
	attr.Cloneflags, attr.Credential = p.namespaces, &syscall.Credential{Uid: p.uid, Gid: p.gid}
	if p.namespaces&syscall.CLONE_NEWPID != 0 {
		attr.Pdeathsig = 0 // it would take its parent, which it cannot see, for dead
	}
	if p.namespaces&syscall.CLONE_NEWUSER != 0 {
		attr.Credential, attr.GidMappingsEnableSetgroups = &syscall.Credential{}, true
		attr.UidMappings = []syscall.SysProcIDMap{{HostID: int(p.uid), Size: 1}}
		attr.GidMappings = []syscall.SysProcIDMap{{HostID: int(p.gid), Size: 1}}
	}
}

func needContainers(t *testing.T) {
	cmd := exec.Command("", "-test.run=^$")
	cmd.Err, cmd.SysProcAttr, cmd.Env = nil, &syscall.SysProcAttr{}, []string{"GORACE=atexit_sleep_ms=0"}
	place{uid: 1500, gid: 1500, namespaces: syscall.CLONE_NEWUSER | syscall.CLONE_NEWPID | syscall.CLONE_NEWNET}.apply(cmd)
	if err := cmd.Run(); err != nil {
		testnet.Skip(t, "it needs root and namespaces: %v", err)
	}
	t.Parallel()
}

func TestWhoAttachesAcrossContainers(t *testing.T) {
	needContainers(t)
	const userNS, pidNS, netNS, nobody = syscall.CLONE_NEWUSER, syscall.CLONE_NEWPID, syscall.CLONE_NEWNET, 65534
	dir, err := os.MkdirTemp("/tmp", "rdsd") // a short path that others may enter
	check(t, err)
	t.Cleanup(func() { check(t, os.RemoveAll(dir)) })
	check(t, os.Chmod(dir, 0o777))
	root, sidecar, inDir := place{}, place{uid: 1000, gid: 1000, namespaces: pidNS}, "GORDS_CONTROL_DIR="+dir
	for name, c := range map[string]struct {
		daemon, program place
		refusal         string
	}{
		"rootless program, root's rdsd":   {root, place{1500, 1500, userNS, ""}, ""},
		"rootless stranger, root's rdsd":  {root, place{1600, 1600, userNS, ""}, "join the group"},
		"rootless program, outside user":  {sidecar, place{1500, 1500, userNS, "GORDS_TRUST=65534"}, "outside the user namespace"},
		"rootless program, directory":     {sidecar, place{1500, 1500, userNS | netNS, inDir}, ""},
		"stranger, directory":             {sidecar, place{1600, 1600, netNS, inDir}, "join the group"},
		"sidecar, not named":              {sidecar, place{2000, 1500, pidNS, ""}, "GORDS_TRUST"},
		"sidecar, named":                  {sidecar, place{2000, 1500, pidNS, "GORDS_TRUST=root,1000"}, ""},
		"sidecar, misnamed":               {sidecar, place{2000, 1500, pidNS, "GORDS_TRUST=1000,nob0dy"}, "no user here"},
		"outsider, rootless rdsd's group": {place{1000, 1000, userNS, ""}, place{1600, 1600, 0, "GORDS_TRUST=1000"}, "outside the user namespace"},
	} {
		t.Run(name, func(t *testing.T) {
			ip, group := testnet.Addr(t), 1500
			if c.daemon.namespaces&userNS != 0 {
				group = nobody // as every outsider's group appears there
			}
			spawnWith(t, "rdsd", c.daemon.apply, "--group", fmt.Sprint(group), "--control-dir", dir, ip.String())
			testnet.WaitFor(t, "the socket's file", func() bool {
				file, err := os.Stat(fmt.Sprintf("%s/%v:16385", dir, ip))
				return err == nil && file.Mode().Perm() == 0o666
			})
			output, err := spawnWith(t, "attach", c.program.apply, netip.AddrPortFrom(ip, 0).String()).wait()
			if (err == nil) != (c.refusal == "") || !strings.Contains(output, c.refusal) {
				t.Errorf("got %v and %q, want %q", err, output, c.refusal)
			}
		})
	}
}

func TestKilledDaemonsSocketFileIsReplacedAndRemoved(t *testing.T) {
	t.Parallel()
	dir, err := os.MkdirTemp("/tmp", "rdsd")
	check(t, err)
	t.Cleanup(func() { check(t, os.RemoveAll(dir)) })
	ip := testnet.Addr(t)
	first, _ := startLoggingDaemon(t, "--control-dir", dir, ip.String())
	first.kill()
	second, _ := startLoggingDaemon(t, "--control-dir", dir, ip.String())
	second.signal(t, syscall.SIGTERM)
	_, waitErr := second.wait()
	if left, err := os.ReadDir(dir); errors.Join(waitErr, err) != nil || len(left) > 0 {
		t.Errorf("rdsd ended with %v, and left %v, %v", waitErr, left, err)
	}
}

func TestPIDsAreThoseOfTheReadersNamespace(t *testing.T) {
	needContainers(t)
	ips, contained := testnet.Addrs(t, 2), place{namespaces: syscall.CLONE_NEWPID}
	daemon := spawnWith(t, "rdsd", contained.apply, ips[0].String())
	if node := awaitNode(t, ips[0]); node.PID != daemon.Process.Pid {
		t.Errorf("rdsd is pid %d, not %d", daemon.Process.Pid, node.PID)
	}
	for _, ip := range ips { // attached, and embedded
		want := spawnWith(t, "exchange", contained.apply, netip.AddrPortFrom(ip, 4000).String()).Process.Pid
		testnet.WaitFor(t, fmt.Sprint("a socket of pid ", want), func() bool {
			found, err := info.Collect(t.Context(), report.Query{Only: []netip.Addr{ip}})
			check(t, err)
			return len(found.Sockets) == 1 && found.Sockets[0].PID == want
		})
	}
}
