// Package api_test holds the exported API to what was released.
package api_test

import (
	"flag"
	"fmt"
	"go/importer"
	"go/token"
	"go/types"
	"io"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
)

const (
	module = "github.com/gords/gords/"
	record = "api.txt"
	// published is an internal package whose types are those of rds.
	published = module + "internal/core/snapshot"
)

// recorded has the packages of the API, and of one that is not, the names that rds exposes.
var recorded = map[string][]string{"rds": nil, "stream": nil, "call": nil, "metrics": nil, "mr": {"Access", "Cookie", "Pool", "Region"}}

var add = flag.Bool("add", false, "add new parts of the API to "+record)

// Each line of the record is a promise. Removing or changing a name, a type, a
// constant's value or a JSON key loses a line, and so fails.
func TestExportedAPIKeepsItsPromises(t *testing.T) {
	text, err := os.ReadFile(record)
	if err != nil {
		t.Fatal(err)
	}
	promised, present := strings.FieldsFunc(string(text), func(r rune) bool { return r == '\n' }), exportedAPI(t)
	for _, line := range promised {
		if !slices.Contains(present, line) {
			t.Errorf("incompatible change; this is gone: %s", line)
		}
	}
	for _, line := range present {
		if slices.Contains(promised, line) {
			continue
		}
		if promised = append(promised, line); !*add {
			t.Errorf("new; unexport it, or promise it with `go test ./test/api -add`: %s", line)
		}
	}
	if *add {
		slices.Sort(promised)
		if err := os.WriteFile(record, []byte(strings.Join(promised, "\n")+"\n"), 0o644); err != nil {
			t.Fatal(err)
		}
	}
}

func exportedAPI(t *testing.T) []string {
	output, err := exec.CommandContext(t.Context(), "go", "list", "-export", "-deps", "-f", "{{.ImportPath}} {{.Export}}",
		module+"rds", module+"stream", module+"call", module+"metrics").Output()
	if err != nil {
		t.Fatalf("go list: %v", err)
	}
	archives := map[string]string{}
	for line := range strings.Lines(string(output)) {
		path, archive, _ := strings.Cut(strings.TrimSpace(line), " ")
		archives[path] = archive
	}
	compiled := importer.ForCompiler(token.NewFileSet(), "gc", func(path string) (io.ReadCloser, error) { return os.Open(archives[path]) })

	var lines []string
	for name, exposed := range recorded {
		pkg, err := compiled.Import(module + name)
		if err != nil {
			t.Fatal(err)
		}
		if exposed == nil {
			exposed = slices.DeleteFunc(pkg.Scope().Names(), func(name string) bool { return !token.IsExported(name) })
		}
		for _, name := range exposed {
			lines = append(lines, describe(pkg.Scope().Lookup(name))...)
		}
	}
	return lines
}

func describe(object types.Object) []string {
	name := object.Pkg().Name() + "." + object.Name()
	switch object := object.(type) {
	case *types.Const:
		return []string{fmt.Sprintf("%s const %s = %s", name, spell(object.Type()), object.Val().ExactString())}
	case *types.Var:
		return []string{name + " var " + spell(object.Type())}
	case *types.TypeName:
		if named, ok := types.Unalias(object.Type()).(*types.Named); ok && named.Obj().Pkg().Path() == published {
			return describeType(name, named)
		}
		if object.IsAlias() {
			return []string{name + " = " + spell(types.Unalias(object.Type()))}
		}
		return describeType(name, object.Type())
	}
	return []string{name + " " + spell(object.Type())}
}

func describeType(name string, typ types.Type) (lines []string) {
	if fields, ok := typ.Underlying().(*types.Struct); ok {
		lines = append(lines, name+" struct")
		opaque := false
		for i := range fields.NumFields() {
			if field := fields.Field(i); field.Exported() {
				lines = append(lines, strings.TrimSpace(fmt.Sprintf("%s.%s %s %s", name, field.Name(), spell(field.Type()), fields.Tag(i))))
			} else {
				opaque = true
			}
		}
		if !opaque && types.Comparable(typ) {
			lines = append(lines, name+" is comparable")
		}
	} else {
		lines = append(lines, name+" "+spell(typ.Underlying()))
	}
	for method := range typ.(*types.Named).Methods() {
		if method.Exported() {
			lines = append(lines, fmt.Sprintf("%s.%s of %s %s", name, method.Name(), spell(method.Signature().Recv().Type()), spell(method.Type())))
		}
	}
	return lines
}

// spell writes a type without the names of parameters, which callers cannot see.
func spell(typ types.Type) string {
	if f, ok := typ.(*types.Signature); ok {
		typ = types.NewSignatureType(nil, nil, nil, unnamed(f.Params()), unnamed(f.Results()), f.Variadic())
	}
	return types.TypeString(typ, func(pkg *types.Package) string {
		if pkg.Path() == published {
			return "rds"
		}
		return pkg.Name()
	})
}

func unnamed(list *types.Tuple) *types.Tuple {
	var vars []*types.Var
	for v := range list.Variables() {
		vars = append(vars, types.NewParam(token.NoPos, nil, "", v.Type()))
	}
	return types.NewTuple(vars...)
}
