package peer

import (
	"crypto/ed25519"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/internal/core/wire"
)

// token is a node's secret for one connection. It is a signing key, so that it never
// leaves the process, and whoever answers a dial learns nothing that it could use. It is
// drawn at its first use, which for a kernel or a dead peer never comes.
type token func() ed25519.PrivateKey

func newToken() token {
	return sync.OnceValue(func() ed25519.PrivateKey {
		_, key, _ := ed25519.GenerateKey(nil) // the system's source never fails
		return key
	})
}

func (t token) name() wire.Name { return wire.Name(t()[ed25519.SeedSize:]) }

// role keeps the signature of one end from serving as the other's.
type role string

const (
	asDialler  role = "gords dialler"
	asAcceptor role = "gords acceptor"
)

func newNonce() (nonce wire.Nonce) {
	_, _ = rand.Read(nonce[:]) // it never fails
	return nonce
}

// prove returns the frame that answers the other end's nonce with i, under t's name.
func (t token) prove(as role, nonce wire.Nonce, i wire.Introduction) []byte {
	i.Name = t.name()
	body := i.Append(nil)
	return wire.ProofFrame(wire.OpIntroduction, append(body, ed25519.Sign(t(), slices.Concat([]byte(as), nonce[:], body))...))
}

var errForged = errors.New("it did not prove the token that it names")

// verify is the other end's part, on the payload of that frame.
func verify(as role, nonce wire.Nonce, payload []byte) (*wire.Introduction, error) {
	body := payload[:max(len(payload)-ed25519.SignatureSize, 0)]
	i, err := wire.ParseIntroduction(body)
	if err == nil && !ed25519.Verify(i.Name[:], slices.Concat([]byte(as), nonce[:], body), payload[len(body):]) {
		err = errForged
	}
	if err != nil {
		return nil, fmt.Errorf("%w: %w", transport.ErrUntrusted, err)
	}
	return i, nil
}

// credential is what a link must prove to belong to a connection.
type credential struct {
	name   wire.Name
	holder endpoint.Holder
}

func credentialOf(link transport.Link, i *wire.Introduction) (c credential) {
	if i == nil {
		return c
	}
	c.name = i.Name
	c.holder = endpoint.HolderOf(link.State().Certificate)
	return c
}
