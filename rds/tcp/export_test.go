package tcp

import "github.com/gords/gords/internal/core/transport"

// WearKeys leaves the keys of a link under TLS so many bytes to write and to read.
func WearKeys(l transport.Link, toWrite, toRead int64) {
	r := l.(*secureLink).records
	r.queued, r.received = keyLife-toWrite, keyLife-toRead
}
