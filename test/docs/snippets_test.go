// Package docs_test type-checks the Go code in the manual.
//
// A block is either a whole file or a list of statements. The files of a page
// form one package, in which a file replaces an earlier one that has the same
// first line, such as "// main.go". Statements may use what earlier blocks of
// their page and testdata/given.go declare, and may leave variables unused.
package docs_test

import (
	"fmt"
	"go/ast"
	"go/importer"
	"go/parser"
	"go/token"
	"go/types"
	"io"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

var (
	opening       = regexp.MustCompile("(?i)^[ \t>]*(```|~~~)+ *go(lang)?\\b")
	closing       = regexp.MustCompile("^[ \t>]*(```|~~~)")
	packageClause = regexp.MustCompile(`(?m)^package \w+$`)
	unused        = regexp.MustCompile(`declared and not used|imported (as \w+ )?and not used`)
)

func TestSnippetsCompile(t *testing.T) {
	c := newChecker(t)
	pages, err := filepath.Glob("../../docs/*.md")
	if err != nil || len(pages) == 0 {
		t.Fatalf("found no pages: %v", err)
	}
	for _, page := range append(pages, "../../README.md", "../../CHANGELOG.md") {
		for _, err := range c.checkPage(filepath.Base(page), read(t, page)) {
			t.Error(err)
		}
	}
}

func TestMistakesAreFoundAtTheirLine(t *testing.T) {
	c := newChecker(t)
	for _, mistake := range []struct{ page, want string }{
		{"```go\ns.Flush(ctx)\ns.Flash(ctx)\n```\n", "page.md:3:"},
		{"text\n\n  ```go\n  s.Flush()\n  ```\n", "page.md:4:"},
		{"```go\nn := 1\n```\n```go\ns.Connect(n)\n```\n", "page.md:5:"},
		{"```go\nif err != nil { ... }\n```\n", "page.md:2:"},
		{"```go\npackage main\n\nimport \"os\"\n```\n", "page.md:4:"},
		{"```go\npackage main\n\nvar _ = ctx\n```\n", "page.md:4:"},
		{"```go\nnowhere()\n", "page.md:2:"},
	} {
		if errs := c.checkPage("page.md", mistake.page); !strings.Contains(fmt.Sprint(errs), mistake.want) {
			t.Errorf("%q gave %v, want an error at %s", mistake.page, errs, mistake.want)
		}
	}
}

// snippet is a block of code, and the line of its page on which the code starts.
type snippet struct {
	line int
	code string
}

func snippets(page string) (found []snippet) {
	inside := false
	for i, line := range slices.Collect(strings.Lines(page)) {
		switch {
		case opening.MatchString(line):
			inside = true
			found = append(found, snippet{line: i + 2})
		case closing.MatchString(line):
			inside = false
		case inside:
			found[len(found)-1].code += line
		}
	}
	return found
}

type checker struct {
	positions *token.FileSet
	packages  types.Importer
	given     string
}

// newChecker imports from the build cache, which is much cheaper than from source.
func newChecker(t *testing.T) *checker {
	const given = "testdata/given.go"
	output, err := exec.CommandContext(t.Context(), "go", "list", "-e", "-export", "-deps", "-f", "{{.ImportPath}} {{.Export}}", given).Output()
	if err != nil {
		t.Fatalf("go list: %v", err)
	}
	archives := map[string]string{}
	for line := range strings.Lines(string(output)) {
		path, archive, _ := strings.Cut(strings.TrimSpace(line), " ")
		archives[path] = archive
	}
	c := &checker{positions: token.NewFileSet(), given: read(t, given)}
	c.packages = importer.ForCompiler(c.positions, "gc", func(path string) (io.ReadCloser, error) {
		if archives[path] == "" {
			return nil, fmt.Errorf("%s does not import it, or it does not build", given)
		}
		return os.Open(archives[path])
	})
	return c
}

func (c *checker) checkPage(name, page string) (errs []error) {
	files := map[string]string{}
	var statements, ends string
	for _, s := range snippets(page) {
		code := fmt.Sprintf("//line %s:%d:1\n%s", name, s.line, s.code)
		if packageClause.MatchString(s.code) {
			title, _, _ := strings.Cut(s.code, "\n")
			files[title] = code
			errs = append(errs, c.check(slices.Sorted(maps.Values(files))...)...)
		} else {
			// Each block is in the scope of the one before it.
			statements += "{\n" + code
			ends += "}\n"
		}
	}
	if statements == "" {
		return errs
	}
	lenient := c.check(c.given + "func _() error {\n" + statements + ends + "return nil\n}\n")
	lenient = slices.DeleteFunc(lenient, func(err error) bool { return unused.MatchString(err.Error()) })
	return append(errs, lenient...)
}

// check returns the errors of the package that sources form.
func (c *checker) check(sources ...string) (errs []error) {
	var files []*ast.File
	for _, source := range sources {
		file, err := parser.ParseFile(c.positions, "given.go", source, parser.SkipObjectResolution)
		if err != nil {
			return []error{err}
		}
		files = append(files, file)
	}
	config := types.Config{Importer: c.packages, Error: func(err error) { errs = append(errs, err) }}
	_, _ = config.Check("snippets", c.positions, files, nil) // it returns the first of errs
	return errs
}

func read(t *testing.T, path string) string {
	t.Helper()
	content, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(content)
}
