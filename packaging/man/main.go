// Command man makes manual pages of the pages in docs/.
//
//	man [-packaged] DOCS MANDIR
package main

import (
	"flag"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/cpuguy83/go-md2man/v2/md2man"
)

// commands has what the line NAME says of each. Any other page is a guide, in section 7.
var commands = map[string]struct {
	section int
	summary string
	shared  bool // Oracle's rds-tools has the name too
}{
	"rds-info":   {1, "show the state of RDS, and why traffic is stuck", true},
	"rds-ping":   {1, "test whether a host answers over RDS", true},
	"rds-stress": {1, "put a measured and verified load on RDS", true},
	"rds-run":    {1, "run a program that was written for the kernel's RDS on gords", false},
	"rdsd":       {8, "let many programs share an RDS address", false},
}

// manual converts the pages of one installation.
type manual struct {
	// packaged gives the commands the names that they have in the packages.
	packaged bool
}

func main() {
	var m manual
	flag.BoolVar(&m.packaged, "packaged", false, "name the pages gords-info, gords-ping and gords-stress")
	flag.Parse()
	log.SetFlags(0)
	if flag.NArg() != 2 {
		log.Fatal("usage: man [-packaged] DOCS MANDIR")
	}
	if err := m.write(flag.Arg(0), flag.Arg(1)); err != nil {
		log.Fatal(err)
	}
}

func (m manual) write(docs, mandir string) error {
	files, err := os.ReadDir(docs)
	if err != nil {
		return err
	}
	for _, file := range files {
		doc, isPage := strings.CutSuffix(file.Name(), ".md")
		if !isPage {
			continue
		}
		text, err := os.ReadFile(filepath.Join(docs, file.Name()))
		if err != nil {
			return err
		}
		name, section := m.page(doc)
		folder := filepath.Join(mandir, fmt.Sprint("man", section))
		if err := os.MkdirAll(folder, 0o755); err != nil {
			return err
		}
		if err := os.WriteFile(filepath.Join(folder, fmt.Sprint(name, ".", section)), m.convert(doc, string(text)), 0o644); err != nil {
			return err
		}
	}
	return nil
}

func (m manual) page(doc string) (name string, section int) {
	command, ok := commands[doc]
	switch {
	case !ok:
		return "gords-" + doc, 7
	case command.shared && m.packaged:
		return "go" + doc, command.section
	}
	return doc, command.section
}

func (m manual) convert(doc, text string) []byte {
	title, body, _ := strings.Cut(strings.ReplaceAll(text, "\r\n", "\n"), "\n")
	name, section := m.page(doc)
	summary := strings.TrimPrefix(title, "# ")
	if command, ok := commands[doc]; ok {
		summary = command.summary
	}
	if m.packaged && commands[doc].shared {
		body = fmt.Sprintf("\nThis command is installed as `%s`. Unless Oracle's rds-tools has the name, `%s` runs it too.\n%s", name, doc, body)
	}
	head := fmt.Sprintf("%s %d \"\" gords \"gords manual\"\n===\n\n# NAME\n\n%s - %s\n\n# DESCRIPTION\n", name, section, name, summary)
	roff := md2man.Render([]byte(head + m.simplify(body)))
	// Names and flags must stay whole, with a plain minus sign, so that they can be copied.
	const wholeWords = "\n.nr HY 0\n.nh\n.ad l\n.char - \\-"
	return []byte(strings.Replace(string(roff), "\n.SH NAME", wholeWords+"\n.SH NAME", 1))
}

// simplify rewrites the headings, links and tables outside blocks of code.
func (m manual) simplify(body string) string {
	parts := strings.Split(body, "```")
	for i := 0; i < len(parts); i += 2 {
		parts[i] = link.ReplaceAllStringFunc(parts[i], m.reference)
		parts[i] = heading.ReplaceAllStringFunc(parts[i], strings.ToUpper)
		parts[i] = table.ReplaceAllStringFunc(parts[i], definitions)
	}
	return strings.Join(parts, "```")
}

var (
	link    = regexp.MustCompile(`!?\[([^\[\]]*)\]\(([^ )#]*)(#[^ )]*)?\)`)
	heading = regexp.MustCompile("(?m)^## [^`\n]*$")
	table   = regexp.MustCompile(`(?m)(^\|.*\|\n){3,}`)
	cell    = regexp.MustCompile(`((?:\\.|[^|\\])*)\|`)
)

// reference makes a link to another page the name of its manual page.
func (m manual) reference(markdown string) string {
	match := link.FindStringSubmatch(markdown)
	text, target := match[1], match[2]
	doc, isPage := strings.CutSuffix(target, ".md")
	name, section := m.page(doc)
	switch {
	case strings.HasPrefix(markdown, "!"):
		return ""
	case strings.Contains(target, "://"):
		return markdown
	case !isPage || strings.Contains(doc, "/"):
		return text
	case strings.Trim(text, "`") == doc:
		return fmt.Sprintf("**%s**(%d)", name, section)
	}
	return fmt.Sprintf("%s (**%s**(%d))", text, name, section)
}

// definitions makes an entry of each row of a table, since few tables fit 80 columns.
func definitions(markdown string) string {
	var rows [][]string
	for line := range strings.Lines(markdown) {
		var row []string
		for _, match := range cell.FindAllStringSubmatch(line[1:], -1) {
			row = append(row, strings.ReplaceAll(strings.TrimSpace(match[1]), `\|`, "|"))
		}
		rows = append(rows, row)
	}
	headings, term := rows[0], "-"
	var list strings.Builder
	for _, row := range rows[2:] {
		if row[0] != "" { // an empty cell continues the one above
			term = row[0]
		}
		var facts []string
		for i := 1; i < min(len(row), len(headings)); i++ {
			switch {
			case row[i] == "":
			case len(headings) == 2 || headings[i] == "Meaning":
				facts = append([]string{row[i]}, facts...)
			default:
				facts = append(facts, headings[i]+": "+strings.TrimSuffix(row[i], ".")+".")
			}
		}
		fmt.Fprintf(&list, "%s\n: %s\n\n", term, strings.Join(facts, " "))
	}
	return list.String()
}
