//go:build linux && !gords_portable

package tcp

import (
	"testing"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/internal/core/transport"
)

func TestALinkThatMayBeUnderTLSCannotSplice(t *testing.T) {
	for _, l := range []transport.Link{&secureLink{}, pending{}} {
		if _, can := l.(transport.Splicer); can {
			t.Errorf("%T would send pages in plain text", l)
		}
	}
}

func TestALinkThatCannotSpliceCopies(t *testing.T) {
	for name, harm := range map[string]func(*pipe){
		"vmsplice fails": func(p *pipe) { _ = unix.Close(p.in); p.in = -1 },
		"splice fails": func(p *pipe) {
			reader := p.out // which vmsplice needs open
			p.out = -1
			t.Cleanup(func() { _ = unix.Close(reader) })
		},
	} {
		t.Run(name, func(t *testing.T) {
			pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
			if err != nil {
				t.Fatal(err)
			}
			owner, harmed := &listener{}, newPipe()
			near, far := &plainLink{link: &link{owner: owner, fd: pair[0]}}, &link{fd: pair[1]}
			defer near.Close()
			defer far.Close()
			harm(harmed)
			owner.spare.put(harmed)

			if n, err := near.Splice([][]byte{[]byte("head "), []byte("pages")}); n != 10 || err != nil || !near.copies {
				t.Fatalf("took %d bytes with error %v; copies is %v", n, err, near.copies)
			}
			got := make([]byte, 32)
			if n, err := far.Read([][]byte{got}); string(got[:n]) != "head pages" {
				t.Errorf("read %q and error %v", got[:n], err)
			}
		})
	}
}

// LinkOn returns a link on any descriptor.
func LinkOn(fd int) transport.Link { return &link{fd: fd} }
