//go:build linux && !gords_portable

package main

import (
	"bufio"
	"io"
	"os"
	"runtime/debug"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
	"golang.org/x/sys/unix"

	"github.com/gords/gords/internal/logqueue"
)

// newLogger returns a logger that never waits for w. Its Sync waits for a second at most.
func newLogger(w io.Writer, level, format string) *zap.Logger {
	encoding := zap.NewProductionEncoderConfig()
	encoding.EncodeTime = zapcore.ISO8601TimeEncoder
	encoder := zapcore.NewConsoleEncoder(encoding)
	if format == "json" {
		encoder = zapcore.NewJSONEncoder(encoding)
	}
	least, _ := zapcore.ParseLevel(level) // the flag allows only valid ones
	logger, _ := logqueue.Wrap(zap.New(zapcore.NewCore(encoder, zapcore.AddSync(w), least)))
	return logger
}

// duplicateStderr returns another descriptor for standard error. A write to it
// fails when its reader has gone, where one to descriptor 2 would end the process.
func duplicateStderr() *os.File {
	fd, err := unix.FcntlInt(uintptr(unix.Stderr), unix.F_DUPFD_CLOEXEC, 3)
	if err != nil {
		return os.Stderr
	}
	return os.NewFile(uintptr(fd), "log")
}

// captureStderr makes log lines of what libraries such as libibverbs print, until
// release is called. The report of a crash still goes straight to stderr.
func captureStderr(stderr *os.File, log *zap.Logger) (release func()) {
	r, w, err := os.Pipe()
	if err != nil || stderr == os.Stderr {
		return func() {}
	}
	defer w.Close()
	// Neither fails on descriptors that are open.
	_ = debug.SetCrashOutput(stderr, debug.CrashOptions{})
	_ = unix.SetNonblock(int(w.Fd()), true) // nobody reads during a crash
	_ = unix.Dup3(int(w.Fd()), unix.Stderr, 0)
	done := make(chan struct{})
	go func() {
		defer close(done)
		defer r.Close()
		for lines := bufio.NewReader(r); ; {
			line, _, err := lines.ReadLine()
			if err != nil {
				return
			}
			log.Warn("a library wrote to standard error", zap.String("text", string(line)))
		}
	}()
	return func() {
		if raw, err := stderr.SyscallConn(); err == nil {
			_ = raw.Control(func(fd uintptr) { _ = unix.Dup3(int(fd), unix.Stderr, 0) })
		}
		_ = r.SetReadDeadline(time.Now().Add(time.Second))
		<-done
		_ = debug.SetCrashOutput(nil, debug.CrashOptions{})
	}
}
