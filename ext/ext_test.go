package ext_test

import (
	"encoding/hex"
	"errors"
	"strings"
	"testing"

	"github.com/gords/gords/ext"
)

func area(tb testing.TB, text string) (a ext.Area) {
	if _, err := hex.Decode(a[:], []byte(strings.ReplaceAll(text, " ", ""))); err != nil {
		tb.Fatal(err)
	}
	return a
}

func types(list ...ext.Type) (set ext.Types) {
	for _, t := range list {
		set = set.With(t)
	}
	return set
}

var golden = map[string]ext.Headers{
	"":                        {},
	"02 01020304":             {Present: types(ext.TypeRDMA), RDMAKey: 0x01020304},
	"03 01020304 00000a0b":    {Present: types(ext.TypeRDMADest), DestKey: 0x01020304, DestOffset: 0x0a0b},
	"02 01020304 f1 00000a0b": {Present: types(ext.TypeRDMA), RDMAKey: 0x01020304, RDMAOffset: 0x0a0b},
	// The probes of Linux 6.12, of Oracle's kernel and of later mainline ones.
	"05 0008":       {Present: types(ext.TypePaths), Paths: 8},
	"05 0008 08 00": {Present: types(ext.TypePaths, ext.TypePathIndex), Paths: 8},
	"05 0008 06 deadbeef 08 00": {
		Present: types(ext.TypePaths, ext.TypeGeneration, ext.TypePathIndex), Paths: 8, Generation: 0xdeadbeef,
	},
	// No room is left for a terminator.
	"03 00000001 00000002 06 00000003 08 00": {
		Present: types(ext.TypeRDMADest, ext.TypeGeneration, ext.TypePathIndex), DestKey: 1, DestOffset: 2, Generation: 3,
	},
}

func TestExtensionsHaveLinuxsBytes(t *testing.T) {
	for text, headers := range golden {
		want := area(t, text)
		if got := ext.Parse(&want); got != headers {
			t.Errorf("%s parsed as %+v, want %+v", text, got, headers)
		}
		if got, err := headers.Encode(); err != nil || got != want {
			t.Errorf("%+v encoded as %x with error %v, want %s", headers, got, err, text)
		}
	}
}

func TestParsingSkipsWhatIsNotNeededAndStopsAtWhatItCannotRead(t *testing.T) {
	for text, want := range map[string]ext.Types{
		"05 0008 00 02 01020304":                 types(ext.TypePaths),
		"05 0008 0a 02 01020304":                 types(ext.TypePaths),
		"01 00000301 07 00000001 05 0008":        types(ext.TypePaths),
		"04 00010000 02000000 02 00000007":       types(ext.TypeRDMA),
		"09 01020304 01000000 05 0008":           types(ext.TypePaths),
		"f0 05 0008":                             0,
		"03 00000001 00000002 05 0008 02 010203": types(ext.TypeRDMADest, ext.TypePaths),
	} {
		a := area(t, text)
		if got := ext.Parse(&a).Present; got != want {
			t.Errorf("%s holds types %b, want %b", text, got, want)
		}
	}
}

func TestEverySetOfExtensionsEncodesIfItFits(t *testing.T) {
	sizes := [...]int{1: 5, 5, 9, 9, 3, 5, 5, 2, 9} // with the type byte
	for set := ext.Types(0); set < 1<<len(sizes); set += 2 {
		if set&^types(ext.TypeRDMA, ext.TypeRDMADest, ext.TypePaths, ext.TypeGeneration, ext.TypePathIndex) != 0 {
			continue
		}
		total := 0
		for kind, size := range sizes {
			if set.Has(ext.Type(kind)) {
				total += size
			}
		}
		a, err := (&ext.Headers{Present: set}).Encode()
		if errors.Is(err, ext.ErrFull) != (total > len(a)) || err == nil && ext.Parse(&a).Present != set {
			t.Errorf("types %b of %d bytes encoded as %x with error %v", set, total, a, err)
		}
	}
}

func FuzzParse(f *testing.F) {
	for text := range golden {
		a := area(f, text)
		f.Add(a[:])
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		var a ext.Area
		copy(a[:], data)
		parsed := ext.Parse(&a)
		if again, err := parsed.Encode(); err != nil || ext.Parse(&again) != parsed {
			t.Errorf("%x parsed as %+v, which encoded as %x with error %v", a, parsed, again, err)
		}
	})
}
