package cli

import (
	"io"
	"os"
	"regexp"
	"strings"

	"golang.org/x/term"
)

// The size of the smallest terminal in use.
const ScreenWidth, ScreenHeight = 80, 24

// TerminalSize returns zeros unless w is a terminal.
func TerminalSize(w io.Writer) (width, height int) {
	f, ok := w.(*os.File)
	if !ok || !term.IsTerminal(int(f.Fd())) {
		return 0, 0
	}
	width, height, err := term.GetSize(int(f.Fd()))
	if err != nil || width == 0 || height == 0 {
		return ScreenWidth, ScreenHeight
	}
	return width, height
}

// Wrap breaks lines at spaces, and keeps a command in one piece so that it can be copied.
// A width of 0 has no limit.
func Wrap(long []string, width int) []string {
	const indent = "            "
	var lines []string
	for _, rest := range long {
		for width > 2*len(indent) && len(rest) > width {
			cut := strings.LastIndexByte(rest[:width+1], ' ')
			for _, span := range commandForm.FindAllStringIndex(rest, -1) {
				if len(indent) < span[0] && span[0] < cut && cut < span[1] {
					cut = span[0] - 1
				}
			}
			if cut <= len(indent) {
				break
			}
			lines, rest = append(lines, strings.TrimRight(rest[:cut], " ")), indent+strings.TrimLeft(rest[cut:], " ")
		}
		lines = append(lines, rest)
	}
	return lines
}

// commandForm matches what is in quotes, and a word with its flags, such as "kill -CONT 1111" or "rds-info --why -v".
var commandForm = regexp.MustCompile(`"[^"]*"\S*|\S+( --?[a-zA-Z]\S*( \d+)?)+`)
