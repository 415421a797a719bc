package session

import (
	"bytes"
	"testing"
)

func FuzzParse(f *testing.F) {
	f.Add([]byte("g"))
	f.Add(append(appendHeader(nil, envelope{'S', version, 2}, &Datagram{Kind: KindOpen, ID: 3, Value: 4}), "payload"...))
	f.Fuzz(func(t *testing.T, b []byte) {
		var d Datagram
		if e, ok := parse(b, &d); ok {
			if again := append(appendHeader(nil, e, &d), d.Payload...); !bytes.Equal(again, b) {
				t.Errorf("%x came back as %x", b, again)
			}
		}
	})
}
