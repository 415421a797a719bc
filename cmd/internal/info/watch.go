//go:build linux && !gords_portable

package info

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"
	"time"
	"unicode/utf8"

	"golang.org/x/sys/unix"
	"golang.org/x/term"

	"github.com/gords/gords/cmd/internal/cli"
	"github.com/gords/gords/internal/report"
)

// Watch shows a new report at each interval until ctx ends. With no section
// chosen, that is a dashboard. On a terminal it takes over the screen, and q
// ends it too; elsewhere it prints one frame after another.
func Watch(ctx context.Context, w io.Writer, q report.Query, o Options, interval time.Duration) error {
	ctx, quit := context.WithCancel(ctx)
	defer quit()
	s := openScreen(w, quit)
	defer s.close()
	resized := make(chan os.Signal, 1)
	signal.Notify(resized, syscall.SIGWINCH)
	defer signal.Stop(resized)

	v := view{Options: o}
	for tick := time.Tick(interval); ; {
		r, err := Collect(ctx, q)
		if ctx.Err() != nil {
			return nil
		}
		if err != nil {
			return err
		}
		v.earlier, v.Report = v.Report, r
		if v.earlier == nil {
			v.earlier = r
		}
		for due := false; !due; {
			if err := s.draw(&v, interval); err != nil {
				return err
			}
			select {
			case <-ctx.Done():
				return nil
			case <-resized:
			case <-tick:
				due = true
			}
		}
	}
}

const (
	// The live screen is the alternate one, with no cursor and no wrapping.
	enterScreen = "\x1b[?1049h\x1b[?25l\x1b[?7l"
	leaveScreen = "\x1b[?7h\x1b[?25h\x1b[?1049l"
	cursorHome  = "\x1b[H"
	clearLine   = "\x1b[2K"
	clearBelow  = "\x1b[J"
)

// screen is where frames go.
type screen struct {
	w io.Writer
	// terminal is nil unless w is one, and keyboard unless we read keys.
	terminal, keyboard *os.File
	cooked             *term.State
}

func openScreen(w io.Writer, quit func()) *screen {
	s := &screen{w: w}
	f, ok := w.(*os.File)
	if !ok || !term.IsTerminal(int(f.Fd())) || os.Getenv("TERM") == "dumb" {
		return s
	}
	s.terminal = f
	fmt.Fprint(w, enterScreen)
	// A job in the background would be stopped for changing the terminal's mode.
	if group, err := unix.IoctlGetInt(int(f.Fd()), unix.TIOCGPGRP); err != nil || group != unix.Getpgrp() {
		return s
	}
	// Unlike standard input, a file of our own can be closed to end a read.
	keyboard, err := os.Open("/dev/tty")
	if err != nil {
		return s
	}
	s.keyboard = keyboard
	s.cooked, _ = term.MakeRaw(int(f.Fd())) // without it, Ctrl-C still works
	go func() {
		defer quit()
		for keys := make([]byte, 64); ; {
			if n, err := keyboard.Read(keys); err != nil || bytes.ContainsAny(keys[:n], "qQ\x03\x04") {
				return
			}
		}
	}()
	return s
}

func (s *screen) close() {
	if s.cooked != nil {
		_ = term.Restore(int(s.terminal.Fd()), s.cooked) // it fails only if the terminal is gone
	}
	if s.keyboard != nil {
		s.keyboard.Close()
	}
	if s.terminal != nil {
		fmt.Fprint(s.w, leaveScreen)
	}
}

func (s *screen) draw(v *view, interval time.Duration) error {
	heading := fmt.Sprintf(cli.OwnNames("rds-info at %s, every %v: %s"), v.Time.Format(time.TimeOnly), interval, v.census())
	if s.terminal == nil {
		_, err := fmt.Fprintf(s.w, "%s\n\n", strings.Join(v.frame(heading, 0, 0), "\n"))
		return err
	}
	width, height := cli.TerminalSize(s.terminal)
	lines := v.frame(heading+"; q quits", width, height)
	lines[0] = cli.Wrap(lines[:1], width)[0]
	var text strings.Builder
	for i, line := range lines[:min(len(lines), height)] {
		if i > 0 {
			text.WriteString("\r\n")
		}
		if utf8.RuneCountInString(line) > width { // half a number must not pass for a whole one
			line = fmt.Sprintf("%.*s>", width-1, line)
		}
		text.WriteString(clearLine + line)
	}
	if len(lines) < height {
		text.WriteString("\r\n" + clearBelow)
	}
	_, err := io.WriteString(s.w, cursorHome+text.String())
	return err
}

func (v *view) frame(heading string, width, height int) []string {
	switch {
	case len(v.Nodes) == 0:
		return []string{heading, "", "no node runs"}
	case len(v.Flags) > 0 && height > 0 && len(v.Findings) > 0: // the screen shows only the top
		sections := v.lines()
		if own := slices.Index(sections, findingsTitle); own > 0 {
			sections = sections[:own-1]
		}
		return slices.Concat([]string{heading}, v.findingsPanel(width, height-1), sections)
	case len(v.Flags) > 0:
		return append([]string{heading}, v.lines()...)
	default:
		return append([]string{heading}, v.dashboard(width, max(height-1, 0))...)
	}
}
