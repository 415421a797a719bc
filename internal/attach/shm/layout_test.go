//go:build linux && !gords_portable

package shm

import (
	"fmt"
	"os"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"
)

// cName returns a type's name in the specification.
func cName(t reflect.Type) string {
	switch {
	case t.Kind() == reflect.Array:
		return fmt.Sprintf("%s[%d]", cName(t.Elem()), t.Len())
	case t.PkgPath() == "sync/atomic":
		return fmt.Sprint("atomic u", 8*t.Size())
	case t.Kind() == reflect.Struct:
		return t.Name()
	}
	return fmt.Sprint(t.Kind().String()[:1], 8*t.Size())
}

// If any of this changes after a release, so must Version.
func TestLayoutIsThatOfItsSpecification(t *testing.T) {
	text, err := os.ReadFile("../../../docs/shared-memory.md")
	if err != nil {
		t.Fatal(err)
	}
	spec := string(text)
	for _, structure := range []any{
		Address{}, (*Socket)(nil), Call{}, Reply{}, Entry{}, Arrival{}, Place{}, Target{}, Spending{}, (*Operation)(nil),
		DirectNotice{}, (*Direct)(nil), DirectHeader{}, Permit{},
	} {
		s := reflect.TypeOf(structure)
		if s.Kind() == reflect.Pointer {
			s = s.Elem()
		}
		var want []string
		for f := range s.Fields() {
			if f.Name != "_" {
				want = append(want, fmt.Sprintf("| %d | %s | `%s` |", f.Offset, cName(f.Type), f.Name))
			}
		}
		_, section, _ := strings.Cut(spec, fmt.Sprintf("\n### %s, %d bytes\n", s.Name(), s.Size()))
		_, table, _ := strings.Cut(section, "|---|\n")
		table, _, _ = strings.Cut(table, "\n\n")
		if got := regexp.MustCompile(`(?m)^(\|[^|]+){3}\|`).FindAllString(table, -1); !slices.Equal(got, want) {
			t.Errorf("%s has %d bytes and\n%s\nbut the specification has\n%s", s.Name(), s.Size(), strings.Join(want, "\n"), strings.Join(got, "\n"))
		}
	}

	rows := []string{fmt.Sprintf("specifies layout %d:", Version)}
	for name, op := range map[string]Op{
		"Admit": OpAdmit, "Send": OpSend, "Notification": OpNotification, "Flush": OpFlush, "Cancel": OpCancel, "Connect": OpConnect,
		"Set": OpSet, "ShareArena": OpShareArena, "Register": OpRegister, "Unregister": OpUnregister, "FlushRegions": OpFlushRegions,
		"Watch": OpWatch, "RegisterForeign": OpRegisterForeign, "NeedsDeviceKey": OpNeedsDeviceKey, "CheckSend": OpCheckSend, "Close": OpClose, "Peer": OpPeer,
	} {
		rows = append(rows, fmt.Sprintf("\n| %d | `%s` |", op, name))
	}
	for _, row := range rows {
		if !strings.Contains(spec, row) {
			t.Errorf("the specification lacks %q", row)
		}
	}
}
