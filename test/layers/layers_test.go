// Package layers checks the imports against the table in docs/architecture.md.
package layers

import (
	"os"
	"os/exec"
	"path"
	"regexp"
	"strings"
	"testing"
)

const module = "github.com/gords/gords/"

// readRows returns the row of each folder, counted through both tables of the page.
func readRows(t *testing.T) (rows map[string]int, shipped int) {
	t.Helper()
	page, err := os.ReadFile("../../docs/architecture.md")
	if err != nil {
		t.Fatal(err)
	}
	_, text, _ := strings.Cut(string(page), "## Packages")
	text, _, _ = strings.Cut(text, "\n## ")
	rows = map[string]int{}
	for row, line := range strings.Split(text, "\n") {
		if strings.HasPrefix(line, "The rest is not part") {
			shipped = row
		}
		if !strings.HasPrefix(line, "| `") {
			continue
		}
		parent := "."
		for _, name := range regexp.MustCompile("`([^`]+)`").FindAllStringSubmatch(strings.Split(line, "|")[1], -1) {
			folder := strings.TrimSuffix(name[1], "/...")
			if _, err := os.Stat("../../" + folder); err != nil {
				folder = path.Join(parent, folder)
			} else {
				parent = path.Dir(folder)
			}
			rows[folder] = row
		}
	}
	return rows, shipped
}

func TestImportsPointDown(t *testing.T) {
	rows, shipped := readRows(t)
	rowOf := func(folder string) int {
		// A folder's row covers those within it only where nothing imports them.
		for within := folder; within != "."; within = path.Dir(within) {
			if row, listed := rows[within]; listed && (within == folder || within == "cmd" || row > shipped) {
				return row
			}
		}
		t.Errorf("%s is not in the table", folder)
		return 0
	}
	listing, err := exec.CommandContext(t.Context(), "go", "list", "-f", `{{.ImportPath}} {{join .Imports " "}}`, module+"...").Output()
	if err != nil {
		t.Fatal(err)
	}
	for line := range strings.Lines(string(listing)) {
		names := strings.Fields(line)
		from := strings.TrimPrefix(names[0], module)
		row := rowOf(from)
		for _, name := range names[1:] {
			if to, ours := strings.CutPrefix(name, module); ours && row < shipped && (rowOf(to) <= row || rowOf(to) > shipped) {
				t.Errorf("%s imports %s, which is not below it", from, to)
			}
		}
	}
}
