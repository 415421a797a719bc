// Package cli is what the commands share: flags that parse as GNU getopt's do,
// the version, the usage text and the form of errors.
package cli

import (
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"

	"github.com/spf13/pflag"

	"github.com/gords/gords/internal/version"
)

// Version returns the project's version and, if the build recorded it, the commit.
func Version() string {
	if version.Commit() == "" {
		return version.Release
	}
	return fmt.Sprintf("%s (gords %s)", version.Release, version.Commit())
}

// sharedName matches a command that Oracle's rds-tools has too, where a text tells the user to run it.
var sharedName = regexp.MustCompile(`\brds-(info|ping|stress)( |$)`)

// OwnNames gives the commands in text the names that the packages install, such as gords-info,
// if this one was run by such a name. The usual names may then be those of rds-tools.
func OwnNames(text string) string {
	if !strings.HasPrefix(filepath.Base(os.Args[0]), "gords-") {
		return text
	}
	return sharedName.ReplaceAllString(text, "go$0")
}

// Command is the flags and the output of one run of a command.
type Command struct {
	*pflag.FlagSet
	Stdout, Stderr io.Writer
	// HelpStatus is the exit status after -h, and UnknownFlagStatus that after
	// a flag that does not exist or lacks its value. The C tools differ in
	// both. The defaults are 0 and 1. After --help it is always 0, and after a bad value 1.
	HelpStatus, UnknownFlagStatus int
	// Report, if set, takes the text of an error in place of standard error.
	Report func(text string)

	synopsis      string
	help, version bool
	// afterParse holds the work of flags that depend on each other.
	afterParse []func() error
	// ends holds the addresses of each host that was given.
	ends map[*netip.Addr][]netip.Addr
	tls  tlsFiles
}

// New returns a command that has --help and --version. The synopsis follows
// "usage: NAME " and may go on for several lines.
func New(name, synopsis string, stdout, stderr io.Writer) *Command {
	c := &Command{
		FlagSet: pflag.NewFlagSet(OwnNames(name), pflag.ContinueOnError),
		Stdout:  stdout, Stderr: stderr, UnknownFlagStatus: 1, synopsis: OwnNames(synopsis), ends: map[*netip.Addr][]netip.Addr{},
	}
	c.SortFlags = false
	c.SetOutput(io.Discard)
	c.BoolVarP(&c.help, "help", "h", false, "print this text")
	c.BoolVar(&c.version, "version", false, "print the version")
	return c
}

// Parse reads the arguments that follow the command's name. A long flag may be
// cut to any unique prefix. If ok is false, Parse has printed the usage, the
// version or an error, and the command must exit with status.
func (c *Command) Parse(args []string) (status int, ok bool) {
	var names []string
	c.VisitAll(func(f *pflag.Flag) { names = append(names, f.Name) })
	c.SetNormalizeFunc(func(_ *pflag.FlagSet, name string) pflag.NormalizedName {
		if found := completions(names, name); len(found) == 1 {
			name = found[0]
		}
		return pflag.NormalizedName(name)
	})

	err := c.FlagSet.Parse(args)
	if err != nil && c.Report != nil { // which may depend on a later flag
		c.ParseErrorsAllowlist.UnknownFlags = true
		_ = c.ParseAll(args, func(f *pflag.Flag, value string) error {
			_ = f.Value.Set(value)
			return nil
		})
	}
	var invalid *pflag.InvalidValueError
	var unknown *pflag.NotExistError
	switch {
	case errors.As(err, &invalid):
		return c.Fail(fmt.Errorf("bad value %q for %s: %w", invalid.GetValue(), title(invalid.GetFlag()), invalid.Unwrap())), false
	case errors.As(err, &unknown) && unknown.GetSpecifiedShortnames() == "":
		if found := completions(names, unknown.GetSpecifiedName()); len(found) > 1 {
			err = fmt.Errorf("flag --%s is ambiguous: it could be --%s", unknown.GetSpecifiedName(), strings.Join(found, " or --"))
		}
		fallthrough
	case err != nil:
		c.Fail(fmt.Errorf("%w; %s -h lists the flags", err, c.Name()))
		return c.UnknownFlagStatus, false
	case c.help && slices.ContainsFunc(args, isLongHelp):
		c.printUsage(c.Stdout)
		return 0, false
	case c.help: // scripts read the version of a C tool from its -h
		c.PrintUsage()
		return c.HelpStatus, false
	case c.version:
		c.printVersion(c.Stdout)
		return 0, false
	}
	for _, finish := range c.afterParse {
		if err := finish(); err != nil {
			return c.Fail(err), false
		}
	}
	return 0, true
}

func isLongHelp(arg string) bool {
	return slices.Contains([]string{"--h", "--he", "--hel", "--help"}, arg)
}

// completions returns the names that prefix may stand for.
func completions(names []string, prefix string) []string {
	var found []string
	for _, name := range names {
		if name == prefix {
			return []string{name}
		}
		if strings.HasPrefix(name, prefix) {
			found = append(found, name)
		}
	}
	return found
}

func title(f *pflag.Flag) string {
	if f.Shorthand == "" {
		return "--" + f.Name
	}
	return fmt.Sprintf("-%s (--%s)", f.Shorthand, f.Name)
}

func (c *Command) printVersion(w io.Writer) { fmt.Fprintf(w, "%s version %s\n", c.Name(), Version()) }

// PrintUsage writes the version, the synopsis and the flags to standard error.
func (c *Command) PrintUsage() { c.printUsage(c.Stderr) }

func (c *Command) printUsage(w io.Writer) {
	c.printVersion(w)
	// That a switch also takes a value is noise. Blanks keep the columns.
	const boolValues = "[=true|false]"
	flags := strings.ReplaceAll(c.FlagUsagesWrapped(ScreenWidth), boolValues, strings.Repeat(" ", len(boolValues)))
	fmt.Fprintf(w, "usage: %s %s\n\n%s", c.Name(), c.synopsis, flags)
}

// Fail prints err to standard error and returns the exit status 1.
func (c *Command) Fail(err error) int {
	if c.Report != nil {
		c.Report(Describe(err))
	} else {
		c.Warn(Describe(err))
	}
	return 1
}

// Warn prints a message to standard error: on one line, or on a terminal in lines of whole words.
func (c *Command) Warn(text string) {
	width, _ := TerminalSize(c.Stderr)
	lines := Wrap(strings.Split(c.Name()+": "+OwnNames(text), "\n"), width)
	fmt.Fprintln(c.Stderr, strings.Join(lines, "\n"))
}

// Describe returns the text of err. If err has an errno, the text ends as the
// C tools' does, in ", errno: 111 (Connection refused)".
func Describe(err error) string {
	var errno syscall.Errno
	if !errors.As(err, &errno) || errno == 0 {
		return err.Error()
	}
	cause := errno.Error()
	text := strings.TrimSuffix(err.Error(), ": "+cause)
	return fmt.Sprintf("%s, errno: %d (%s)", text, int(errno), strings.ToUpper(cause[:1])+cause[1:])
}
