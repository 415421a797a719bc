//go:build linux && !gords_portable

package control

import (
	"errors"
	"io"
	"net"
	"os"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
)

func TestNobodyIsTrustedWhereTheKernelNamesTheAskerAsThePeer(t *testing.T) {
	honest := askPeer
	t.Cleanup(func() { askPeer = honest })
	askPeer = func(int) (*unix.Ucred, error) {
		return &unix.Ucred{Pid: int32(os.Getpid()), Uid: uint32(os.Geteuid()), Gid: uint32(os.Getegid())}, nil
	}
	service := testService(t)
	server, err := Listen(service)
	if err != nil {
		t.Fatal(err)
	}
	defer server.Close()

	conn, err := net.Dial("unix", Node{Addr: service.Addr}.socketName())
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	if greeting, _ := io.ReadAll(conn); !strings.Contains(string(greeting), "gVisor") {
		t.Errorf("the node greeted with %s", greeting)
	}
	if _, _, _, err := Attach(service.Addr, Binding{Port: 7}, true, nil); !errors.Is(err, errNoPeerCredentials) {
		t.Errorf("Attach = %v", err)
	}
}

func TestAMemberOfTheGroupCannotReload(t *testing.T) {
	if err := reloadFor(credentials{uid: os.Geteuid() + 1, groups: []int{os.Getegid()}}); !errors.Is(err, syscall.EACCES) {
		t.Errorf("got %v", err)
	}
}
