//go:build linux && !gords_portable

package trace

import (
	"fmt"
	"strings"

	"github.com/cilium/ebpf/btf"
)

// layouts finds the fields of the running kernel's structs. It searches its
// specs in order: a module's, if any, and then the kernel's own.
type layouts []*btf.Spec

// field says how to get from a pointer to a struct to one of its fields.
type field struct {
	pointers []int32 // the offsets of the pointers to follow first
	offset   int32
	size     int32
	mask     int32 // of a bit field within its byte, else 0
}

// find resolves a path such as "sock.__sk_common.skc_net.net.ns.inum". It
// starts at the named struct, follows pointers, and sees through unnamed
// structs and unions.
func (l layouts) find(path string) (field, error) {
	names := strings.Split(path, ".")
	var f field
	var current btf.Type = &btf.Fwd{Name: names[0]}
	for _, name := range names[1:] {
		if pointer, ok := btf.As[*btf.Pointer](current); ok {
			f.pointers, f.offset, current = append(f.pointers, f.offset), 0, pointer.Target
		}
		if declared, ok := btf.As[*btf.Fwd](current); ok {
			current = l.definition(declared.Name)
		}
		m, ok := member(current, name)
		if !ok {
			return field{}, fmt.Errorf("this kernel has no field %s", path)
		}
		f.offset, current = f.offset+int32(m.Offset/8), m.Type
		if m.BitfieldSize != 0 {
			f.size, f.mask = 1, (1<<m.BitfieldSize-1)<<(m.Offset%8)
			return f, nil
		}
	}
	size, err := btf.Sizeof(current)
	f.size = int32(size)
	return f, err
}

func (l layouts) definition(name string) btf.Type {
	for _, spec := range l {
		candidates, _ := spec.AnyTypesByName(name) // an error only says that there is none
		for _, candidate := range candidates {
			if _, ok := candidate.(*btf.Struct); ok {
				return candidate
			}
		}
	}
	return &btf.Void{}
}

func member(parent btf.Type, name string) (btf.Member, bool) {
	var members []btf.Member
	switch t := btf.UnderlyingType(parent).(type) {
	case *btf.Struct:
		members = t.Members
	case *btf.Union:
		members = t.Members
	}
	for _, m := range members {
		if m.Name == name {
			return m, true
		}
		if m.Name != "" {
			continue
		}
		if inner, ok := member(m.Type, name); ok {
			inner.Offset += m.Offset
			return inner, true
		}
	}
	return btf.Member{}, false
}
