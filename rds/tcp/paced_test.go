package tcp

import (
	"bytes"
	"crypto/rand"
	"errors"
	"io"
	"slices"
	"testing"

	"golang.org/x/sys/unix"
)

func TestPacedReadsFillTheBuffersInOrder(t *testing.T) {
	for _, size := range []int{1, pacedRead - 1, pacedRead, pacedRead + 1, 2 * pacedRead, 2*pacedRead + 7} {
		pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _, _ = unix.Close(pair[0]), unix.Close(pair[1]) })
		near, far := &link{fd: pair[0]}, &link{fd: pair[1], paced: &pacedReader{}}
		sent := make([]byte, size)
		_, _ = rand.Read(sent)
		if _, err := near.Write([][]byte{sent}); err != nil {
			t.Fatal(err)
		}
		bufs := [][]byte{make([]byte, 7), nil, make([]byte, pacedRead), make([]byte, pacedRead)}
		if n, err := far.Read(bufs); n != size || err != nil || !bytes.Equal(slices.Concat(bufs...)[:n], sent) {
			t.Errorf("of %d bytes, read %d or other ones, with error %v", size, n, err)
		}
		if n, err := far.Read(bufs); n != 0 || err != nil {
			t.Errorf("after %d bytes, read %d more with error %v", size, n, err)
		}
		near.Shutdown()
		if _, err := far.Read(bufs); !errors.Is(err, io.EOF) {
			t.Errorf("after %d bytes, the stream ended with %v", size, err)
		}
	}
}
