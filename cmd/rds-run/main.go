//go:build linux && !gords_portable

// Rds-run runs a program that was written for the kernel's AF_RDS on gords, with
// no root, no module and no change to the program.
package main

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"strings"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/gords/gords/cmd/internal/cli"
	"github.com/gords/gords/cmd/internal/run/emulate"
	"github.com/gords/gords/cmd/internal/run/preload"
	"github.com/gords/gords/cmd/internal/run/seccomp"
	"github.com/gords/gords/cmd/internal/run/supervise"
	"github.com/gords/gords/internal/logqueue"
)

const name = "rds-run"

func main() {
	var status int
	var err error
	switch supervisor := supervise.Connect(); {
	case supervisor != nil:
		status, err = serve(supervisor, os.Args[1:])
	case emulate.IsNodeHost():
		emulate.HostNode()
	case supervise.IsLauncher():
		status, err = supervise.Launch(os.Args[1:])
	default:
		status, err = supervise.Front(seccomp.CheckAccess)
	}
	if err != nil {
		fmt.Fprintf(os.Stderr, "%s: %v\n", name, err)
	}
	os.Exit(status)
}

// serve is the supervisor. It alone reads the flags, since a file that they name
// may be a pipe.
func serve(supervisor *supervise.Supervisor, args []string) (status int, err error) {
	runtime.LockOSThread() // /proc/self shows this thread, so no goroutine may get it and change it
	probeErr := supervisor.Probed()
	c := cli.New(name, "[flags] PROGRAM [ARG...]", os.Stdout, os.Stderr)
	c.SetInterspersed(false)
	config := emulate.Config{Linger: 3 * time.Second}
	cli.NodeFlags(c, &config.Node)
	cli.Duration(c, &config.Linger, "linger", "", 0, 24*time.Hour, "how long a closed socket waits for its datagrams to be acknowledged (default 3s)")
	library := c.String("preload", "", "the library that spares dynamically linked programs most traps: a `FILE`, or none (default: the installed one)")
	verbose := c.BoolP("verbose", "v", false, "log what the program asks for and is not supported, and changes of links")
	switch status, ok := c.Parse(args); {
	case !ok && status == 0:
		return 0, nil
	case !ok:
		return supervise.Failed, nil
	case c.NArg() == 0:
		return supervise.Failed, errors.New("no program given; name one, as in rds-run ./server 10.0.0.1")
	case probeErr != nil:
		return supervise.Failed, probeErr
	}

	var s service
	if config.Log, s.log = logqueue.Wrap(newLogger(*verbose)); *verbose {
		config.Node.Logger = config.Log
	}
	if err := enableLibrary(*library, config.Log); err != nil {
		return supervise.Failed, err
	}
	config.Node.BurstGap = time.Millisecond // a trap alone takes longer than the default
	if !config.Node.BusyPoll {              // calls come one at a time, and waking another thread costs more than serving one
		runtime.GOMAXPROCS(1)
		config.Node.Spin = -1
	}
	if s.Emulator, err = emulate.New(config); err != nil {
		return supervise.Failed, err
	}
	if err := supervisor.Prepare(); err != nil {
		return supervise.Failed, err
	}
	listener, err := seccomp.Start(emulate.Rules(), preload.Exempt, func() error { return supervisor.Spawn(c.Args()) })
	if err != nil {
		return supervise.Failed, err
	}
	s.Serve(listener)
	supervisor.Run(s)
	return 0, nil
}

// enableLibrary takes the value of --preload. Only the default may be missing.
func enableLibrary(path string, log *zap.Logger) error {
	switch {
	case strings.EqualFold(path, "none"):
	case path != "":
		if err := preload.Enable(path); err != nil {
			return fmt.Errorf("cannot preload %s (%w); name librds-run.so, or none", path, err)
		}
	default:
		if err := preload.Enable(preload.Installed()); err != nil {
			log.Info(fmt.Sprintf("no library is preloaded (%v), so all socket calls are trapped and slow; make install builds it", err))
		}
	}
	return nil
}

func newLogger(verbose bool) *zap.Logger {
	least := zap.WarnLevel
	if verbose {
		least = zap.InfoLevel
	}
	encoder := zapcore.NewConsoleEncoder(zapcore.EncoderConfig{
		NameKey: "name", MessageKey: "message", ConsoleSeparator: ": ", EncodeDuration: zapcore.StringDurationEncoder,
	})
	return zap.New(zapcore.NewCore(encoder, zapcore.Lock(os.Stderr), least)).Named(name)
}

// service is the emulator as its supervisor sees it.
type service struct {
	*emulate.Emulator
	log *logqueue.Queue
}

func (s service) Settle() {
	s.AwaitClosed()
	s.log.Flush()
}

func (s service) Release(force bool) bool {
	defer s.log.Flush()
	return s.StopNodes(force)
}
