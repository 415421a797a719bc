package syserr

import (
	"errors"
	"io"
	"net"
	"os"
	"syscall"
	"testing"
)

func TestErrorsOfWindowsMatchTheUsualErrnos(t *testing.T) {
	for cause, want := range map[error]error{
		syscall.Errno(10061): syscall.ECONNREFUSED, syscall.Errno(10048): syscall.EADDRINUSE, syscall.Errno(10054): syscall.ECONNRESET,
		syscall.EMFILE: syscall.EMFILE, io.EOF: io.EOF,
	} {
		if err := Normalize(&net.OpError{Op: "dial", Err: os.NewSyscallError("connectex", cause)}); !errors.Is(err, want) {
			t.Errorf("%v does not match %v", err, want)
		}
	}
}
