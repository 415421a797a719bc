//go:build linux && !gords_portable

package vm

import (
	"bufio"
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"sync"
	"syscall"
)

// exitMark precedes the exit status with which serve.sh ends a script's output.
const exitMark = "\x1eexit "

// ErrLost reports that a guest stopped or did not finish a script in time.
var ErrLost = errors.New("the guest is lost")

// Guest is one running machine.
type Guest struct {
	qemu     *exec.Cmd
	scripts  io.Writer
	statuses chan int // closed when QEMU has exited
	console  string   // the file that takes the kernel's and QEMU's messages

	mu    sync.Mutex
	print func(line string)
}

func startGuest(args []string, cables []*os.File, console string) (*Guest, error) {
	log, err := os.OpenFile(console, os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o644)
	if err != nil {
		return nil, err
	}
	defer log.Close()
	g := &Guest{statuses: make(chan int, 1), console: console, print: func(string) {}}
	g.qemu = exec.Command("qemu-system-x86_64", append(args,
		"-chardev", "file,id=console,append=on,path="+escape(console), "-serial", "chardev:console",
		"-chardev", "stdio,id=scripts,signal=off", "-device", "virtio-serial-pci", "-device", "virtserialport,chardev=scripts")...)
	g.qemu.Stderr, g.qemu.ExtraFiles = log, cables
	g.qemu.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL, Setpgid: true}
	if g.scripts, err = g.qemu.StdinPipe(); err != nil {
		return nil, err
	}
	replies, err := g.qemu.StdoutPipe()
	if err != nil {
		return nil, err
	}
	if err := g.qemu.Start(); err != nil {
		return nil, err
	}
	go g.readReplies(bufio.NewReader(replies))
	return g, nil
}

func (g *Guest) readReplies(replies *bufio.Reader) {
	defer close(g.statuses)
	for {
		line, err := replies.ReadString('\n')
		if err != nil {
			_ = g.qemu.Wait() // the console says why
			return
		}
		text, status, ended := strings.Cut(strings.TrimSuffix(line, "\n"), exitMark)
		if text != "" || !ended {
			g.mu.Lock()
			g.print(text)
			g.mu.Unlock()
		}
		if code, err := strconv.Atoi(status); err == nil {
			g.statuses <- code
		}
	}
}

// Run runs a script under bash -e, as root, and returns its exit status. Each
// line of output goes to print, as does that of processes left in the
// background, until the next Run. After an error the guest is of no more use.
func (g *Guest) Run(ctx context.Context, script string, print func(line string)) (int, error) {
	g.mu.Lock()
	g.print = print
	g.mu.Unlock()
	// If this write fails QEMU has exited, which await reports.
	fmt.Fprintln(g.scripts, base64.StdEncoding.EncodeToString([]byte(script)))
	return g.await(ctx)
}

func (g *Guest) await(ctx context.Context) (int, error) {
	select {
	case status, running := <-g.statuses:
		if !running {
			return 0, fmt.Errorf("%w: QEMU exited\n%s", ErrLost, g.Console())
		}
		return status, nil
	case <-ctx.Done():
		return 0, fmt.Errorf("%w: %w\n%s", ErrLost, ctx.Err(), g.Console())
	}
}

// Console returns the last messages of the kernel and of QEMU.
func (g *Guest) Console() string {
	text, err := os.ReadFile(g.console)
	if err != nil {
		return err.Error()
	}
	lines := strings.Split(strings.TrimSpace(strings.ReplaceAll(string(text), "\r", "")), "\n")
	return strings.Join(lines[max(0, len(lines)-80):], "\n")
}

func (g *Guest) stop() {
	_ = g.qemu.Process.Kill() // it may have exited
	for range g.statuses {
	}
}

// escape protects a value inside one of QEMU's comma-separated options.
func escape(value string) string { return strings.ReplaceAll(value, ",", ",,") }

// Quote makes text one word of a script.
func Quote(text string) string { return "'" + strings.ReplaceAll(text, "'", `'\''`) + "'" }
