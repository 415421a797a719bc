package tcp

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"

	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/internal/core/wire"
)

// protocolName keeps another service that has the same certificate from being
// taken for a node.
const protocolName = "gords"

// pending is an accepted stream of a node that has TLS on.
type pending struct{ *link }

// Handshake implements [transport.Pending].
func (p pending) Handshake(ctx context.Context) (transport.Link, error) {
	secure, err := p.beginsWithTLS(ctx)
	switch {
	case secure:
		return p.handshake(ctx, tls.Server, p.owner.config.serverTLS(p.Peer()), adviceToAcceptor)
	case transport.Listed(p.owner.config.Plaintext, p.Peer()) && ctx.Err() == nil:
		return p.link, nil // its reader finds any error again
	case err != nil:
		return nil, fmt.Errorf("no TLS handshake came: %w", err)
	}
	_, _ = p.Write([][]byte{transport.Rejection(wire.RejectNeedsTLS).Frame()})
	return nil, fmt.Errorf("%w: it speaks plain text; give it a certificate, or list it in Config.Plaintext (--plaintext)", transport.ErrUntrusted)
}

// Plain implements [transport.Pending].
func (p pending) Plain() transport.Link { return p.link }

// secureListener is the listener of a node that has TLS on.
type secureListener struct{ *listener }

// DialTLS implements [transport.Securer].
func (l secureListener) DialTLS(ctx context.Context, route transport.Route) (transport.Link, error) {
	plain, err := l.connect(ctx, route, 0)
	if err != nil {
		return nil, err
	}
	secure, err := plain.handshake(ctx, tls.Client, l.config.clientTLS(route.Remote.Addr()), adviceToDialler)
	if err != nil {
		_ = plain.Close()
	}
	return secure, err
}

// What each side is told of a handshake that was cut short. A peer that began one is no kernel.
const (
	adviceToDialler  = "a kernel has no TLS, and must be in Config.Plaintext (--plaintext)"
	adviceToAcceptor = "the peer did not finish this dial, which matters only if its later ones fail too"
)

// handshake returns a TLS link over l. If it fails, the caller closes l.
func (l *link) handshake(
	ctx context.Context, side func(net.Conn, *tls.Config) *tls.Conn, config *tls.Config, advice string,
) (transport.Link, error) {
	r := &records{link: l, handshake: ctx}
	conn := side(r, config)
	err := conn.Handshake() // the records have the context, which saves a goroutine
	opening := r.opening
	r.handshake, r.opening = nil, nil
	switch _, network := errors.AsType[*os.SyscallError](err); {
	case err == nil:
		return &secureLink{link: l, conn: conn, records: r, certificate: conn.ConnectionState().PeerCertificates[0]}, nil
	case len(opening) > 0 && opening[0] == 0:
		return nil, explainPlainAnswer(opening)
	case isAlert(err):
		return nil, explainAlert(err)
	case errors.Is(err, errNames):
		return nil, fmt.Errorf("%w: %w", transport.ErrUntrusted, err)
	case errors.Is(err, errBlackHole):
		return nil, fmt.Errorf("TLS handshake: %w", err)
	case network || ctx.Err() != nil || errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF):
		return nil, fmt.Errorf("TLS handshake: %w; %s", err, advice)
	}
	return nil, fmt.Errorf("%w: %w; it needs a valid certificate for %v from an authority that this node trusts",
		transport.ErrUntrusted, err, l.Peer())
}

// explainPlainAnswer is for a peer that answered a TLS handshake with a frame.
func explainPlainAnswer(frame []byte) error {
	if len(frame) >= wire.HeaderLen {
		var h wire.Header
		h.Parse(frame)
		if rejection, ok := transport.ParseRejection(&h); ok {
			return rejection
		}
	}
	return fmt.Errorf("%w: it speaks plain text; if it is a kernel, list it in Config.Plaintext (--plaintext)", transport.ErrUntrusted)
}

func isAlert(err error) bool {
	op, ok := errors.AsType[*net.OpError](err)
	return ok && op.Op == "remote error" // crypto/tls does not export the type of alerts
}

func explainAlert(err error) error {
	return fmt.Errorf("%w (%w); check that this node's certificate is valid, names its address or has a name that the peer accepts, "+
		"and comes from an authority that the peer trusts", transport.ErrRefused, err)
}

// strictTLS returns what both sides use of the user's settings.
func (c *Config) strictTLS(user *tls.Config, peer netip.Addr) *tls.Config {
	config := user.Clone()
	config.MinVersion, config.NextProtos = tls.VersionTLS13, []string{protocolName}
	config.SessionTicketsDisabled, config.DynamicRecordSizingDisabled = true, true
	config.ServerName = peer.WithZone("").String()
	config.VerifyConnection = func(state tls.ConnectionState) error {
		if state.NegotiatedProtocol != protocolName {
			return fmt.Errorf("it does not offer the protocol %q", protocolName)
		}
		if err := c.verifyName(peer, state.PeerCertificates[0]); err != nil || user.VerifyConnection == nil {
			return err
		}
		return user.VerifyConnection(state)
	}
	return config
}

var errNames = errors.New("its certificate is valid, but Config.VerifyPeer or --tls-names refuses it")

// verifyName judges a certificate whose chain is verified.
func (c *Config) verifyName(peer netip.Addr, leaf *x509.Certificate) error {
	if c.VerifyPeer == nil {
		return leaf.VerifyHostname(peer.WithZone("").String())
	}
	if err := c.VerifyPeer(peer, leaf); err != nil {
		return fmt.Errorf("%w: %w", errNames, err)
	}
	return nil
}

func (c *Config) serverTLS(peer netip.Addr) *tls.Config {
	user := c.CurrentTLS()
	config := c.strictTLS(user, peer)
	config.ClientAuth = tls.RequireAndVerifyClientCert
	// Beside Certificates, crypto/tls asks GetCertificate only for a hello that has
	// a server name, which an IP address is not.
	if user.GetCertificate != nil && len(user.Certificates) > 0 {
		config.Certificates = nil
		config.GetCertificate = func(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
			certificate, err := user.GetCertificate(hello)
			return cmp.Or(certificate, &user.Certificates[0]), err
		}
	}
	if config.ClientCAs == nil {
		config.ClientCAs = config.RootCAs
	}
	return config
}

// verifyChainAlone has a client verify all but the name, which crypto/tls cannot leave out.
func verifyChainAlone(config *tls.Config) {
	verifyChains, verifyRest := config.VerifyPeerCertificate, config.VerifyConnection
	config.InsecureSkipVerify, config.VerifyPeerCertificate = true, nil
	config.VerifyConnection = func(state tls.ConnectionState) (err error) {
		options := x509.VerifyOptions{Roots: config.RootCAs, Intermediates: x509.NewCertPool()}
		if config.Time != nil {
			options.CurrentTime = config.Time()
		}
		var shown [][]byte
		for _, certificate := range state.PeerCertificates {
			options.Intermediates.AddCert(certificate)
			shown = append(shown, certificate.Raw)
		}
		state.VerifiedChains, err = state.PeerCertificates[0].Verify(options)
		if err == nil && verifyChains != nil {
			err = verifyChains(shown, state.VerifiedChains)
		}
		if err != nil {
			return err
		}
		return verifyRest(state)
	}
}

func (c *Config) clientTLS(peer netip.Addr) *tls.Config {
	user := c.CurrentTLS()
	config := c.strictTLS(user, peer)
	if c.VerifyPeer != nil {
		verifyChainAlone(config)
	}
	if config.GetClientCertificate == nil {
		// By itself crypto/tls withholds a certificate from an authority that
		// the peer does not know, and then neither side could say what is wrong.
		config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &user.Certificates[0], nil }
	}
	return config
}
